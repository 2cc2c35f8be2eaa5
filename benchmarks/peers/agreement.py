"""Reduce a job's result to a comparable answer, outside the timed section, and compare two answers."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse

from benchmarks.peers import cases
from benchmarks.peers.cases import Inputs

_QUALITY_USERS, _QUALITY_N = 10_000, 20


class Comparison(NamedTuple):
    agrees: bool
    evidence: str


def get_neighbor_weights(weights: Any, inputs: Inputs) -> np.ndarray:
    """Return sorted off-diagonal values: libraries break ties differently, and some keep the diagonal."""
    entries = weights.tocoo()
    is_off_diagonal = entries.row != entries.col
    off_diagonal = csr_array(
        (entries.data[is_off_diagonal], (entries.row[is_off_diagonal], entries.col[is_off_diagonal])),
        weights.shape,
    )
    return _get_largest_values(off_diagonal, cases.SMALL_K)


def get_list_scores(lists: Any, inputs: Inputs) -> np.ndarray:
    return _get_largest_values(lists, cases.N) if issparse(lists) else np.maximum(lists, 0)


def flatten_recalls(recalls: Any, inputs: Inputs) -> np.ndarray:
    return np.ravel(recalls)


def compute_validation_recall(vectors: tuple[np.ndarray, np.ndarray], inputs: Inputs) -> np.ndarray:
    users, titles = vectors
    train, validation = inputs.load_matrix("train"), inputs.load_matrix("validation")
    hit_count, stop = 0, min(len(users), _QUALITY_USERS)
    for start in range(0, stop, 200):
        rows = slice(start, start + 200)
        scores = users[rows] @ titles.T
        scores[train[rows].nonzero()] = -np.inf
        thresholds = np.partition(scores, -_QUALITY_N, axis=1)[:, -_QUALITY_N]
        user_rows, title_columns = validation[rows].nonzero()
        hit_count += np.count_nonzero(scores[user_rows, title_columns] >= thresholds[user_rows])
    return np.array([hit_count / validation[:stop].nnz])


def compare_values(hiersql_answer: np.ndarray, peer_answer: np.ndarray) -> Comparison:
    share = np.isclose(hiersql_answer, peer_answer, rtol=1e-3, atol=1e-6).mean()
    return Comparison(share > 0.999, f"{share:.2%} of values equal")


def compare_recalls(hiersql_answer: np.ndarray, peer_answer: np.ndarray) -> Comparison:
    """The tolerance allows for ties among neighbours and among scores."""
    worst = np.abs(hiersql_answer - peer_answer).argmax()
    return Comparison(
        abs(hiersql_answer[worst] - peer_answer[worst]) < 0.005,
        f"recall {hiersql_answer[worst]:.4f}, {peer_answer[worst]:.4f}",
    )


def compare_quality(hiersql_answer: np.ndarray, peer_answer: np.ndarray) -> Comparison:
    """A peer that does worse by more than 2% was not run at equal quality."""
    return Comparison(
        peer_answer[0] > 0.98 * hiersql_answer[0], f"recall {hiersql_answer[0]:.4f}, {peer_answer[0]:.4f}"
    )


def compare_totals(hiersql_answer: np.ndarray, peer_answer: np.ndarray) -> Comparison:
    """Compare the sums of all stored scores. The tolerance allows for ties."""
    ratio = peer_answer[0] / hiersql_answer[0]
    return Comparison(abs(ratio - 1) < 0.05, f"summed scores {ratio - 1:+.1%}")


def _get_largest_values(matrix: Any, n: int) -> np.ndarray:
    lengths = np.diff(matrix.indptr)
    values = np.zeros((len(lengths), max(n, lengths.max())), np.float32)
    values[np.arange(values.shape[1]) < lengths[:, None]] = matrix.data
    return -np.sort(-values, axis=1)[:, :n]
