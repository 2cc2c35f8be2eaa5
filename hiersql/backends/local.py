"""The backend that runs in this process. Its methods import on first use, so that `connect` stays fast."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

from hiersql.backends.base import Backend
from hiersql.db import Session
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option, is_command_line

if TYPE_CHECKING:
    import polars as pl

    from hiersql.backends.load_job import LoadRequest
    from hiersql.datasets.source import DataSource
    from hiersql.evaluation.request import EvaluationRequest
    from hiersql.evaluation.runs import Evaluation
    from hiersql.models.base import Model
    from hiersql.serving.recommendations import ListRequest, Recommendations
    from hiersql.serving.recommender_cache import RecommenderCache
    from hiersql.serving.training_cache import TrainingCache


class LocalBackend(Backend):
    _cache: TrainingCache | None = None

    def load(self, request: LoadRequest) -> pl.DataFrame:
        from hiersql.backends.load_job import run_load
        from hiersql.ingest.loader import Loader

        return run_load(self.store, request, Loader)

    def open_source(self) -> AbstractContextManager[DataSource]:
        return nullcontext(self._source)

    def open_evaluation(self, request: EvaluationRequest) -> AbstractContextManager[Evaluation]:
        from hiersql.evaluation.runs import Evaluation

        return nullcontext(Evaluation(self._source, request))

    def train(
        self,
        name: str,
        model: Model,
        target: str,
        seed: int,
        before_commit: Callable[[Session], None] | None = None,
    ) -> None:
        from hiersql.serving.training import LocalTrainingSet, train_recommender
        from hiersql.serving.training_cache import TrainingCache

        # Release the cached dataset before the next one is loaded.
        self._cache = None
        result = train_recommender(self._source, LocalTrainingSet, name, model, target, seed, before_commit)
        self._cache = TrainingCache.from_result(result)

    def compute_recommendations(self, request: ListRequest) -> Recommendations:
        from hiersql.serving.recommendations import compute_recommendations

        if request.user_ids is not None:
            return compute_recommendations(self._source, request, recommender_cache=self._recommender_cache)
        cache, self._cache = self._cache, None
        return compute_recommendations(self._source, request, cache)

    def write_recommendations(
        self, request: ListRequest, output_directory: str | os.PathLike[str]
    ) -> pl.DataFrame:
        alternative = f"pass {format_option('output')}" if is_command_line() else "write the returned frame"
        raise InvalidArgumentError(
            f"{format_option('output_dir')} needs {format_option('engine', 'spark')}. "
            f"On the local engine, {alternative} instead."
        )

    @cached_property
    def _source(self) -> DataSource:
        from hiersql.datasets.source import DataSource

        return DataSource(self.store)

    @cached_property
    def _recommender_cache(self) -> RecommenderCache:
        from hiersql.serving.recommender_cache import RecommenderCache

        return RecommenderCache()
