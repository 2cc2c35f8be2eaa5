"""The `builtin` trainer of word2vec: CBOW with negative sampling (Mikolov, Sutskever and others, 2013)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hiersql.kernels.jit import int64, jit_kernel, jit_no_refcount
from hiersql.kernels.simd import (
    VectorCount,
    load_vector,
    make_vector_count_type,
    pad_to_simd_width,
    store_vector,
    sum_lanes,
)
from hiersql.kernels.sparse import expand_indptr

# Negatives are drawn with probability proportional to count ** _NOISE_EXPONENT.
_NOISE_EXPONENT = 0.75
# A pair with a larger absolute logit gets no update, which keeps the vectors finite for any `context`.
_MAX_LOGIT = 6.0
# Vector elements updated per kernel call. Ctrl-C and the deadline take effect only between calls.
_CHUNK_ELEMENTS = 2**27


class AliasTable(NamedTuple):
    """Walker's alias method: draw an index uniformly, keep it with its probability, or else take its alias."""

    probabilities: np.ndarray
    aliases: np.ndarray


class Epoch(NamedTuple):
    """The tokens that remain after subsampling, with the sentence and the window radius of each."""

    tokens: np.ndarray
    sentence_ids: np.ndarray
    radii: np.ndarray
    first_rate: float
    last_rate: float


def train_vectors(
    tokens: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    *,
    factors: int,
    context: int,
    negatives: int,
    epochs: int,
    learning_rates: tuple[float, float],
    subsampling_threshold: float,
    seed: int,
    advance: Callable[[float], None],
) -> np.ndarray:
    """Return a vector for each token whose count is positive, in token order. Other tokens are skipped.

    Sentence i is `tokens[offsets[i] : offsets[i + 1]]`. The learning rate falls linearly from the first of
    `learning_rates` to the second. `advance` receives the work done since its last call, in epochs, and may raise.
    Updates are sequential, so the result does not depend on the thread count.
    """
    rng = np.random.default_rng(seed)
    is_in_vocabulary = counts > 0
    vocabulary_indices = np.cumsum(is_in_vocabulary, dtype=np.int32) - 1
    mask = is_in_vocabulary[tokens]
    sentence_ids = expand_indptr(offsets)[mask]
    tokens = vocabulary_indices[tokens[mask]]
    counts = counts[is_in_vocabulary]
    keep_probabilities = compute_keep_probabilities(counts, subsampling_threshold)[tokens]
    noise = build_alias_table(counts**_NOISE_EXPONENT)
    inputs = pad_to_simd_width((2 * rng.random((len(counts), factors), np.float32) - 1) / factors)
    outputs = np.zeros_like(inputs)
    simd_count = make_vector_count_type(inputs.shape[1])
    rates = np.linspace(*learning_rates, epochs + 1)
    rng_state = rng.integers(2**63, size=1, dtype=np.uint64)
    chunk_size = max(1, _CHUNK_ELEMENTS // (inputs.shape[1] * (context + negatives + 1)))
    for index in range(epochs):
        mask = rng.random(len(tokens), np.float32) < keep_probabilities
        token_count = int(np.count_nonzero(mask))
        radii = rng.integers(1, context + 1, token_count, np.int16)
        epoch = Epoch(tokens[mask], sentence_ids[mask], radii, rates[index], rates[index + 1])
        for start in range(0, token_count, chunk_size):
            stop = min(start + chunk_size, token_count)
            _train_chunk(epoch, start, stop, noise, negatives, rng_state, inputs, outputs, simd_count)
            advance((stop - start) / token_count)
    return inputs[:, :factors]


def compute_keep_probabilities(counts: np.ndarray, threshold: float) -> np.ndarray:
    """Subsampling keeps a token of relative frequency f with probability sqrt(threshold / f) + threshold / f."""
    ratios = threshold * counts.sum() / counts
    return np.minimum(np.sqrt(ratios) + ratios, 1).astype(np.float32)


def build_alias_table(weights: np.ndarray) -> AliasTable:
    """Return the table that draws each index with probability proportional to its weight."""
    probabilities = (weights / weights.mean()).tolist()
    aliases = list(range(len(weights)))
    underfull = [index for index in aliases if probabilities[index] < 1]
    overfull = [index for index in aliases if probabilities[index] >= 1]
    while underfull and overfull:
        index, alias = underfull.pop(), overfull[-1]
        aliases[index] = alias
        probabilities[alias] -= 1 - probabilities[index]
        if probabilities[alias] < 1:
            underfull.append(overfull.pop())
    return AliasTable(np.array(probabilities, np.float32), np.array(aliases, np.int32))


@jit_kernel(inline="always")
def draw_index(table: AliasTable, rng_state: np.ndarray) -> int:
    """Draw an index. `rng_state[0]` is a 64-bit linear congruential generator with Knuth's constants."""
    rng_state[0] = rng_state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    # The low bits have short periods, so the top 53 give both the index and the fraction.
    position = int64(rng_state[0] >> np.uint64(11)) * 2.0**-53 * len(table.aliases)
    index = int64(position)
    alias = int64(table.aliases[index])
    return index if position - index < table.probabilities[index] else alias


@jit_no_refcount
def _train_chunk(
    epoch: Epoch,
    start: int,
    stop: int,
    noise: AliasTable,
    negatives: int,
    rng_state: np.ndarray,
    inputs: np.ndarray,
    outputs: np.ndarray,
    simd_count: VectorCount,
) -> None:
    """Apply one gradient step for each position from `start` to `stop`. Windows may extend past both."""
    tokens = epoch.tokens
    sentence_ids = epoch.sentence_ids
    one = np.float32(1)
    rate_slope = (epoch.last_rate - epoch.first_rate) / len(tokens)
    for center in range(start, stop):
        first = max(center - epoch.radii[center], 0)
        last = min(center + epoch.radii[center], len(tokens) - 1)
        while sentence_ids[first] != sentence_ids[center]:
            first += 1
        while sentence_ids[last] != sentence_ids[center]:
            last -= 1
        if first == last:
            continue
        gradient = load_vector(inputs, tokens[center], simd_count) * 0
        hidden = gradient
        for position in range(first, last + 1):
            if position != center:
                hidden += load_vector(inputs, tokens[position], simd_count)
        hidden = hidden * (1 / (last - first))
        rate = np.float32(epoch.first_rate + rate_slope * center)
        for sample in range(negatives + 1):
            target = draw_index(noise, rng_state) if sample else int64(tokens[center])
            if sample and target == tokens[center]:
                continue
            output = load_vector(outputs, target, simd_count)
            logit = sum_lanes(hidden * output)
            if abs(logit) < _MAX_LOGIT:
                step = rate * (np.float32(sample == 0) - one / (one + np.exp(-logit)))
                gradient += output * step
                store_vector(outputs, target, output + hidden * step)
        # As in the original word2vec, each context token gets the whole gradient of the mean.
        for position in range(first, last + 1):
            if position != center:
                token = tokens[position]
                store_vector(inputs, token, load_vector(inputs, token, simd_count) + gradient)
