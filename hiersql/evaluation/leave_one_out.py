"""Leave-one-out evaluation: one list per test user and title, reduced to hit statistics batch by batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array, eye_array, hstack

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.data.key_index import get_indices
from hiersql.evaluation.folds import Evaluator, Fold, MetricResults, iter_variant_batches
from hiersql.kernels import sparse
from hiersql.kernels.jit import jit_no_refcount
from hiersql.models.base import Fitted, TrainedModel, get_history_batches
from hiersql.ranking.scores import Scores
from hiersql.recommender import RankingVariant, Recommender
from hiersql.utils import parallel
from hiersql.utils.logging import show_progress

# The rank of a title that is in no list.
_NO_RANK = np.iinfo(np.int16).max


class HitStatistics(NamedTuple):
    """Statistics of all the lists of one ranking variant. Ranks start at 1."""

    hit_ranks: np.ndarray  # (beta_count, list_count): the rank of each held-out rating
    first_ranks: np.ndarray  # (beta_count, subset_count, title_count): the best rank for the subset's users
    segment_counts: np.ndarray  # (beta_count, user_count, cutoff_count): recommended segments


@dataclass(frozen=True, eq=False, kw_only=True)
class LeaveOneOutFold(Fold):
    """`groups` is a (title_count, segment_count) matrix. Titles that share a segment are held out together."""

    groups: csr_array | None = None

    @property
    def history_lengths(self) -> np.ndarray:
        return self.test.history_lengths - 1

    def evaluate(
        self, evaluator: Evaluator, recommender: Recommender, variants: Sequence[RankingVariant]
    ) -> MetricResults:
        subset_users = evaluator.load_fold(self).fetch_frame("evaluator/list_subset_users")
        in_subset = np.zeros((len(self.test), subset_users.height), bool)
        for subset, user_keys in enumerate(subset_users["user_keys"]):
            in_subset[get_indices(self.test.user_keys, user_keys.to_numpy()), subset] = True
        results = []
        rows_per_config = self.test.ratings.nnz // 4 + subset_users.height * len(self.test.title_keys)
        for variant_batch in iter_variant_batches(variants, rows_per_config):
            variant_statistics = self.compute_hit_statistics(
                recommender.trained, variant_batch, evaluator.top_ns, in_subset
            )
            config_ids = np.array(
                [config_id for variant in variant_batch for config_id in variant.config_ids], np.int32
            )
            merged = HitStatistics(*map(np.concatenate, zip(*variant_statistics, strict=True)))
            frames = self._build_frames(
                merged, config_ids, subset_users["subset"], np.array(evaluator.top_ns)
            )
            results.append(
                evaluator.score(self, "evaluator/score_leave_one_out", config_ids.tolist(), **frames)
            )
        return MetricResults.concat(results)

    def compute_hit_statistics(
        self,
        trained: TrainedModel,
        variants: Sequence[RankingVariant],
        top_ns: list[int],
        in_subset: np.ndarray,
    ) -> list[HitStatistics]:
        """Rank every leave-one-out list, and return the statistics of each variant.

        `in_subset` is a (user_count, subset_count) mask of the users who have a title in each subset.
        """
        test, cutoffs = self.test, np.array(top_ns)
        list_count = len(test.held_out_entries)
        variant_statistics = [
            HitStatistics(
                np.full((len(variant.config_ids), list_count), _NO_RANK, np.int16),
                np.full(
                    (len(variant.config_ids), in_subset.shape[1], len(test.title_keys)), _NO_RANK, np.int16
                ),
                np.zeros((len(variant.config_ids), len(test), len(top_ns)), np.int32),
            )
            for variant in variants
        ]
        entries_per_list = max(top_ns) * max(len(variant.config_ids) for variant in variants)
        with show_progress(f"Testing {trained.model.name}", list_count * len(variants)) as advance:
            for batch in self._iter_batches(trained, entries_per_list):
                scores, histories = self._score_batch(trained.scorer, batch)
                for variant, statistics in zip(variants, variant_statistics, strict=True):
                    lists = variant.rank(scores, histories, max(top_ns)).title_indices
                    if test.is_available is not None:
                        # An unavailable title is history, not a test case.
                        lists[:, ~test.is_available[batch.held_out_titles]] = -1
                    _accumulate_statistics(lists, batch, in_subset, cutoffs, statistics)
                    advance(len(batch))
        return variant_statistics

    def _iter_batches(self, trained: TrainedModel, entries_per_list: int) -> Iterator[LeaveOneOutBatch]:
        lengths = self.test.history_lengths
        is_materialized = trained.scorer.materializes_histories or self.groups is not None
        costs = np.repeat(lengths * is_materialized, lengths)
        if self.groups is not None:
            hidden_counts = self._complete_groups @ self._complete_groups.sum(axis=0)
            costs = costs + hidden_counts[self.test.ratings.indices]
        return (
            LeaveOneOutBatch(self.test, *bounds)
            for bounds in get_history_batches(
                costs[self.test.held_out_entries], trained.model, entries_per_list
            )
        )

    def _score_batch(self, scorer: Fitted, batch: LeaveOneOutBatch) -> tuple[Scores, Data | LeaveOneOutBatch]:
        """Return the scores of the batch, and the histories that the ranker excludes."""
        if self.groups is None:
            return scorer.score_leave_one_out(batch), batch
        hidden_titles = self._complete_groups[batch.held_out_titles] @ self._complete_groups.T
        hidden_titles.sort_indices()
        user_rows = self.test.take_rows(batch.row_indices)
        is_other_title = hidden_titles.indices != np.repeat(
            batch.held_out_titles, np.diff(hidden_titles.indptr)
        )
        histories = user_rows.filter_entries(~sparse.contains_entries(hidden_titles, user_rows.ratings))
        # Rows with the same user and group set have the same history, which is scored once.
        history_ids = (
            batch.row_indices.astype(np.int64) * len(self._group_set_ids)
            + self._group_set_ids[batch.held_out_titles]
        )
        _, first_rows, inverse = np.unique(history_ids, return_index=True, return_inverse=True)
        scores = scorer.scores(histories.take_rows(first_rows)).take_rows(inverse)
        return scores, replace(histories, excluded=sparse.filter_entries(hidden_titles, is_other_title))

    @cached_property
    def _complete_groups(self) -> csr_array:
        """`groups`, with a singleton group for each title that is in no segment."""
        assert self.groups is not None
        ungrouped_titles = np.flatnonzero(np.diff(self.groups.indptr) == 0)
        singletons = eye_array(self.groups.shape[0], dtype=np.float32, format="csr")[:, ungrouped_titles]
        return hstack([self.groups, singletons], format="csr")

    @cached_property
    def _group_set_ids(self) -> np.ndarray:
        """An id for each title, equal for titles that are in the same groups."""
        ids: dict[bytes, int] = {}
        rows = np.split(self._complete_groups.sorted_indices().indices, self._complete_groups.indptr[1:-1])
        return np.array([ids.setdefault(row.tobytes(), len(ids)) for row in rows])

    def _build_frames(
        self, statistics: HitStatistics, config_ids: np.ndarray, subsets: pl.Series, top_ns: np.ndarray
    ) -> dict[str, pl.DataFrame]:
        """Return the input tables of the statement `evaluator/score_leave_one_out`."""
        test = self.test
        config_index, list_index = np.nonzero(statistics.hit_ranks != _NO_RANK)
        entry_index = test.held_out_entries[list_index]
        hits = {
            "config_id": config_ids[config_index],
            "user_key": test.user_keys[sparse.expand_indptr(test.ratings.indptr)[entry_index]],
            "title_key": test.title_keys[test.ratings.indices[entry_index]],
            "rank": statistics.hit_ranks[config_index, list_index],
        }
        config_index, subset_index, title_index = np.nonzero(statistics.first_ranks != _NO_RANK)
        first_ranks = {
            "config_id": config_ids[config_index],
            "subset": subsets[subset_index],
            "title_key": test.title_keys[title_index],
            "rank": statistics.first_ranks[config_index, subset_index, title_index],
        }
        config_index, user_index, cutoff_index = np.nonzero(statistics.segment_counts)
        segment_counts = {
            "config_id": config_ids[config_index],
            "user_key": test.user_keys[user_index],
            "top_n": top_ns[cutoff_index],
            "segment_count": statistics.segment_counts[config_index, user_index, cutoff_index],
        }
        tables = {"hits": hits, "first_ranks": first_ranks, "segment_counts": segment_counts}
        return {name: pl.DataFrame(columns) for name, columns in tables.items()}


def _accumulate_statistics(
    lists: np.ndarray,
    batch: LeaveOneOutBatch,
    in_subset: np.ndarray,
    top_ns: np.ndarray,
    statistics: HitStatistics,
) -> None:
    """Add the lists of `batch` to `statistics` in parallel. No two jobs write to the same array."""
    first_segment_index = int(np.count_nonzero(batch.data.title_keys > 0))
    jobs = []
    for titles, (hit_ranks, first_ranks, segment_counts) in zip(
        lists, zip(*statistics, strict=True), strict=True
    ):
        jobs += [
            partial(_update_first_ranks, titles, batch.row_indices, in_subset, first_ranks),
            partial(_record_hit_ranks, titles, batch.held_out_titles, hit_ranks[batch.start :]),
        ]
        if first_segment_index < len(batch.data.title_keys):
            jobs.append(
                partial(
                    _count_segments, titles, batch.row_indices, top_ns, first_segment_index, segment_counts
                )
            )
    parallel.run_parallel(*jobs)


@jit_no_refcount
def _record_hit_ranks(lists: np.ndarray, held_out_titles: np.ndarray, hit_ranks: np.ndarray) -> None:
    for row in range(len(lists)):
        hit_rank = 0
        for rank in range(lists.shape[1]):
            hit_rank += (rank + 1) * (lists[row, rank] == held_out_titles[row])
        hit_ranks[row] = hit_rank if hit_rank else _NO_RANK


@jit_no_refcount
def _count_segments(
    lists: np.ndarray,
    row_indices: np.ndarray,
    top_ns: np.ndarray,
    first_segment_index: int,
    segment_counts: np.ndarray,
) -> None:
    for row in range(len(lists)):
        for cutoff_index in range(len(top_ns)):
            segment_count = 0
            for rank in range(min(top_ns[cutoff_index], lists.shape[1])):
                segment_count += lists[row, rank] >= first_segment_index
            segment_counts[np.uint64(row_indices[row]), cutoff_index] += segment_count


@jit_no_refcount
def _update_first_ranks(
    lists: np.ndarray, row_indices: np.ndarray, in_subset: np.ndarray, first_ranks: np.ndarray
) -> None:
    for row in range(len(lists)):
        for subset in range(in_subset.shape[1]):
            if in_subset[np.uint64(row_indices[row]), subset]:
                for rank in range(lists.shape[1]):
                    title = lists[row, rank]
                    if title >= 0 and rank < first_ranks[subset, np.uint32(title)]:
                        first_ranks[subset, np.uint32(title)] = rank + 1
