"""The candidates among which the target of an example is ranked, and their features."""

import numpy as np
from scipy.sparse import csr_array, eye_array, hstack, vstack

from hiersql.kernels import sparse
from hiersql.kernels.top_n import ScoreMultipliers
from hiersql.models.markov.examples import Examples
from hiersql.models.markov.features import PRIOR_FEATURES, FeatureSet
from hiersql.models.markov.graph import PRIMARY, compute_title_activations
from hiersql.models.markov.histories import MAX_HISTORY_LENGTH, EventSequences, Histories, build_histories
from hiersql.models.markov.transitions import TITLE_FEATURES
from hiersql.models.neighborhood.similarity import CosineNorms, compute_top_k_product
from hiersql.ranking.scores import SparseProductScores, make_exclusion_mask

_BATCH_SIZE = 2500
# No further batch is processed after this many examples are kept.
_MAX_KEPT_EXAMPLES = 6000
# The share that is kept of the examples whose target is not retrieved. They say little about the top of a list.
_MISSED_SHARE = 0.1
# The share of the histories that are cut to one of `_SHORT_LENGTHS`, as short as a visitor's or a single seed title.
_SHORT_SHARE = 0.15
_SHORT_LENGTHS = (1, 1, 2, 4)
# The candidates of an example, beside its target.
_RETRIEVED_COUNT = 31
_SAMPLED_COUNT = 16
# Retrieval ranks by the walk. It adds the most popular titles of the history's segments and of the latest events,
# and the history's own titles. The weights multiply probabilities.
_POPULAR_COUNT = 30
_SEGMENT_WEIGHT = 0.02
_LATEST_WEIGHT = 0.1
_REPEAT_WEIGHT = 0.5


def build_candidate_features(
    features: FeatureSet,
    events: EventSequences,
    examples: Examples,
    decay: float,
    allows_repeats: bool,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `features` and `offsets` of `fit_softmax_weights`, for a random subset of `examples`."""
    retrieval_weights = _build_retrieval_weights(features)
    feature_batches, offset_batches = [], []
    for batch in np.array_split(
        random.permutation(len(examples.rows)), len(examples.rows) // _BATCH_SIZE + 1
    ):
        targets = examples.targets[batch]
        histories = build_histories(events, examples.rows[batch], examples.stops[batch])
        seen = histories.to_matrix(np.ones(len(histories.titles), np.float32), events.title_count)
        excluded = csr_array(seen.shape, dtype=np.float32) if allows_repeats else seen
        is_short = random.random(len(batch)) < _SHORT_SHARE
        max_lengths = np.where(is_short, random.choice(_SHORT_LENGTHS, len(batch)), MAX_HISTORY_LENGTH)
        histories = histories.take_recent(max_lengths=max_lengths)
        retrieved = _retrieve_candidates(features, retrieval_weights, histories, decay, excluded)
        is_retrieved = (retrieved == targets[:, None]).any(axis=1)
        kept = np.flatnonzero(is_retrieved | (random.random(len(batch)) < _MISSED_SHARE))
        candidates, offsets = _add_sampled_candidates(
            targets[kept], retrieved[kept], excluded[kept].sorted_indices(), features.user_counts, random
        )
        feature_batches.append(features.gather_features(histories.take_recent(kept), decay, candidates))
        offset_batches.append(offsets)
        if sum(map(len, offset_batches)) >= _MAX_KEPT_EXAMPLES:
            break
    return np.concatenate(feature_batches), np.concatenate(offset_batches)


def _build_retrieval_weights(features: FeatureSet) -> csr_array:
    """Return a matrix with the rows: each title's walk, each title itself, each segment, and one for all histories."""
    title_count, segment_count = features.segments.memberships.shape
    edges = features.title_edges
    walk = edges.values[list(TITLE_FEATURES).index("walk")] / np.count_nonzero(features.user_counts)
    counts = features.user_counts + 0.5
    top_members = compute_top_k_product(
        eye_array(segment_count, dtype=np.float32, format="csr"),
        features.segments.memberships.T.tocsr(),
        _POPULAR_COUNT,
        np.full(segment_count, -1),
        CosineNorms(features.segment_shares.astype(np.float64) / _SEGMENT_WEIGHT, counts.sum() / counts, 0.0),
    )
    latest = np.exp(features.priors[:, PRIOR_FEATURES.index("users_latest")])
    latest *= _LATEST_WEIGHT / latest.sum()
    latest[np.argsort(-latest, kind="stable")[_POPULAR_COUNT:]] = 0
    blocks = [
        csr_array((walk, edges.titles, edges.indptr), (title_count, title_count)),
        _REPEAT_WEIGHT * eye_array(title_count, dtype=np.float32, format="csr"),
        top_members.to_csr(title_count),
        csr_array(latest[None, :]),
    ]
    matrix = vstack(blocks, "csr", np.float32)
    # The kernels would convert wider indices for every batch.
    return csr_array(
        (matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)), matrix.shape
    )


def _retrieve_candidates(
    features: FeatureSet,
    retrieval_weights: csr_array,
    histories: Histories,
    decay: float,
    excluded: csr_array,
) -> np.ndarray:
    """Return each history's top titles, padded with -1."""
    history_count, title_count = excluded.shape
    recent = compute_title_activations(histories, decay).to_matrix(PRIMARY, title_count)
    rows = sparse.expand_indptr(histories.indptr)
    frequencies = histories.event_counts / np.bincount(rows, histories.event_counts)[rows]
    blocks = [
        recent,
        histories.to_matrix(frequencies, title_count),
        recent @ features.segments.memberships,
        csr_array(np.ones((history_count, 1))),
    ]
    scores = SparseProductScores(hstack(blocks, "csr"), retrieval_weights)
    multipliers = ScoreMultipliers(np.ones((1, title_count)), np.ones(title_count))
    return scores.select_top_n(make_exclusion_mask(excluded), multipliers, _RETRIEVED_COUNT).title_indices[0]


def _add_sampled_candidates(
    targets: np.ndarray,
    retrieved: np.ndarray,
    excluded: csr_array,
    user_counts: np.ndarray,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return distinct candidates, with the target first, and the offsets of their logits.

    Titles are sampled to stand for the rest of the catalogue, so their offset is the negative logarithm of their
    inclusion probability. Padding has the title -1 and the offset -inf. `excluded` must have sorted indices.
    """
    probabilities = np.sqrt(user_counts + 0.5)
    probabilities /= probabilities.sum()
    sampled = random.choice(len(user_counts), (len(targets), _SAMPLED_COUNT), p=probabilities)
    rows = np.repeat(np.arange(len(targets)), _SAMPLED_COUNT)
    is_excluded = sparse.find_entry_offsets(excluded, rows, sampled.ravel()) >= 0
    sampled[is_excluded.reshape(sampled.shape)] = -1
    candidates = np.hstack([targets[:, None], retrieved, sampled], dtype=np.int32)
    order = np.argsort(candidates, axis=1, kind="stable")
    ordered = np.take_along_axis(candidates, order, axis=1)
    ordered[:, 1:][ordered[:, 1:] == ordered[:, :-1]] = -1
    np.put_along_axis(candidates, order, ordered, axis=1)
    offsets = np.zeros(candidates.shape, np.float32)
    offsets[:, -_SAMPLED_COUNT:] = -np.log(1 - (1 - probabilities) ** _SAMPLED_COUNT)[sampled]
    offsets[candidates < 0] = -np.inf
    return candidates, offsets
