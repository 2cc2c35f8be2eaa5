"""Raising a model's scores by the relevance of `SegmentAffinity`, on the scale of each user's best model score.

Only the values of the scores are read, so it works for every scorer. `sql/templates/parts/new_titles.sql.j2` is the
same in SQL.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.data.key_index import get_indices
from hiersql.kernels import sparse
from hiersql.kernels.top_n import TopNResult
from hiersql.ranking.constraints import RankingConstraints
from hiersql.ranking.ranker import Ranker
from hiersql.ranking.scores import Scores, parallel_for_blocks, to_sparse_scores
from hiersql.ranking.segment_affinity import SegmentAffinity
from hiersql.utils.csr_rows import take_rows


@dataclass(frozen=True, eq=False)
class Promotion:
    """The raised scores of one batch of users, for each beta of `ranker`."""

    affinity: SegmentAffinity
    scores: Scores
    ranker: Ranker
    data: Data
    has_scores: np.ndarray  # by row; False for an unknown user whom the model does not score
    relates_titles: bool  # whether the new titles of a history raise trained titles

    def update_lists(self, results: list[TopNResult]) -> None:
        """Change `results`, which `ranker` gave for `scores`, in place to the lists of the raised scores."""
        constraints = self.ranker.constraints
        best_scores = None
        for rows, relevance in self._iter_relevance():
            if best_scores is None:
                # Without rules and filters, the lists start with the best scores, which saves a scoring pass.
                is_unconstrained = constraints.is_only_mask(self.data.is_available)
                best_scores = self._get_best_scores(
                    results if is_unconstrained else self._rank_without_rules()
                )
            histories, ranker = self.data.take_rows(rows), self.ranker.with_betas([0])
            for result, scores in zip(
                results, self._iter_raised_scores(rows, relevance, best_scores), strict=True
            ):
                top_n = result.scores.shape[1]
                if constraints.caps or constraints.calibration:
                    lists = _get_first_beta(ranker.rank(scores, histories, top_n))
                else:
                    # No score falls, so the top N are among the previous top N and the raised titles.
                    raised = _get_first_beta(ranker.rank(to_sparse_scores(scores.raised), histories, top_n))
                    lists = _merge_lists(TopNResult(result.title_indices[rows], result.scores[rows]), raised)
                result.title_indices[rows], result.scores[rows] = lists

    def iter_scores(self) -> Iterator[Scores]:
        """Yield the raised scores of all rows, after the popularity penalty, for each beta."""
        relevance = csr_array(self.data.ratings.shape, dtype=np.float32)
        for rows, batch in self._iter_relevance():
            entries = rows[sparse.expand_indptr(batch.indptr)], batch.indices
            relevance = relevance + csr_array((batch.data, entries), relevance.shape)
        best_scores = self._get_best_scores(self._rank_without_rules())
        return self._iter_raised_scores(np.arange(len(self.data)), relevance, best_scores)

    def _iter_relevance(self) -> Iterator[tuple[np.ndarray, csr_array]]:
        """Yield batches of the rows that have a title to raise, and the relevance of those titles."""
        ratings, constraints = self.data.ratings, self.ranker.constraints
        for start, relevance in self.affinity.iter_promotable(ratings, _get_max_multipliers(constraints)):
            if relevance.nnz:
                user_keys = self.data.user_keys[start + sparse.expand_indptr(relevance.indptr)]
                multipliers = _gather_multipliers(constraints, user_keys, relevance.indices)
                relevance = sparse.filter_entries(
                    relevance, relevance.data * multipliers >= self.affinity.threshold
                )
            if self.relates_titles and self._has_new_history:
                batch_ratings = ratings[start : start + relevance.shape[0]]
                relevance = relevance + self.affinity.score_trained_titles(batch_ratings)
            if relevance.nnz:
                rows = np.flatnonzero(np.diff(relevance.indptr))
                yield start + rows, take_rows(relevance, rows)

    def _iter_raised_scores(
        self, rows: np.ndarray, relevance: csr_array, best_scores_by_beta: list[np.ndarray]
    ) -> Iterator[RaisedScores]:
        scores = self.scores if len(rows) == len(self.data) else self.scores.take_rows(rows)
        entry_rows = rows[sparse.expand_indptr(relevance.indptr)]
        # A model may score a new title from its segments too, so a sum would count them twice.
        is_summed = ~self.affinity.is_new[relevance.indices] & self.has_scores[entry_rows]
        raw_scores = np.zeros(relevance.nnz)
        raw_scores[is_summed] = _gather_scores(scores, sparse.filter_entries(relevance, is_summed))
        for inverse_penalties, best_scores in zip(self._inverse_penalties, best_scores_by_beta, strict=True):
            model_scores = raw_scores * np.where(raw_scores > 0, inverse_penalties[relevance.indices], 1)
            raised = raise_scores(model_scores, relevance.data, best_scores[entry_rows])
            yield RaisedScores(
                scores, self.has_scores[rows], inverse_penalties, sparse.with_values(relevance, raised)
            )

    @cached_property
    def _has_new_history(self) -> bool:
        return bool(self.affinity.is_new[self.data.ratings.indices].any())

    @cached_property
    def _inverse_penalties(self) -> np.ndarray:
        return self.ranker.without_constraints().multipliers.positive

    def _rank_without_rules(self) -> list[TopNResult]:
        """Return each row's best available title before rules and filters, for each beta."""
        ranker = self.ranker.without_constraints(self.data.is_available)
        return [TopNResult(*arrays) for arrays in zip(*ranker.rank(self.scores, self.data, 1), strict=True)]

    def _get_best_scores(self, results: list[TopNResult]) -> list[np.ndarray]:
        """Return the first score of each list, or 1 if the model scores no title for that row."""
        return [
            np.where((titles[:, 0] >= 0) & self.has_scores, scores[:, 0], 1).astype(np.float64)
            for titles, scores in results
        ]


@dataclass(frozen=True)
class RaisedScores(Scores):
    """`scores` after the popularity penalty, with the entries of `raised` where those are higher."""

    scores: Scores
    has_scores: np.ndarray
    inverse_penalties: np.ndarray
    raised: csr_array

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        block = self.scores.to_dense(start, stop)
        block[~self.has_scores[start:stop]] = 0
        np.multiply(block, self.inverse_penalties, out=block, where=block > 0)
        raised = self.raised[start:stop]
        entries = sparse.expand_indptr(raised.indptr), raised.indices
        block[entries] = np.where(block[entries] == 0, raised.data, np.maximum(block[entries], raised.data))
        return block


def raise_scores(model_scores: np.ndarray, relevance: np.ndarray, best_scores: np.ndarray) -> np.ndarray:
    """Return `model_scores` raised by `relevance` times `best_scores`, in float32.

    Like a rule's multiplier, a factor multiplies a positive best score and divides a negative one.
    """
    is_positive = best_scores > 0
    factors = relevance + np.maximum(model_scores / best_scores, 0) * is_positive
    factors += np.divide(
        best_scores, model_scores, out=np.zeros(len(factors)), where=~is_positive & (model_scores < 0)
    )
    return np.where(is_positive, best_scores * factors, np.maximum(best_scores / factors, -3.4e38)).astype(
        np.float32
    )


def _get_max_multipliers(constraints: RankingConstraints) -> np.ndarray | None:
    """Return each title's largest multiplier for any user."""
    if (by_user := constraints.user_multipliers) is None:
        return constraints.multipliers
    maxima = by_user.group_multipliers.max(axis=0)
    np.maximum.at(maxima, by_user.overrides.indices, by_user.overrides.data)
    return maxima if constraints.multipliers is None else maxima * constraints.multipliers


def _gather_multipliers(
    constraints: RankingConstraints, user_keys: np.ndarray, titles: np.ndarray
) -> np.ndarray:
    """Return the multiplier of each pair of `user_keys` and `titles`, in float64."""
    multipliers = np.ones(len(titles)) if constraints.multipliers is None else constraints.multipliers[titles]
    if (by_user := constraints.user_multipliers) is None:
        return multipliers
    users = get_indices(by_user.user_keys, user_keys)
    user_multipliers = by_user.group_multipliers[by_user.group_indices[users], titles]
    offsets = sparse.find_entry_offsets(by_user.overrides, users, titles)
    user_multipliers[offsets >= 0] = by_user.overrides.data[offsets[offsets >= 0]]
    return multipliers * user_multipliers


def _gather_scores(scores: Scores, entries: csr_array) -> np.ndarray:
    """Return the score at each entry of `entries`. Only the rows that have an entry are computed."""
    values = np.empty(entries.nnz)
    if not entries.nnz:
        return values
    rows = np.flatnonzero(np.diff(entries.indptr))
    scores, entries = scores.take_rows(rows), take_rows(entries, rows)

    def gather_block(start: int, stop: int) -> None:
        offsets = slice(entries.indptr[start], entries.indptr[stop])
        block_rows = sparse.expand_indptr(entries.indptr[start : stop + 1])
        values[offsets] = scores.to_dense(start, stop)[block_rows, entries.indices[offsets]]

    parallel_for_blocks(gather_block, *entries.shape)
    return values


def _get_first_beta(result: TopNResult) -> TopNResult:
    return TopNResult(result.title_indices[0], result.scores[0])


def _merge_lists(first: TopNResult, second: TopNResult) -> TopNResult:
    """Return the top titles of both lists, as many as `first` has ranks. A title in both keeps its higher score."""
    titles, scores = (np.hstack(arrays) for arrays in zip(first, second, strict=True))
    order = np.lexsort((-scores, titles))
    titles, scores = np.take_along_axis(titles, order, 1), np.take_along_axis(scores, order, 1)
    titles[:, 1:][titles[:, 1:] == titles[:, :-1]] = -1
    order = np.lexsort((titles, -scores, titles < 0))[:, : first.scores.shape[1]]
    return TopNResult(np.take_along_axis(titles, order, 1), np.take_along_axis(scores, order, 1))
