"""Adapters between a scorer's training columns and all titles, which include those loaded after training."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Baskets, Data, DatasetLoader, Events
from hiersql.data.key_index import get_indices
from hiersql.kernels import sparse
from hiersql.kernels.top_n import ExclusionMask, ScoreMultipliers, TopNResult
from hiersql.ranking.scores import Scores
from hiersql.utils.csr_rows import create_csr

if TYPE_CHECKING:
    import polars as pl

# As `Data.now`, it is later than every event, so no history is shifted.
_LATEST_TIME = 2**62


@dataclass(frozen=True, eq=False)
class TrainingColumns:
    mask: np.ndarray  # by title, whether it was a column of the training data

    @cached_property
    def title_indices(self) -> np.ndarray:
        """By column, its index among all titles."""
        return np.flatnonzero(self.mask).astype(np.int32)

    @cached_property
    def column_indices(self) -> np.ndarray:
        """By title, its column, or -1 for an added title."""
        return np.where(self.mask, np.cumsum(self.mask) - 1, -1).astype(np.int32)

    def expand(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, which are by column, by title. An added title gets 0."""
        return np.where(self.mask, values[self.column_indices], 0)

    def select_entries(self, matrix: csr_array) -> csr_array:
        selected = sparse.filter_entries(matrix, self.mask[matrix.indices])
        shape = (matrix.shape[0], len(self.title_indices))
        return create_csr(selected.data, self.column_indices[selected.indices], selected.indptr, shape)

    def select_data(self, data: Data) -> Data:
        """Return `data` without the columns of the added titles."""
        ratings = self.select_entries(data.ratings)
        return replace(
            data,
            ratings=ratings,
            seen=ratings if data.seen is data.ratings else self.select_entries(data.seen),
            excluded=None if data.excluded is None else self.select_entries(data.excluded),
            title_keys=data.title_keys[self.mask],
            is_available=None if data.is_available is None else data.is_available[self.mask],
            loader=cast("DatasetLoader", _ColumnSubsetLoader(data, self)),
            loader_rows=np.arange(len(data)),
        )


class _ColumnSubsetLoader:
    """The loader of the rows of `data`, on the training columns. Its cost depends only on those rows."""

    def __init__(self, data: Data, columns: TrainingColumns) -> None:
        self._data = data
        self._columns = columns

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data.loader, name)

    @cached_property
    def events(self) -> Events:
        # `Data.events` drops the events with the index -1, which has no rating.
        events = replace(self._data, reference_time=_LATEST_TIME).events
        return replace(events, titles=self._columns.column_indices[events.titles])

    @cached_property
    def baskets(self) -> Baskets:
        baskets = self._data.loader.baskets
        rows = get_indices(self._data.loader_rows, baskets.user_rows)
        included = np.flatnonzero((rows >= 0) | (baskets.user_rows < 0))
        return Baskets(rows[included], self._columns.select_entries(baskets.titles[included]))

    @property
    def user_columns(self) -> pl.DataFrame:
        return self._data.user_columns

    @cached_property
    def groups(self) -> dict[str, csr_array]:
        return {level: matrix[self._columns.title_indices] for level, matrix in self._data.groups.items()}

    def load_window(self, since: int | None, before: int | None) -> Data:
        window = self._data.loader.load_window(since, before)
        return self._columns.select_data(window.take_rows(self._data.loader_rows))

    def load_histories(self, rows: np.ndarray, end_times: np.ndarray) -> Data:
        return self._columns.select_data(
            self._data.loader.load_histories(self._data.loader_rows[rows], end_times)
        )

    def select_users(self, rows: np.ndarray) -> _ColumnSubsetLoader:
        return _ColumnSubsetLoader(self._data.take_rows(rows), self._columns)


@dataclass(frozen=True)
class ExpandedScores(Scores):
    """`scores`, which are by training column, by title. An added title has no score."""

    scores: Scores
    columns: TrainingColumns

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        block = np.zeros((stop - start, len(self.columns.mask)))
        block[:, self.columns.title_indices] = self.scores.to_dense(start, stop)
        return block

    def truncate_neighbors(self, k: int) -> ExpandedScores:
        return replace(self, scores=self.scores.truncate_neighbors(k))

    def take_rows(self, rows: np.ndarray) -> ExpandedScores:
        return replace(self, scores=self.scores.take_rows(rows))

    def select_top_n(
        self, exclusions: ExclusionMask, multipliers: ScoreMultipliers, top_n: int
    ) -> TopNResult:
        indptr, indices, values = exclusions.excluded
        shape = (len(indptr) - 1, len(self.columns.mask))
        excluded = create_csr(values, indices.view(np.int32), indptr.view(np.int32), shape)
        title_indices = self.columns.title_indices
        column_indices, scores = self.scores.select_top_n(
            exclusions._replace(excluded=sparse.to_csr_view(self.columns.select_entries(excluded))),
            ScoreMultipliers(*(array.take(title_indices, axis=-1) for array in multipliers)),
            min(top_n, len(title_indices)),
        )
        titles = np.where(column_indices >= 0, title_indices[column_indices], -1)
        if scores.shape[2] == top_n:
            return TopNResult(titles, scores)
        padding = [(0, 0), (0, 0), (0, top_n - scores.shape[2])]
        return TopNResult(np.pad(titles, padding, constant_values=-1), np.pad(scores, padding))
