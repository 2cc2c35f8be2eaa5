"""The interface of a backend."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from hiersql.db import Session, Store

if TYPE_CHECKING:
    import polars as pl

    from hiersql.backends.load_job import LoadRequest
    from hiersql.datasets.source import DataSource
    from hiersql.evaluation.request import EvaluationRequest
    from hiersql.evaluation.runs import Evaluation
    from hiersql.models.base import Model
    from hiersql.serving.recommendations import ListRequest, Recommendations


class Backend(ABC):
    def __init__(self, store: Store) -> None:
        self.store = store

    @abstractmethod
    def load(self, request: LoadRequest) -> pl.DataFrame:
        """Load the request's sources in one transaction, and return each source's row counts by status."""

    @abstractmethod
    def open_source(self) -> AbstractContextManager[DataSource]:
        """Return a context manager with a source that reaches the interactions."""

    @abstractmethod
    def open_evaluation(self, request: EvaluationRequest) -> AbstractContextManager[Evaluation]:
        """Return a context manager that holds the backend's resources for one evaluation."""

    @abstractmethod
    def train(
        self,
        name: str,
        model: Model,
        target: str,
        seed: int,
        before_commit: Callable[[Session], None] | None = None,
    ) -> None:
        """Fit `model` and store it as `name`. `before_commit` runs in the same transaction."""

    @abstractmethod
    def compute_recommendations(self, request: ListRequest) -> Recommendations:
        """Return the requested lists without storing them."""

    @abstractmethod
    def write_recommendations(
        self, request: ListRequest, output_directory: str | os.PathLike[str]
    ) -> pl.DataFrame:
        """Write all users' lists to `output_directory` as Parquet, and return their row of `outside_data`."""
