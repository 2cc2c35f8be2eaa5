"""Continuing top-N lists, and converting them to matrices and frames."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels.top_n import TopNResult
from hiersql.ranking.ranker import Ranker
from hiersql.ranking.scores import Dense, Scores


def zero_rows(scores: Scores, is_zero: np.ndarray) -> Scores:
    if not is_zero.any():
        return scores
    return Dense(lambda start, stop: np.where(is_zero[start:stop, None], 0, scores.to_dense(start, stop)))


def append_titles(
    result: TopNResult,
    short_rows: np.ndarray,
    data: Data,
    score: Callable[[Data], Scores],
    ranker: Ranker,
    beta: float = 0,
) -> None:
    """Continue the lists at `short_rows` in place with the titles of `score`, under the constraints of `ranker`."""
    prefixes = TopNResult(result.title_indices[short_rows], result.scores[short_rows])
    histories = data.take_rows(short_rows)
    listed = to_matrix(prefixes._replace(scores=np.ones_like(prefixes.scores)), histories)
    histories = replace(
        histories, excluded=listed if histories.excluded is None else listed + histories.excluded
    )
    is_empty = prefixes.title_indices < 0
    tail = ranker.with_betas([beta]).rank(
        score(histories), histories, is_empty.shape[1], prefixes.title_indices
    )
    rows, ranks = np.nonzero(is_empty)
    tail_ranks = ranks - (~is_empty).sum(axis=1)[rows]
    result.title_indices[short_rows[rows], ranks] = tail.title_indices[0, rows, tail_ranks]
    result.scores[short_rows[rows], ranks] = tail.scores[0, rows, tail_ranks]


def split_by_beta(result: TopNResult) -> list[TopNResult]:
    return [TopNResult(*arrays) for arrays in zip(*result, strict=True)]


def to_matrix(result: TopNResult, data: Data) -> csr_array:
    """Return the scores of `result` in the shape of `data.ratings`."""
    rows, ranks = np.nonzero(result.title_indices >= 0)
    return csr_array(
        (result.scores[rows, ranks], (rows, result.title_indices[rows, ranks])), data.ratings.shape
    )


def to_frame(result: TopNResult, tiers: np.ndarray, data: Data) -> pl.DataFrame:
    is_valid = result.title_indices >= 0
    ranks = np.arange(1, is_valid.shape[1] + 1, dtype=np.int32)
    return pl.DataFrame(
        {
            "user_key": np.repeat(data.user_keys, is_valid.sum(axis=1)),
            "rank": np.broadcast_to(ranks, is_valid.shape)[is_valid],
            "title_key": data.title_keys[result.title_indices[is_valid]],
            "score": result.scores[is_valid],
            "tier": tiers[is_valid],
        }
    )
