"""The scores of `markov` over all titles, and their top N."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hiersql.kernels.jit import jit_inline, jit_internal, jit_kernel
from hiersql.kernels.simd import compare_at_least, load_vector
from hiersql.kernels.top_k import (
    BLOCK_SIZE,
    BLOCK_VECTOR_COUNT,
    MIN_SCORE,
    allocate_sort_keys,
    pack_sort_key,
    pop_lowest_bit,
    select_top_k,
    sort_top_keys,
    unpack_index,
    unpack_value,
)
from hiersql.kernels.top_n import ExclusionMask, ScoreMultipliers, TopNResult, write_result_row, zero_excluded
from hiersql.models.markov.graph import PRIMARY, SECONDARY, WALK, Activations, Edges
from hiersql.ranking.scores import Scores, allocate_result
from hiersql.utils import parallel

# Keeps a score positive and finite in float32, also after a boost.
MAX_LOGIT = 50.0
# The bits of a float32 x >= 1, scaled and shifted, are below log(x) by at most 0.06.
_LOG_PER_BIT = np.log(2) / 2**23
_BITS_OF_ONE = 127 << 23
_MAX_LOG_ERROR = 0.061
_MAX_KEY = np.iinfo(np.int64).max


class LogitModel(NamedTuple):
    edges: Edges
    priors: np.ndarray
    walk_weight: float
    min_evidence: float  # a title with no more evidence than this gets no score


class LogitInputs(NamedTuple):
    """What the logits of a set of histories depend on. Segment s is the source `title_count + s`."""

    titles: Activations
    segments: Activations
    repeat_logits: np.ndarray  # by entry of `titles`


@dataclass(frozen=True)
class MarkovScores(Scores):
    model: LogitModel
    inputs: LogitInputs

    def to_dense(self, start: int, stop: int) -> np.ndarray:
        block = np.zeros((stop - start, len(self.model.priors)))
        _write_scores(self.model, self.inputs, start, block)
        return block

    def select_top_n(
        self, exclusions: ExclusionMask, multipliers: ScoreMultipliers, top_n: int
    ) -> TopNResult:
        """Equal to the default, but skips the logarithm and the exponential of titles that cannot reach the top."""
        out = allocate_result(exclusions, multipliers, top_n)
        with np.errstate(divide="ignore"):
            log_multipliers = np.log(multipliers.positive)

        def rank_range(start: int, stop: int) -> None:
            # Any number of titles may pass the threshold.
            keys = allocate_sort_keys(max(top_n, len(self.model.priors)))
            _rank_rows(
                self.model,
                self.inputs,
                start,
                stop,
                exclusions,
                multipliers.positive,
                log_multipliers,
                keys,
                out,
            )

        parallel.parallel_for(rank_range, len(exclusions.row_indices))
        return out


@jit_kernel
def _write_scores(model: LogitModel, inputs: LogitInputs, start: int, block: np.ndarray) -> None:
    """Write the rows from `start` on into the zeroed `block`."""
    sums = np.empty((2, len(model.priors)))
    for row in range(len(block)):
        if _sum_terms(model.edges, inputs, start + row, sums):
            for title in range(len(model.priors)):
                block[row, title] = _compute_score(model, title, sums[0, title], sums[1, title])


@jit_kernel
def _rank_rows(
    model: LogitModel,
    inputs: LogitInputs,
    start: int,
    stop: int,
    exclusions: ExclusionMask,
    multipliers: np.ndarray,
    log_multipliers: np.ndarray,
    keys: np.ndarray,
    out: TopNResult,
) -> None:
    priors, walk_weight = model.priors, model.walk_weight
    top_n = out.title_indices.shape[2]
    sums = np.empty((2, len(priors)))
    linear_sums, walk_sums = sums[0], sums[1]
    # Upper bounds on the logits, shifted to be positive. 0 marks an excluded title.
    bounds = np.empty(len(priors))
    shift = MAX_LOGIT + 1
    margin = shift + abs(walk_weight) * _MAX_LOG_ERROR
    # The bounds with one beta's multipliers, in whole blocks. NaN marks a title that is no candidate, or is scored.
    open_bounds = np.full(len(priors) + -len(priors) % BLOCK_SIZE, np.nan, np.float32)
    all_titles = np.arange(len(priors)).astype(np.uint32)
    for row in range(start, stop):
        title_count = len(priors) if _sum_terms(model.edges, inputs, row, sums) else 0
        for title in range(title_count):
            log_walk = (np.float32(1 + walk_sums[title]).view(np.int32) - _BITS_OF_ONE) * _LOG_PER_BIT
            bound = priors[title] + linear_sums[title] + walk_weight * log_walk + margin
            bounds[title] = bound if bound > 1 else 1.0
        zero_excluded(bounds, row, exclusions)
        for beta_index in range(len(multipliers)):
            offsets, title_multipliers = log_multipliers[beta_index], multipliers[beta_index]
            for title in range(title_count):
                open_bounds[title] = bounds[title] + offsets[title] if bounds[title] > 0 else np.nan
            # The titles with the highest bounds give a threshold that few others reach.
            key_count, min_key = 0, _MAX_KEY
            for index in range(select_top_k(open_bounds, all_titles[:title_count], top_n, MIN_SCORE, keys)):
                top_title = unpack_index(keys[index])
                open_bounds[top_title] = np.nan
                score = _compute_score(model, top_title, linear_sums[top_title], walk_sums[top_title])
                key = pack_sort_key(np.float32(score * title_multipliers[top_title]), top_title)
                keys[key_count], min_key = key, min(min_key, key)
                key_count += score > 0
            threshold = -np.inf
            if key_count == top_n:
                # Slightly lower, since the bounds and the scores are rounded to float32.
                threshold = np.log(np.float64(unpack_value(min_key))) + shift - 1e-4
            for block_start in range(0, title_count, BLOCK_SIZE):
                block = load_vector(open_bounds, block_start // BLOCK_SIZE, BLOCK_VECTOR_COUNT)
                mask = compare_at_least(block, threshold)
                while mask:
                    other, mask = pop_lowest_bit(block_start, mask)
                    score = _compute_score(model, np.int64(other), linear_sums[other], walk_sums[other])
                    key = pack_sort_key(np.float32(score * title_multipliers[other]), np.int64(other))
                    keys[key_count] = key
                    key_count += score > 0
            write_result_row(keys, sort_top_keys(keys, key_count, top_n), out, beta_index, row)


@jit_internal
def _sum_terms(edges: Edges, inputs: LogitInputs, row: int, sums: np.ndarray) -> bool:
    """Write each title's linear terms to `sums[0]` and its walk to `sums[1]`. Return False for an empty history."""
    titles = inputs.titles
    linear_sums, walk_sums = sums[0], sums[1]
    for index in range(len(linear_sums)):
        linear_sums[index] = walk_sums[index] = 0
    for entry in range(titles.indptr[row], titles.indptr[row + 1]):
        linear_sums[titles.sources[entry]] = inputs.repeat_logits[entry]
    for activations in (titles, inputs.segments):
        for entry in range(activations.indptr[row], activations.indptr[row + 1]):
            source, values = activations.sources[entry], activations.values
            primary, secondary, walk = values[PRIMARY, entry], values[SECONDARY, entry], values[WALK, entry]
            for edge in range(np.uint64(edges.indptr[source]), np.uint64(edges.indptr[source + 1])):
                title = np.uint32(edges.titles[edge])
                linear_sums[title] += (
                    primary * edges.values[PRIMARY, edge] + secondary * edges.values[SECONDARY, edge]
                )
                walk_sums[title] += walk * edges.values[WALK, edge]
    return titles.indptr[row] < titles.indptr[row + 1]


@jit_inline
def _compute_score(model: LogitModel, title: int, linear_sum: float, walk_sum: float) -> float:
    evidence = linear_sum + model.walk_weight * np.log(1 + walk_sum)
    if evidence <= model.min_evidence:
        return 0.0
    return np.exp(min(max(model.priors[title] + evidence, -MAX_LOGIT), MAX_LOGIT))
