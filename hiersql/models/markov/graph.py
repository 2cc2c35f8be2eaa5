"""The arrays from which `markov` computes a logit: activations of sources, and edges from sources to titles.

A source is a title of the history or one of their segments. A feature of a title is the sum, over the edges that
reach it, of an activation of the edge's source times a value of the edge.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from hiersql.kernels import sparse
from hiersql.kernels.jit import jit_inline, jit_kernel
from hiersql.models.markov.histories import Histories
from hiersql.utils import parallel

# The rows of `Activations.values`. For a title: its share of the history under `decay`, its share of the last
# basket, and its share under a slower decay. For a segment: the sum of its titles' PRIMARY, log(1 + that sum's lift),
# and that sum again. The features of WALK are probabilities of random walks, whose mixture enters as a logarithm.
PRIMARY, SECONDARY, WALK = range(3)
ACTIVATION_COUNT = 3
# Keeps the shares of a history defined if its ratings are 0.
MIN_RATING = 1e-9
# Beyond this many edges per candidate, a source's edges are searched and not scanned.
_MAX_SCANNED_EDGES_PER_CANDIDATE = 32


class Activations(NamedTuple):
    """A CSR structure with a row per history and a column per source."""

    indptr: np.ndarray
    sources: np.ndarray
    values: np.ndarray  # (ACTIVATION_COUNT, entry_count)

    def to_matrix(self, activation: int, source_count: int) -> csr_array:
        shape = (len(self.indptr) - 1, source_count)
        return csr_array((self.values[activation], self.sources, self.indptr), shape=shape)


class Edges(NamedTuple):
    """A CSR structure with a row per source and a column per title. Each row's titles are sorted."""

    indptr: np.ndarray
    titles: np.ndarray
    values: np.ndarray  # (feature_count, edge_count) in float32


def compute_title_activations(histories: Histories, decay: float) -> Activations:
    rows = sparse.expand_indptr(histories.indptr)
    ages = histories.compute_ages()
    steps = np.arange(ages.max(initial=0) + 1)
    values = np.stack([decay**steps, steps == 0, decay ** (steps / 2)]).take(ages, axis=1)
    values *= np.maximum(histories.ratings, MIN_RATING, dtype=np.float64)
    for weights in values:
        weights /= np.bincount(rows, weights)[rows]
    return Activations(histories.indptr, histories.titles, values)


def compute_segment_activations(
    title_activations: Activations, memberships: csr_array, segment_shares: np.ndarray
) -> Activations:
    """`memberships` has a row per title. `segment_shares` is each segment's share of all users' histories."""
    shares = title_activations.to_matrix(PRIMARY, memberships.shape[0]) @ memberships
    values = np.zeros((ACTIVATION_COUNT, shares.nnz))
    values[PRIMARY] = values[WALK] = shares.data
    values[SECONDARY] = np.log1p(shares.data / segment_shares[shares.indices])
    return Activations(shares.indptr.astype(np.int64), shares.indices.astype(np.int32), values)


def add_edge_features(
    out: np.ndarray,
    activations: Activations,
    edges: Edges,
    candidates: np.ndarray,
    title_count: int,
    feature_activations: np.ndarray,
    feature_columns: np.ndarray,
) -> None:
    """Add the features of `candidates` to `out`, of shape (history_count, candidate_count, column_count).

    A row of `candidates` has distinct titles, padded with -1. Feature f multiplies the activation
    `feature_activations[f]`, and is added to the column `feature_columns[source, f]`.
    """

    def add_range(start: int, stop: int) -> None:
        slots = np.full(title_count + 1, -1, np.int32)
        _add_edge_features(
            out, start, stop, activations, edges, candidates, feature_activations, feature_columns, slots
        )

    parallel.parallel_for(add_range, len(candidates), 256)


@jit_kernel
def _add_edge_features(
    out: np.ndarray,
    start: int,
    stop: int,
    activations: Activations,
    edges: Edges,
    candidates: np.ndarray,
    feature_activations: np.ndarray,
    feature_columns: np.ndarray,
    slots: np.ndarray,
) -> None:
    """`slots` maps a title to its column in `candidates`. Its last element absorbs the padding."""
    candidate_count = candidates.shape[1]
    matches = np.empty(candidate_count + 1, np.uint64)
    for row in range(start, stop):
        for slot in range(candidate_count):
            slots[candidates[row, slot]] = slot
        for entry in range(activations.indptr[row], activations.indptr[row + 1]):
            source = activations.sources[entry]
            first_edge, last_edge = edges.indptr[source], edges.indptr[source + 1]
            match_count = 0
            if last_edge - first_edge <= _MAX_SCANNED_EDGES_PER_CANDIDATE * candidate_count:
                for edge in range(np.uint64(first_edge), np.uint64(last_edge)):
                    matches[np.uint64(match_count)] = edge
                    match_count += slots[np.uint32(edges.titles[edge])] >= 0
            else:
                for title in candidates[row]:
                    offset = _find_last_at_most(edges.titles, first_edge, last_edge - first_edge, title)
                    matches[match_count] = offset
                    match_count += edges.titles[offset] == title
            for feature in range(len(feature_activations)):
                activation = np.float32(activations.values[feature_activations[feature], entry])
                column = np.uint32(feature_columns[source, feature])
                for match in range(match_count if activation != 0 else 0):
                    edge = matches[match]
                    candidate = np.uint32(slots[np.uint32(edges.titles[edge])])
                    out[row, candidate, column] += activation * edges.values[feature, edge]
        for title in candidates[row]:
            slots[title] = -1


@jit_inline
def _find_last_at_most(values: np.ndarray, start: int, length: int, bound: int) -> int:
    """Return the offset of the last of the sorted `values[start:start + length]` that is <= `bound`, or `start`."""
    while length > 1:
        half = length // 2
        start += half * (values[np.uint64(start + half)] <= bound)
        length -= half
    return start
