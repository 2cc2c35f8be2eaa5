"""The reranker's MLP. It is smooth where trees are piecewise constant, so their errors differ."""

import math
from functools import partial

import numpy as np

from hiersql.kernels.jit import jit_inline, jit_internal, jit_kernel, jit_no_refcount
from hiersql.kernels.simd import load_vector, make_vector_count_type, store_vector
from hiersql.models.mlp import Layer
from hiersql.utils import parallel
from hiersql.utils.logging import show_progress

# The scaler, of shape (3, feature_count) for the typical magnitude, mean and standard deviation; and the layers.
type MLPWeights = tuple[np.ndarray, list[Layer]]

_HIDDEN_LAYER_SIZES = (64, 32)
_BATCH_SIZE = 512
_ROWS_PER_CHUNK = 8192
_EPOCH_COUNT = 3
_MIN_CHUNK_COUNT = 16
_SCALER_SAMPLE_SIZE = 20_000
# Its square is finite in float32.
_MAX_RATIO = np.float32(1e18)
_MAX_STANDARD_SCORE = np.float32(5)
# The rows that pass through the layers together, each in one SIMD lane.
_BLOCK_SIZE = 32
_BLOCK_VECTOR_COUNT = make_vector_count_type(_BLOCK_SIZE)
# The rows that are scaled together, so that the reads of a feature column are long enough to be prefetched.
_SCALED_ROW_COUNT = 256
_SQRT_HALF_BITS = int(np.float32(0.5**0.5).view(np.int32))
# Of atanh(s) / s in s², times 2, highest power first.
_LOG_COEFFICIENTS = tuple(np.float32(2 / power) for power in (9, 7, 5, 3, 1))


def train_mlp(features: np.ndarray, labels: np.ndarray, sample_weights: np.ndarray, seed: int) -> MLPWeights:
    """Train a binary classifier with Adam, and average its weights over the second half of training.

    `features` is scaled in place.
    """
    from sklearn.neural_network import MLPClassifier

    shuffled_rows = np.random.default_rng(seed).permutation(len(features))
    scaler = _fit_scaler(features[shuffled_rows[:_SCALER_SAMPLE_SIZE]])

    def scale_range(start: int, stop: int) -> None:
        for row in range(start, stop, _BATCH_SIZE):
            rows = slice(row, min(row + _BATCH_SIZE, stop))
            features[rows] = _scale_rows(features[rows], scaler, _MAX_STANDARD_SCORE)

    parallel.parallel_for(scale_range, len(features), _ROWS_PER_CHUNK)
    chunk_size = min(_ROWS_PER_CHUNK, len(features))
    chunk_count = max(_MIN_CHUNK_COUNT, math.ceil(_EPOCH_COUNT * len(features) / chunk_size))
    classifier = MLPClassifier(
        _HIDDEN_LAYER_SIZES,
        alpha=0.3,
        batch_size=min(_BATCH_SIZE, chunk_size),
        learning_rate_init=0.003,
        shuffle=False,
        random_state=seed % 2**32,
    )
    checkpoints = []
    with (
        parallel.limit_blas_to_one_thread(),
        show_progress("Training the blend's MLP", chunk_count) as advance,
    ):
        for rows in np.resize(shuffled_rows, (chunk_count, chunk_size)):
            classifier.partial_fit(features[rows], labels[rows], sample_weights[rows], [False, True])
            checkpoints.append([array.copy() for array in classifier.coefs_ + classifier.intercepts_])
            advance(1)
    averages = [np.mean(arrays, axis=0) for arrays in zip(*checkpoints[chunk_count // 2 :], strict=True)]
    layer_count = len(classifier.coefs_)
    return scaler, list(zip(averages[:layer_count], averages[layer_count:], strict=True))


def predict_log_odds(mlp: MLPWeights, features: np.ndarray) -> np.ndarray:
    """`features` is float32 (row_count, feature_count), best in column-major order."""
    scaler, layers = mlp
    # By layer and output, the weights of the inputs. One array gives the kernel one signature.
    sizes = np.array([len(scaler.T), *(len(biases) for _, biases in layers)])
    weights = np.zeros((len(layers), sizes[1:].max() + 1, sizes.max() + 1), np.float32)
    for layer_weights, (matrix, biases) in zip(weights, layers, strict=True):
        layer_weights[: len(biases), : len(matrix) + 1] = np.vstack([matrix, biases]).T
    log_odds = np.empty(len(features))
    columns, scaler = np.ascontiguousarray(features.T), np.ascontiguousarray(scaler, np.float32)
    parallel.parallel_for(
        partial(_predict_rows, columns, scaler, weights, sizes, log_odds), len(features), _ROWS_PER_CHUNK
    )
    return log_odds


def _fit_scaler(sample: np.ndarray) -> np.ndarray:
    nonzero_columns = (column[column > 1e-6] for column in np.abs(sample).T)
    scaler = np.zeros((3, sample.shape[1]), np.float32)
    scaler[0] = [np.quantile(column, 0.25) if len(column) else 1 for column in nonzero_columns]
    scaler[2] = 1
    transformed = _scale_rows(sample, scaler, np.float32(np.inf))
    scaler[1:] = transformed.mean(axis=0), transformed.std(axis=0) + np.float32(0.05)
    return scaler


def _scale_rows(features: np.ndarray, scaler: np.ndarray, limit: np.float32) -> np.ndarray:
    columns = np.ascontiguousarray(features.T)
    scaled = np.empty_like(columns)
    _scale_columns(columns, 0, len(features), scaler, limit, scaled)
    return scaled.T


@jit_no_refcount
def _scale_columns(
    columns: np.ndarray, start: int, stop: int, scaler: np.ndarray, limit: np.float32, out: np.ndarray
) -> None:
    """Write the standard scores of arcsinh(`columns[:, start:stop]` / magnitude), clipped to ±`limit`, to `out`.

    arcsinh is linear up to the magnitude and logarithmic above. It is -1 for a non-finite value.
    """
    one = np.float32(1)
    for feature in range(len(columns)):
        values, scaled = columns[feature, start:stop], out[feature]
        magnitude, mean, inverse_deviation = scaler[0, feature], scaler[1, feature], one / scaler[2, feature]
        for row in range(len(values)):
            ratio = values[row] / magnitude
            size = abs(ratio) if abs(ratio) < _MAX_RATIO else _MAX_RATIO
            value = np.copysign(_compute_log(size + np.sqrt(size * size + one)), ratio)
            value = ((value if abs(ratio) < np.inf else -one) - mean) * inverse_deviation
            value = value if value < limit else limit
            scaled[row] = value if value > -limit else -limit


@jit_inline
def _compute_log(value: np.float32) -> np.float32:
    """Return the logarithm of a finite `value` >= 1, to float32 precision. A call of `np.log` is not vectorised."""
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(bits - _SQRT_HALF_BITS) >> 23
    mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
    ratio = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    series = np.float32(0)
    for coefficient in _LOG_COEFFICIENTS:
        series = series * (ratio * ratio) + coefficient
    return np.float32(np.int32(exponent)) * np.float32(np.log(2)) + series * ratio


@jit_kernel
def _predict_rows(
    columns: np.ndarray,
    scaler: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
    out: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Every lane runs the same instructions, so a row's result does not depend on its position in the batch."""
    scaled = np.zeros((len(columns), _SCALED_ROW_COUNT), np.float32)
    activations = np.zeros((2, weights.shape[2], _BLOCK_SIZE), np.float32)
    for scaled_start in range(start, stop, _SCALED_ROW_COUNT):
        scaled_stop = min(scaled_start + _SCALED_ROW_COUNT, stop)
        _scale_columns(columns, scaled_start, scaled_stop, scaler, _MAX_STANDARD_SCORE, scaled)
        for block_start in range(scaled_start, scaled_stop, _BLOCK_SIZE):
            inputs, outputs = activations[0], activations[1]
            for feature in range(len(columns)):
                block = (feature * _SCALED_ROW_COUNT + block_start - scaled_start) // _BLOCK_SIZE
                store_vector(inputs, feature, load_vector(scaled, block, _BLOCK_VECTOR_COUNT))
            for layer in range(len(weights)):
                minimum = np.float32(0 if layer < len(weights) - 1 else -np.inf)
                _apply_layer(inputs, weights[layer], sizes[layer], sizes[layer + 1], minimum, outputs)
                inputs, outputs = outputs, inputs
            for row in range(min(_BLOCK_SIZE, scaled_stop - block_start)):
                out[block_start + row] = inputs[0, row]


@jit_internal
def _apply_layer(
    inputs: np.ndarray,
    weights: np.ndarray,
    input_count: int,
    output_count: int,
    minimum: np.float32,
    outputs: np.ndarray,
) -> None:
    """`weights[output]` ends with the bias at `input_count`. Two outputs share each load of an input."""
    for row in range(_BLOCK_SIZE):
        inputs[input_count, row] = 1
    for output in range(0, output_count, 2):
        first_weights, second_weights = weights[output], weights[output + 1]
        values = load_vector(inputs, 0, _BLOCK_VECTOR_COUNT)
        first_sums, second_sums = values * first_weights[0], values * second_weights[0]
        for index in range(np.uint64(1), np.uint64(input_count + 1)):
            values = load_vector(inputs, index, _BLOCK_VECTOR_COUNT)
            first_sums += values * first_weights[index]
            second_sums += values * second_weights[index]
        store_vector(outputs, output, first_sums)
        store_vector(outputs, output + 1, second_sums)
    for output in range(output_count):
        for row in range(_BLOCK_SIZE):
            outputs[output, row] = outputs[output, row] if outputs[output, row] > minimum else minimum
