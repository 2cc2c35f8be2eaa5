"""The segments of all hierarchy levels as one matrix, and the edges from segments to titles."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack

from hiersql.data.dataset import Data
from hiersql.kernels import sparse
from hiersql.models.markov.counts import BACKWARD, FORWARD, TransitionCounts
from hiersql.models.markov.graph import PRIMARY, SECONDARY, WALK, Edges
from hiersql.models.markov.transitions import compute_log_popularity
from hiersql.models.neighborhood.similarity import CosineNorms, compute_top_k_product

# The levels with the most members get weights of their own, and all others share the last set of weights.
_MAX_LEVEL_GROUPS = 6
# These bound the segments of a history. A title keeps its largest segments of a level.
_MAX_LEVELS = 32
_MAX_SEGMENTS_PER_LEVEL = 16
# By feature of a segment's edge: the activation that it multiplies, and whether each level group has its own weight.
SEGMENT_FEATURES = {
    "walk_member": (WALK, True),
    "member": (SECONDARY, True),
    "successor": (PRIMARY, True),
    "member_specificity": (PRIMARY, False),
    "member_popularity": (SECONDARY, False),
}
_BACKWARD_WEIGHT = 0.5


class Segments(NamedTuple):
    """The segments that have several titles, but not all of them."""

    keys: np.ndarray
    level_groups: np.ndarray
    # Of shape (title_count, segment_count). A title's values sum to 1 in each level in which it has a segment.
    memberships: csr_array

    @staticmethod
    def from_dataset(data: Data, has_hierarchy: bool) -> Segments:
        title_count = len(data.title_keys)
        levels = []
        for level, matrix in (data.groups if has_hierarchy else {}).items():
            columns, memberships = _select_segments(matrix)
            if len(columns):
                levels.append((data.group_keys[level][columns], memberships))
        levels = sorted(levels, key=lambda level: -np.count_nonzero(np.diff(level[1].indptr)))[:_MAX_LEVELS]
        groups = np.minimum(np.arange(len(levels)), _MAX_LEVEL_GROUPS - 1)
        return Segments(
            np.concatenate([np.empty(0, np.int32), *(keys for keys, _ in levels)]),
            np.repeat(groups, [len(keys) for keys, _ in levels]),
            hstack([csr_array((title_count, 0), dtype=np.float32), *(shares for _, shares in levels)], "csr"),
        )

    def compute_shares(self, user_counts: np.ndarray) -> np.ndarray:
        """Return each segment's smoothed share of the ratings."""
        return (self.memberships.T @ (user_counts + 0.5) / (user_counts + 0.5).sum()).astype(np.float32)


def _select_segments(matrix: csr_array) -> tuple[np.ndarray, csr_array]:
    """Return the informative columns of one level of `Data.groups`, and their memberships."""
    sizes = np.bincount(matrix.indices, minlength=matrix.shape[1])
    columns = np.flatnonzero((sizes > 1) & (sizes < matrix.shape[0]))
    columns = columns[np.argsort(-sizes[columns], kind="stable")]
    members = matrix[:, columns].sorted_indices()
    ranks = np.arange(members.nnz) - np.repeat(members.indptr[:-1], np.diff(members.indptr))
    members = sparse.filter_entries(members, ranks < _MAX_SEGMENTS_PER_LEVEL)
    counts = np.diff(members.indptr)
    is_used = np.bincount(members.indices, minlength=len(columns)) > 0
    shares = sparse.with_values(members, 1 / np.repeat(counts, counts).astype(np.float32))
    return columns[is_used], shares[:, is_used]


def build_segment_edges(
    segments: Segments, shares: np.ndarray, transitions: TransitionCounts, user_counts: np.ndarray, k: int
) -> Edges:
    """Return edges with `SEGMENT_FEATURES` from each segment to its titles and to the top successors of those."""
    members = segments.memberships.T.tocsr()
    counts = transitions.counts[:, FORWARD] + _BACKWARD_WEIGHT * transitions.counts[:, BACKWARD]
    totals = members @ (transitions.totals[:, FORWARD] + _BACKWARD_WEIGHT * transitions.totals[:, BACKWARD])
    # The divisor is 1 + the count that is expected if successors do not depend on the segment.
    norms = CosineNorms(totals.astype(np.float64), user_counts / max(user_counts.sum(), 1), 1.0)
    # All segments together have at most half as many successors as the titles.
    successor_count = min(k, max(k * len(user_counts) // (2 * len(shares) + 1), 1))
    successors = compute_top_k_product(
        members, transitions.to_matrix(counts), successor_count, np.full(len(shares), -1), norms
    ).to_csr(len(user_counts))
    # A complex sum is the union of two sparsity patterns, with both values.
    union = members.sqrt() + 1j * successors.log1p()
    union.sort_indices()
    membership = union.data.real
    edge_shares = np.repeat(shares, np.diff(union.indptr))
    popularity = (user_counts + 0.5) / (user_counts + 0.5).mean()
    features = {
        # The probability of the title within the segment, relative to the uniform distribution over all titles.
        "walk_member": membership * popularity[union.indices] / edge_shares,
        "member": membership,
        "successor": union.data.imag,
        "member_specificity": membership * -np.log(edge_shares),
        "member_popularity": membership * compute_log_popularity(user_counts)[union.indices],
    }
    values = np.stack([features[name] for name in SEGMENT_FEATURES], dtype=np.float32)
    return Edges(union.indptr.astype(np.int64), union.indices.astype(np.int32), values)
