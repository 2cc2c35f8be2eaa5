"""Saving and loading one trained model, as rows of the tables that have a column recommender_key."""

import json
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from pydantic import create_model

from hiersql.data.dataset import Data
from hiersql.db import Session, quote_identifier
from hiersql.models import BUILT_IN_MODELS, get_custom_models, get_model_class
from hiersql.models.base import Fitted, Model, TrainedModel, get_sql_export
from hiersql.models.sql_export import STORED_LISTS, TableReader
from hiersql.models.type_tags import get_generic_scorer_class
from hiersql.serving.serialization import (
    decode_scorer,
    decode_value,
    encode_scorer,
    find_scorer_class,
    from_npy,
    iter_scorer_nodes,
    to_npy,
)
from hiersql.serving.user_state import clear_users
from hiersql.utils.errors import NotFoundError

SCORER_TABLES = (
    "model_arrays",
    "trained_titles",
    "weights",
    "pair_counts",
    "markov_edges",
    "markov_memberships",
    "trained_ratings",
    "title_vectors",
    "user_vectors",
)


def save_scorer(
    db: Session, key: int, trained: TrainedModel, title_keys: np.ndarray, user_counts: np.ndarray
) -> dict[str, str]:
    """Store the arrays and tables of `trained` under `key`. Return its scorer_type and fields, for the caller's row."""
    export = get_sql_export(trained.scorer)
    arrays: list[np.ndarray] = []
    tree = encode_scorer(trained.scorer, arrays, export.table_fields)
    titles = {
        "title_key": title_keys,
        "title_index": np.arange(len(title_keys)),
        "popularity": trained.popularity,
        "user_count": user_counts,
        "shared_score": export.get_shared_scores(trained.scorer),
    }
    db.execute("recommenders/insert_titles", key=key, new_rows=pl.DataFrame(titles))
    _add_arrays(db, key, enumerate(arrays))
    for table, columns in export.to_tables(trained.scorer, title_keys).items():
        add_rows(db, key, table, pl.DataFrame(columns))
    return {"scorer_type": export.scorer_type, "fields": json.dumps(tree)}


def load_scorer(
    db: Session,
    key: int,
    row: dict[str, Any],
    title_keys: np.ndarray,
    read_table: TableReader | None = None,
) -> Fitted:
    """Load the scorer that is stored under `key`. `row` has its scorer_type and fields.

    A custom class that is not imported is replaced by the generic class of its scorer_type.
    """
    tree = json.loads(row["fields"])
    generic_class = get_generic_scorer_class(row["scorer_type"])
    arrays = _read_arrays(db, key)
    user_keys = decode_value(tree["fields"].get("user_keys"), arrays)
    export = generic_class.sql_export if generic_class else STORED_LISTS
    table_values = export.from_tables(read_table or partial(read_rows, db, key), title_keys, user_keys)
    return decode_scorer(find_scorer_class(tree) or generic_class, tree, arrays, table_values)


def has_imported_classes(row: dict[str, Any]) -> bool:
    """Return whether this process has the classes of the scorer in `row`, and of the models and scorers in it."""
    nodes = iter_scorer_nodes(json.loads(row["fields"]))
    has_members = row["model"] not in BUILT_IN_MODELS or _is_registered(
        row["model"], json.loads(row["params"])
    )
    return has_members and all(find_scorer_class(node) for node in nodes)


def uses_stored_state(row: dict[str, Any]) -> bool:
    """Return whether this process cannot run the model of a recommender's `row`, and so serves it as SQL does."""
    return row["has_user_state"] and (bool(row.get("scoring_error")) or not has_imported_classes(row))


def clear_scorer_users(db: Session, key: int, tree: Any, user_keys: np.ndarray) -> list[dict[str, Any]]:
    """Clear the rows of `user_keys` in `tree` and in its stored arrays. Return the scorers of `tree` that had any."""
    arrays = _read_arrays(db, key)
    cleared_nodes = [node for node in iter_scorer_nodes(tree) if clear_users(node, arrays, user_keys)]
    if cleared_nodes:
        delete_rows(db, key, "model_arrays")
        _add_arrays(db, key, arrays.items())
    return cleared_nodes


def read_titles(db: Session, key: int) -> pl.DataFrame:
    return read_rows(db, key, "trained_titles").sort("title_index")


def add_rows(db: Session, key: int, table: str, rows: pl.DataFrame) -> None:
    db.execute("recommenders/insert_rows", table=quote_identifier(table), key=key, new_rows=rows)


def delete_rows(db: Session, key: int, table: str) -> None:
    db.execute("recommenders/delete_rows", table=quote_identifier(table), key=key)


def read_rows(db: Session, key: int, table: str) -> pl.DataFrame:
    return db.fetch_frame("recommenders/read_rows", table=quote_identifier(table), key=key)


def _add_arrays(db: Session, key: int, arrays: Iterable[tuple[int, np.ndarray]]) -> None:
    rows = [(number, to_npy(array)) for number, array in arrays]
    add_rows(
        db, key, "model_arrays", pl.DataFrame(rows, {"number": pl.Int32, "npy": pl.Binary}, orient="row")
    )


def _read_arrays(db: Session, key: int) -> dict[int, np.ndarray]:
    return {number: from_npy(npy) for number, npy in read_rows(db, key, "model_arrays").iter_rows()}


class _UnregisteredModel(Model):
    """The rating and ranking parameters of a model that is not registered in this process."""

    def fit(self, data: Data, seed: int) -> Fitted:
        raise NotFoundError(f"Register the model {self.name!r} to train it.")


def load_model_config(row: dict[str, Any]) -> Model:
    return _create_config(row["model"], json.loads(row["params"]))


def _create_config(name: str, params: dict[str, Any]) -> Model:
    if _is_registered(name, params):
        model_class = get_model_class(name)
    else:
        model_class = create_model("Unregistered", __base__=_UnregisteredModel)
        model_class.name = name
    if live_params := params.get("live_model"):
        params = params | {"live_model": _create_config(live_params["model"], live_params)}
    return model_class(**{key: value for key, value in params.items() if key in model_class.model_fields})


def _is_registered(name: str, params: dict[str, Any]) -> bool:
    """Return whether this process knows the model and, for a built-in ensemble, all its members."""
    if name not in BUILT_IN_MODELS:
        return any(model.name == name for model in get_custom_models())
    return all(_is_registered(member["model"], member) for member in params.get("members", []))
