"""Ranking for one user or a few, where preparing the faster batch algorithms would take most of the time."""

import numpy as np
from scipy.sparse import csr_array

from hiersql.kernels.jit import jit_no_refcount
from hiersql.kernels.sparse import CSRView
from hiersql.kernels.top_k import allocate_sort_keys
from hiersql.kernels.top_n import ExclusionMask, ScoreMultipliers, TopNResult, compute_dot_product, rank_block

# Up to this many users, scoring every title takes less time than sorting the titles by norm.
MAX_UNPRUNED_USERS = 16

_NO_INDICES = np.empty(0, np.int32)


def make_single_exclusion_mask(*rows: csr_array | None) -> ExclusionMask:
    """Return the mask of one history, without a sparse sum. A title that is in several of `rows` is repeated."""
    indices = np.concatenate([_NO_INDICES, *(row.indices for row in rows if row is not None)], dtype=np.int32)
    indptr = np.array((0, len(indices)), np.uint32)
    excluded = CSRView(indptr, indices.view(np.uint32), np.ones(len(indices), np.float32))
    return ExclusionMask(excluded, np.zeros(1, np.uint32), np.array((-1,), np.int32))


def rank_all_dot_products(
    user_vectors: np.ndarray,
    title_vectors: np.ndarray,
    exclusions: ExclusionMask,
    multipliers: ScoreMultipliers,
    out: TopNResult,
) -> None:
    """Give the result of `rank_dot_products` for every beta, without pruning."""
    block = np.empty((len(user_vectors), len(title_vectors)))
    _compute_dot_products(user_vectors, title_vectors, block)
    all_titles = np.arange(len(title_vectors), dtype=np.uint32)
    rank_block(block, 0, exclusions, multipliers, all_titles, allocate_sort_keys(out.scores.shape[2]), out)


@jit_no_refcount
def _compute_dot_products(user_vectors: np.ndarray, title_vectors: np.ndarray, out: np.ndarray) -> None:
    for user in range(len(user_vectors)):
        for title in range(len(title_vectors)):
            out[user, title] = compute_dot_product(user_vectors[user], title_vectors[title])
