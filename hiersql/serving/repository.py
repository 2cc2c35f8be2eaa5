"""Saving, loading and dropping recommenders."""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from hiersql.data.key_index import get_indices
from hiersql.db import Session, quote_identifier
from hiersql.models.base import Fitted, Model, TrainedModel
from hiersql.models.ensembles.members import serialize_member
from hiersql.models.live import LiveModel, inherit_parameters
from hiersql.ranking.added_titles import TrainingColumns
from hiersql.recommender import Recommender
from hiersql.serving import rule_macros, sql_macros
from hiersql.serving.new_titles import NEW_TITLE_TABLES, refresh_new_titles
from hiersql.serving.scorer_storage import (
    SCORER_TABLES,
    add_rows,
    clear_scorer_users,
    delete_rows,
    load_model_config,
    load_scorer,
    read_rows,
    read_titles,
    save_scorer,
    uses_stored_state,
)
from hiersql.serving.serialization import find_scorer_class
from hiersql.serving.stored_scorers import load_stored_state, read_user_state
from hiersql.utils.errors import HiersqlError, make_unknown_name_error
from hiersql.utils.interface import format_command
from hiersql.version import VERSION

LIVE_ROLE, SIMILARITY_ROLE = "live", "similarity"

_USER_TABLES = ("trained_ratings", "user_vectors", "candidates", "recommendations")
_RECOMMENDER_TABLES = (
    "recommenders",
    "auxiliary_models",
    "candidates",
    "outdated_users",
    "recommendations",
    "outside_lists",
    *NEW_TITLE_TABLES,
)


def get_recommender_row(db: Session, name: str) -> dict[str, Any]:
    rows = {row["recommender"]: row for row in db.fetch_rows("recommenders/list")}
    if name not in rows:
        hint = "" if rows else f"Create one with {format_command('train')}."
        raise make_unknown_name_error("recommender", name, rows, hint)
    return rows[name]


def save_recommender(
    db: Session,
    name: str,
    target: str,
    recommender: Recommender,
    *,
    auxiliary_models: Mapping[str, TrainedModel],
    seed: int,
    fingerprint: str,
    inputs: list[str],
    duration: float,
    last_item_key: int,
    rule_overrides: dict[str, Any] | None = None,
    candidates: pl.DataFrame | None = None,
) -> None:
    """Store or replace the recommender `name`. `candidates`, sorted by user, serve a scorer without SQL."""
    trained = recommender.trained
    if any(row["recommender"] == name for row in db.fetch_rows("recommenders/list")):
        drop_recommender(db, name)
    key = db.fetch_value("recommenders/get_next_key")
    db.execute(
        "recommenders/insert",
        key=key,
        recommender=name,
        target=target,
        model=trained.model.name,
        params=trained.model.model_dump_json(),
        seed=seed,
        fingerprint=fingerprint,
        inputs=inputs,
        version=VERSION,
        duration=duration,
        rule_overrides=json.dumps(rule_overrides or {}),
        reference_time=recommender.reference_time,
        **save_scorer(db, key, trained, recommender.title_keys, recommender.user_counts),
    )
    save_auxiliary_models(db, key, auxiliary_models)
    if candidates is not None:
        add_rows(db, key, "candidates", candidates)
    db.execute("new_titles/register", key=key, last_item_key=last_item_key)
    refresh_new_titles(db)
    install_macros(db, name)


def save_auxiliary_models(db: Session, key: int, models_by_role: Mapping[str, TrainedModel]) -> None:
    for role, trained in models_by_role.items():
        titles = read_titles(db, key)
        scorer_key = db.fetch_value("recommenders/get_next_scorer_key")
        row = {
            "role": role,
            "scorer_key": scorer_key,
            "model": trained.model.name,
            "params": json.dumps(serialize_member(trained.model)),
            **save_scorer(
                db, scorer_key, trained, titles["title_key"].to_numpy(), titles["user_count"].to_numpy()
            ),
        }
        add_rows(db, key, "auxiliary_models", pl.DataFrame([row]))


def read_auxiliary_rows(db: Session, key: int) -> dict[str, dict[str, Any]]:
    """Return a recommender's rows of `auxiliary_models` by role, the live model first."""
    return {row["role"]: row for row in db.fetch_rows("recommenders/list_auxiliary_models", key=key)}


def install_macros(db: Session, name: str) -> None:
    row = get_recommender_row(db, name)
    rule_macros.install_rules(db, row["recommender_key"], load_model_config(row))
    reinstall_macros(db, name)


def reinstall_macros(db: Session, name: str) -> None:
    """Render the macros again. The rule views are kept, so this works even if a rule's table is missing."""
    row = get_recommender_row(db, name)
    key = row["recommender_key"]
    auxiliary_rows = read_auxiliary_rows(db, key)
    scorers = [_to_template_scorer(entry) for entry in (row | {"scorer_key": key}, *auxiliary_rows.values())]
    serving_scorers = sql_macros.ServingScorers(
        scorers, scorers[1] if LIVE_ROLE in auxiliary_rows else scorers[0]
    )
    title_count = len(read_title_keys(db, row))
    sql_macros.install_serving_macros(db, row, load_model_config(row), title_count, serving_scorers)


def _to_template_scorer(row: dict[str, Any]) -> sql_macros.TemplateScorer:
    stored_fields = json.loads(row["fields"])["fields"]
    scalar_fields = {
        field: value for field, value in stored_fields.items() if not isinstance(value, dict | list)
    }
    beta = float(json.loads(row["params"])["beta"])
    return sql_macros.TemplateScorer(row["scorer_key"], row["model"], row["scorer_type"], scalar_fields, beta)


def read_title_keys(db: Session, row: dict[str, Any]) -> np.ndarray:
    """Return the keys of all titles of a recommender, including those that were added after training."""
    return db.fetch_frame("new_titles/read_titles", key=row["recommender_key"])["title_key"].to_numpy()


def load_recommender(
    db: Session,
    name: str,
    user_keys: np.ndarray | None = None,
    reopen: Callable[[], AbstractContextManager[Session]] | None = None,
    scorer: Fitted | None = None,
) -> Recommender:
    """Load a recommender. If its model cannot be run, it is served from its stored state, as in SQL.

    With `user_keys`, it may be valid only for those users. Its live model is read on first use: in the session
    that `reopen` gives, or else in `db`, which must then still be open. `scorer` is the stored one, if it is in memory.
    """
    row = get_recommender_row(db, name)
    key = row["recommender_key"]
    model = load_model_config(row)
    titles = read_titles(db, key)
    title_keys, popularity = titles["title_key"].to_numpy(), titles["popularity"].to_numpy()
    state_user_keys = None
    if scorer is not None:
        trained = TrainedModel(model, scorer, popularity)
    elif uses_stored_state(row):
        trained, state_user_keys = load_stored_state(db, row, model, titles, user_keys)
    else:
        # A built-in scorer does not read the stored vectors of other users.
        is_partial = user_keys is not None and "tag" in json.loads(row["fields"])

        def read_table(table: str) -> pl.DataFrame:
            if is_partial and table == "user_vectors":
                return read_user_state(db, key, table, user_keys)
            return read_rows(db, key, table)

        trained = TrainedModel(model, load_scorer(db, key, row, title_keys, read_table), popularity)
    live_model = None
    if live_row := read_auxiliary_rows(db, key).get(LIVE_ROLE):
        config = inherit_parameters(load_model_config(live_row), model)
        open_session = reopen or (lambda: nullcontext(db))
        live_model = LiveModel(config, partial(_load_live_model, open_session, row, live_row, config, titles))
    user_counts = titles["user_count"].to_numpy()
    return _add_new_titles(
        db,
        key,
        Recommender(
            trained,
            title_keys,
            user_counts,
            live_model,
            row["reference_time"],
            state_user_keys=state_user_keys,
        ),
    )


def _add_new_titles(db: Session, key: int, recommender: Recommender) -> Recommender:
    """Return `recommender` with the titles that were added after training, and the segments of all new titles."""
    titles = db.fetch_frame("new_titles/read_titles", key=key)
    title_keys, user_counts = titles["title_key"].to_numpy(), titles["user_count"].to_numpy()
    if user_counts.all():
        return recommender
    is_column = get_indices(recommender.title_keys, title_keys) >= 0
    pairs = db.fetch_frame("new_titles/read_segments", key=key)
    segment_keys, columns = np.unique(pairs["segment_key"].to_numpy(), return_inverse=True)
    rows = get_indices(title_keys, pairs["title_key"].to_numpy())
    shape = (len(title_keys), len(segment_keys))
    return replace(
        recommender,
        title_keys=title_keys,
        user_counts=user_counts,
        training_columns=None if is_column.all() else TrainingColumns(is_column),
        title_segments=csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape),
    )


def _load_live_model(
    open_session: Callable[[], AbstractContextManager[Session]],
    row: dict[str, Any],
    live_row: dict[str, Any],
    config: Model,
    titles: pl.DataFrame,
) -> TrainedModel:
    with open_session() as db:
        if get_recommender_row(db, row["recommender"])["trained_at"] != row["trained_at"]:
            raise HiersqlError(f"{row['recommender']!r} was replaced while this was running. Run it again.")
        scorer = load_scorer(db, live_row["scorer_key"], live_row, titles["title_key"].to_numpy())
    return TrainedModel(config, scorer, titles["popularity"].to_numpy())


def load_similarity_recommender(db: Session, name: str) -> Recommender:
    """Load a recommender with a model that has title similarities: its own, or else that of `similar_to`.

    Its titles are the columns of that model, without those that were added after training.
    """
    key = get_recommender_row(db, name)["recommender_key"]
    trained, titles = load_recommender(db, name).trained, read_titles(db, key)
    title_keys = titles["title_key"].to_numpy()
    if type(trained.scorer).compute_title_similarities is Fitted.compute_title_similarities:
        rows = read_auxiliary_rows(db, key).values()
        row = next(row for row in rows if sql_macros.supports_macro(row["scorer_type"], "similar_to"))
        scorer = load_scorer(db, row["scorer_key"], row, title_keys)
        trained = replace(trained, model=load_model_config(row), scorer=scorer)
    return Recommender(trained, title_keys, titles["user_count"].to_numpy())


def drop_recommender(db: Session, name: str) -> None:
    """Remove a recommender, its auxiliary models and its stored lists."""
    key = get_recommender_row(db, name)["recommender_key"]
    for scorer_key in (key, *(row["scorer_key"] for row in read_auxiliary_rows(db, key).values())):
        for table in SCORER_TABLES:
            delete_rows(db, scorer_key, table)
    for table in _RECOMMENDER_TABLES:
        delete_rows(db, key, table)
    sql_macros.remove_serving_macros(db, key)
    db.execute("recommenders/delete_diagnostics", recommender=name)


def remove_users(db: Session, user_keys: Iterable[int]) -> list[int]:
    """Remove the users' lists, and their rows and vectors from every stored model.

    Return the keys of the recommenders whose model may score other users differently as a result.
    """
    keys = np.fromiter(user_keys, np.int32)
    for table in _USER_TABLES:
        db.execute(
            "recommenders/delete_users",
            table=quote_identifier(table),
            selected_users=pl.DataFrame({"user_key": keys}),
        )
    changed_keys = []
    for row in db.fetch_rows("recommenders/list_scorers"):
        tree = json.loads(row["fields"])
        if cleared_nodes := clear_scorer_users(db, row["scorer_key"], tree, keys):
            db.execute("recommenders/update_fields", key=row["scorer_key"], fields=json.dumps(tree))
            is_factor_model = row["scorer_type"] in ("vectors", "projection")
            if row["scorer_key"] > 0 and not is_factor_model and any(map(_reads_user_rows, cleared_nodes)):
                changed_keys.append(row["scorer_key"])
    return changed_keys


def _reads_user_rows(node: dict[str, Any]) -> bool:
    """Return whether a stored scorer's scores for one user may depend on its rows for other users."""
    from hiersql.models.factorization.factors import Factors

    scorer_class = find_scorer_class(node)
    return scorer_class is None or not issubclass(scorer_class, Factors)
