"""Training a recommender on the whole warehouse."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import polars as pl

from hiersql.datasets import apply_target_defaults, load_dataset
from hiersql.datasets.constraints import validate_constraints
from hiersql.datasets.diagnostics import save_diagnostics
from hiersql.datasets.loader import get_model_inputs, get_target_state
from hiersql.datasets.source import DataSource
from hiersql.datasets.warnings import may_have_many_repeats, warn_about_config, warn_about_repeats
from hiersql.db import Session
from hiersql.ingest.erasures import check_no_erasure_since
from hiersql.models.base import Diagnostics, Fitted, Model, TrainedModel, get_sql_export
from hiersql.models.live import fit_live_model
from hiersql.models.sql_export import STORED_LISTS
from hiersql.recommender import Recommender
from hiersql.serving.auxiliary_models import fit_auxiliary_models
from hiersql.serving.derived_state import refresh_outdated_users, refresh_serving_macros
from hiersql.serving.repository import get_recommender_row, save_recommender
from hiersql.serving.rules import get_rule_overrides
from hiersql.serving.state_refresh import compute_candidates
from hiersql.utils.errors import HiersqlError, InvalidArgumentError


class TrainingSet(Protocol):
    """The ratings of one target under one model's rating parameters, with the steps that depend on the backend."""

    title_keys: np.ndarray
    rating_count: int

    def warn_about_config(self) -> None: ...

    def fit(self, seed: int) -> tuple[Recommender, Diagnostics]: ...

    def fit_live_model(self, config: Model) -> TrainedModel: ...

    def compute_candidates(self, recommender: Recommender) -> pl.DataFrame | None:
        """Return the rows of `compute_candidates` for all users, or None if SQL cannot reach their histories."""


class LocalTrainingSet:
    def __init__(self, source: DataSource, target: str, model: Model) -> None:
        self._source = source
        self._target = target
        self._model = model
        self.data = load_dataset(source, target, model)
        self.title_keys = self.data.title_keys
        self.rating_count = self.data.ratings.nnz
        # Read with the ratings, so that a load during the fit does not make the training fail.
        _ = self.data.has_times

    def warn_about_config(self) -> None:
        warn_about_config(self._source, self._target, self._model, self.data)

    def fit(self, seed: int) -> tuple[Recommender, Diagnostics]:
        trained = self._model.train(self.data, seed)
        recommender = Recommender.from_dataset(trained, self.data)
        return recommender, self._model.compute_diagnostics(trained.scorer, self.data)

    def fit_live_model(self, config: Model) -> TrainedModel:
        return fit_live_model(self.data, config)

    def compute_candidates(self, recommender: Recommender) -> pl.DataFrame:
        return compute_candidates(self._source, self._target, recommender, self.data)


@dataclass(frozen=True)
class TrainingResult[T: TrainingSet]:
    training_set: T
    scorer: Fitted
    recommender_row: dict[str, Any]  # as it was committed


def validate_recommender_name(name: str) -> None:
    if not name.strip():
        raise InvalidArgumentError("A recommender needs a name.")


def train_recommender[S: DataSource, T: TrainingSet](
    source: S,
    read_training_set: Callable[[S, str, Model], T],
    name: str,
    model: Model,
    target: str,
    seed: int,
    before_commit: Callable[[Session], None] | None = None,
) -> TrainingResult[T]:
    """Fit `model` and store it as `name`, replacing any recommender of that name."""
    validate_recommender_name(name)
    start_time = time.perf_counter()
    with source.read() as db:
        state = get_target_state(db, target)
        versions = db.fetch_rows("user_state/get_input_versions")
        last_item_key = db.fetch_value("new_titles/get_last_item_key")
        rule_overrides = get_rule_overrides(db, name, model)
        model = apply_target_defaults(model.with_params(**rule_overrides), state)
        training_set = read_training_set(source, target, model)
        if not training_set.rating_count:
            raise HiersqlError(
                f"The target {target!r} has no ratings to train on. Load interactions, or set a lower min_portion."
            )
        # An invalid rule fails here, before the fit.
        validate_constraints(db, target, model, training_set.title_keys)
        training_set.warn_about_config()
        if not model.completes_carts and may_have_many_repeats(db, target, training_set.rating_count):
            warn_about_repeats(source, target, model)
    recommender, diagnostics = training_set.fit(seed)
    auxiliary_models = fit_auxiliary_models(
        recommender.trained, recommender.live_model, training_set.fit_live_model
    )
    needs_candidates = get_sql_export(recommender.trained.scorer) is STORED_LISTS
    candidates = training_set.compute_candidates(recommender) if needs_candidates else None
    with source.write() as db:
        check_no_erasure_since(db, state["erasure_count"])
        save_recommender(
            db,
            name,
            target,
            recommender,
            auxiliary_models=auxiliary_models,
            seed=seed,
            fingerprint=state["fingerprint"],
            inputs=get_model_inputs(model, state),
            duration=time.perf_counter() - start_time,
            last_item_key=last_item_key,
            rule_overrides=rule_overrides,
            candidates=candidates,
        )
        # Another process may have loaded data since the training set was read.
        is_data_changed = db.fetch_rows("user_state/get_input_versions") != versions
        if not recommender.is_live:
            with refresh_serving_macros(db):
                db.execute("user_state/mark_trained_users", recommender=name, is_data_changed=is_data_changed)
                if candidates is not None and recommender.trained.scorer.scores_unknown_users:
                    db.execute("user_state/mark_unknown_user", recommender=name)
                refresh_outdated_users(db, name)
        save_diagnostics(db, diagnostics, recommender=name)
        if before_commit:
            before_commit(db)
        row = get_recommender_row(db, name)
    return TrainingResult(training_set, recommender.trained.scorer, row)
