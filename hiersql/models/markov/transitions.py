"""The edges between titles: direct transitions, and a random walk of two steps that smooths them."""

import numpy as np
from scipy.sparse import csr_array, eye_array, hstack, vstack

from hiersql.kernels import sparse
from hiersql.kernels.jit import jit_kernel
from hiersql.kernels.sparse import CSRView, to_csr_view
from hiersql.models.markov.counts import ADJACENT, BACKWARD, COOCCURRENCE, FORWARD, TransitionCounts
from hiersql.models.markov.graph import PRIMARY, SECONDARY, WALK, Edges
from hiersql.models.neighborhood.similarity import compute_top_k_product
from hiersql.utils import parallel

# By feature of an edge between titles, the activation that it multiplies.
TITLE_FEATURES = {
    "walk": WALK,
    "walk_similarity": WALK,
    "walk_forward": WALK,
    "walk_backward": WALK,
    "forward": PRIMARY,
    "backward": PRIMARY,
    "forward_probability": PRIMARY,
    "cooccurrence": PRIMARY,
    "forward_popularity": PRIMARY,
    "forward_similarity": PRIMARY,
    "similarity": PRIMARY,
    "adjacent": SECONDARY,
    "adjacent_probability": SECONDARY,
}
# Each step of the walk follows only this many neighbours.
_WALK_NEIGHBOR_COUNT = 24
# The weight of the walk that stops after one step.
_ONE_STEP_WEIGHT = 0.3
# Pseudo-counts in the denominators of the transition probabilities, by channel.
_SMOOTHING = {FORWARD: 5, BACKWARD: 5, ADJACENT: 2, COOCCURRENCE: 1}


def build_title_edges(
    transitions: TransitionCounts,
    user_counts: np.ndarray,
    memberships: csr_array,
    segment_shares: np.ndarray,
    k: int,
) -> Edges:
    """Return edges with `TITLE_FEATURES` from each title to the `k` titles that the walk most probably reaches."""
    walk = _compute_walk(transitions, k)
    indptr, titles = walk.indptr.astype(np.int64), walk.indices.astype(np.int32)
    counts = np.zeros((transitions.counts.shape[1], walk.nnz), np.float32)
    similarity = np.zeros(walk.nnz, np.float32)
    segments = to_csr_view(memberships.sqrt())
    specificities = -np.log(segment_shares)

    def join_range(start: int, stop: int) -> None:
        _join_edges(start, stop, indptr, titles, transitions, segments, specificities, counts, similarity)

    parallel.parallel_for(join_range, len(user_counts), 256)

    def compute_probability(channel: int) -> np.ndarray:
        totals = transitions.totals[:, channel] + _SMOOTHING[channel]
        return counts[channel] / np.repeat(totals, np.diff(indptr))

    values = np.empty((len(TITLE_FEATURES), walk.nnz), np.float32)
    features = dict(zip(TITLE_FEATURES, values, strict=True))
    for name, channel in (("forward", FORWARD), ("backward", BACKWARD), ("adjacent", ADJACENT)):
        np.log(1 + counts[channel], out=features[name])
    features["forward_probability"][:] = compute_probability(FORWARD)
    features["adjacent_probability"][:] = compute_probability(ADJACENT)
    features["cooccurrence"][:] = np.sqrt(compute_probability(COOCCURRENCE))
    features["similarity"][:] = similarity
    features["forward_similarity"][:] = features["forward"] * similarity
    features["forward_popularity"][:] = features["forward"] * compute_log_popularity(user_counts)[titles]
    # Relative to the uniform distribution, so that the weights do not depend on the number of titles.
    rated_title_count = np.float32(np.count_nonzero(user_counts))
    features["walk"][:] = rated_title_count * walk.data
    features["walk_similarity"][:] = features["walk"] * similarity
    features["walk_forward"][:] = rated_title_count * features["forward_probability"]
    features["walk_backward"][:] = rated_title_count * compute_probability(BACKWARD)
    return Edges(indptr, titles, values)


def compute_log_popularity(user_counts: np.ndarray) -> np.ndarray:
    """Return log(1 + user count), centred on its mean."""
    log_counts = np.log1p(user_counts, dtype=np.float32)
    return log_counts - log_counts.mean()


def _compute_walk(transitions: TransitionCounts, k: int) -> csr_array:
    """Return the top `k` of each row of P² + `_ONE_STEP_WEIGHT` · P, where P is the row-normalised co-occurrence."""
    title_count = len(transitions.totals)
    rows = sparse.expand_indptr(transitions.indptr)
    totals = transitions.totals[:, COOCCURRENCE] + _SMOOTHING[COOCCURRENCE]
    steps = transitions.to_matrix(transitions.counts[:, COOCCURRENCE] / totals[rows])
    top_steps = sparse.filter_entries(
        steps, np.arange(steps.nnz) - transitions.indptr[rows] < _WALK_NEIGHBOR_COUNT
    )
    one_step = _ONE_STEP_WEIGHT * eye_array(title_count, dtype=np.float32, format="csr")
    walk = compute_top_k_product(
        hstack([top_steps, one_step], "csr"), vstack([top_steps, steps], "csr"), k, np.arange(title_count)
    ).to_csr(title_count)
    # Two transpositions sort the rows in linear time.
    return walk.tocsc().tocsr()


@jit_kernel
def _join_edges(
    start: int,
    stop: int,
    indptr: np.ndarray,
    titles: np.ndarray,
    transitions: TransitionCounts,
    segments: CSRView,
    specificities: np.ndarray,
    counts: np.ndarray,
    similarity: np.ndarray,
) -> None:
    """Write each edge's `counts`, and as `similarity` the summed `specificities` of its titles' common segments."""
    edge_by_title = np.full(len(indptr) - 1, -1, np.int64)
    source_segments = np.zeros(len(specificities), np.float32)
    for source in range(start, stop):
        for entry in range(segments.indptr[source], segments.indptr[source + 1]):
            segment = segments.indices[entry]
            source_segments[segment] = segments.data[entry] * specificities[segment]
        for edge in range(indptr[source], indptr[source + 1]):
            title = titles[edge]
            edge_by_title[title] = edge
            total = np.float32(0)
            for entry in range(segments.indptr[title], segments.indptr[title + 1]):
                total += segments.data[entry] * source_segments[segments.indices[entry]]
            similarity[edge] = total
        for entry in range(transitions.indptr[source], transitions.indptr[source + 1]):
            edge = edge_by_title[transitions.titles[entry]]
            if edge >= indptr[source]:
                for channel in range(len(counts)):
                    counts[channel, edge] = transitions.counts[entry, channel]
        for entry in range(segments.indptr[source], segments.indptr[source + 1]):
            source_segments[segments.indices[entry]] = 0
