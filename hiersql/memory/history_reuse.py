"""Loading the histories of a new copy: only those that differ from the previous copy's are aggregated again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from hiersql.data.dataset import Data, Events
from hiersql.data.key_index import get_indices
from hiersql.datasets import load_dataset
from hiersql.datasets.exclusions import exclude_abandoned
from hiersql.datasets.loader import WarehouseLoader
from hiersql.datasets.source import DataSource
from hiersql.kernels.sparse import get_entry_offsets
from hiersql.models.base import Model

# An indptr, the title index of each entry, and any further arrays by entry.
type _Rows = Sequence[np.ndarray]


@dataclass(frozen=True, eq=False)
class Histories:
    """The histories of `user_keys` over `title_keys`, under the rating parameters of `model`."""

    source: DataSource
    target: str
    model: Model
    user_keys: np.ndarray
    title_keys: np.ndarray

    def load(self, previous: tuple[Histories, Data] | None) -> Data:
        """`previous` has histories of another copy with the same target and parameters, and their data."""
        if previous is None:
            return self._read_users(self.user_keys)
        previous_histories, previous_data = previous
        title_indices = get_indices(self.title_keys, previous_data.title_keys)
        # Entries are sorted by title index, so the common titles must have kept their order.
        if (np.diff(title_indices[title_indices >= 0]) < 0).any():
            return self._read_users(self.user_keys)
        rows = get_indices(previous_data.user_keys, self.user_keys)
        is_changed = (rows < 0) | (previous_histories.digests[rows] != self.digests)
        changed_data = self._read_users(self.user_keys[is_changed])
        rows[is_changed] = len(previous_data) + np.arange(len(changed_data))
        return self._merge_datasets(previous_data, changed_data, rows, title_indices)

    @cached_property
    def digests(self) -> np.ndarray:
        """By user, a hash of all that their history derives from. It is 0 without an interaction."""
        with self.source.read() as db:
            frame = db.fetch_frame(
                "serving_requests/digest_histories",
                target=self.target,
                reads_sizes=self.model.aggregation == "mean",
                selected_titles=pl.DataFrame({"title_key": self.title_keys}),
            )
        digests = np.append(frame["digest"].to_numpy(), 0)
        return digests[get_indices(frame["user_key"].to_numpy(), self.user_keys)]

    def _read_users(self, user_keys: np.ndarray) -> Data:
        data = load_dataset(
            self.source, self.target, self.model, user_keys=user_keys, title_keys=self.title_keys
        )
        return exclude_abandoned(self.source, self.target, self.model, data)

    def _merge_datasets(
        self, previous: Data, changed: Data, rows: np.ndarray, title_indices: np.ndarray
    ) -> Data:
        """Return `rows` of the concatenation of `previous` and `changed`. `title_indices` maps the previous columns."""

        def merge_rows(previous_rows: _Rows, changed_rows: _Rows) -> _Rows:
            previous_indptr, previous_titles, *previous_values = previous_rows
            indptr = np.concatenate([previous_indptr, previous_indptr[-1] + changed_rows[0][1:]])
            offsets, indptr = get_entry_offsets(indptr, rows)
            pairs = zip([title_indices[previous_titles], *previous_values], changed_rows[1:], strict=True)
            return [indptr, *(np.concatenate(pair, dtype=pair[0].dtype)[offsets] for pair in pairs)]

        def merge_matrices(previous_matrix: csr_array | None, changed_matrix: csr_array | None) -> csr_array:
            indptr, indices, values = merge_rows(
                _to_rows(previous_matrix, previous), _to_rows(changed_matrix, changed)
            )
            return csr_array((values, indices, indptr.astype(np.int32)), (len(rows), len(self.title_keys)))

        loader = replace(cast("WarehouseLoader", changed.loader), user_keys=self.user_keys)
        previous_loader = cast("WarehouseLoader", previous.loader)
        if previous_loader.event_cache and changed.has_times:
            event_rows = (_events_to_rows(data.loader.events) for data in (previous, changed))
            loader.event_cache.append(Events(*merge_rows(*event_rows)))
        ratings = merge_matrices(previous.ratings, changed.ratings)
        is_seen_rated = all(data.seen is data.ratings for data in (previous, changed))
        has_exclusions = previous.excluded is not None or changed.excluded is not None
        return replace(
            changed,
            ratings=ratings,
            seen=ratings if is_seen_rated else merge_matrices(previous.seen, changed.seen),
            excluded=merge_matrices(previous.excluded, changed.excluded) if has_exclusions else None,
            user_keys=self.user_keys,
            loader=loader,
            loader_rows=np.arange(len(rows)),
        )


def _events_to_rows(events: Events) -> _Rows:
    return events.starts, events.titles, events.times, events.portions


def _to_rows(matrix: csr_array | None, data: Data) -> _Rows:
    if matrix is None:
        matrix = csr_array(data.ratings.shape, dtype=np.float32)
    return matrix.indptr, matrix.indices, matrix.data
