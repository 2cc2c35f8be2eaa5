"""The forward pass, written once for numpy arrays and torch tensors, so that scoring does not need torch."""

from __future__ import annotations

from typing import Any

import numpy as np

from .histories import Histories, expand_ranges

type Array = Any  # a numpy array or a torch tensor, according to the `Operations`
# `distance_biases` has the shape (head_count, max_length). The other arrays have a matrix per layer.
type Weights = dict[str, Array]

NORM_EPSILON = 1e-12
_HIDDEN_WIDTH_RATIO = 2


class Operations:
    """The primitives that numpy and torch spell differently. This class implements them in numpy, for inference.

    numpy multiplies a stack of matrices one matrix at a time, so a history's result does not depend on its batch.
    """

    max_tokens_per_call = 4096

    def from_numpy(self, array: np.ndarray) -> Array:
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return array

    def sum_rows(self, vectors: Array, group_indices: Array, group_count: int) -> Array:
        """Return the sum of each group's `vectors`. `group_indices` is sorted, and no group is empty."""
        if len(vectors) == group_count:
            return vectors
        return np.add.reduceat(vectors, np.searchsorted(group_indices, np.arange(group_count)))

    def normalize(self, vectors: Array) -> Array:
        """Scale the last axis to a mean square of 1."""
        return vectors / np.sqrt(np.square(vectors).mean(axis=-1, keepdims=True) + NORM_EPSILON)

    def attend(self, queries: Array, keys: Array, values: Array, biases: Array) -> Array:
        logits = queries @ keys.swapaxes(-1, -2) * queries.shape[-1] ** -0.5 + biases
        attention = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return attention @ values / attention.sum(axis=-1, keepdims=True)

    def apply_relu(self, values: Array) -> Array:
        return np.maximum(values, 0)

    def apply_dropout(self, values: Array) -> Array:
        return values


def initialize_layers(factor_count: int, layer_count: int, rng: np.random.Generator) -> Weights:
    def draw_matrices(row_count: int, column_count: int, scale: float) -> np.ndarray:
        return (
            rng.standard_normal((layer_count, row_count, column_count), np.float32) * scale * row_count**-0.5
        )

    hidden_width = _HIDDEN_WIDTH_RATIO * factor_count
    return {
        "query": draw_matrices(factor_count, factor_count, 1),
        "key": draw_matrices(factor_count, factor_count, 1),
        "value": draw_matrices(factor_count, factor_count, 1),
        "attention_output": draw_matrices(factor_count, factor_count, 0.5),
        "hidden": draw_matrices(factor_count, hidden_width, 1),
        "hidden_output": draw_matrices(hidden_width, factor_count, 0.5),
    }


def compute_distance_biases(head_count: int, max_length: int) -> np.ndarray:
    """Return the attention logit that each head adds at each distance: a power-law decay, with an exponent per head.

    It replaces position embeddings, so that a window's result does not depend on its offset in a packed row.
    """
    exponents = 1.5 * 8 ** -np.linspace(0, 1, head_count)
    return (-exponents[:, None] * np.log1p(np.arange(max_length))).astype(np.float32)


def build_attention_biases(operations: Operations, weights: Weights) -> Array:
    """Return the causal biases, of shape (1, head_count, max_length, max_length)."""
    positions = np.arange(weights["distance_biases"].shape[1])
    distances = positions[:, None] - positions
    future_mask = operations.from_numpy(np.where(distances < 0, -np.inf, 0).astype(np.float32))
    return (weights["distance_biases"][:, operations.from_numpy(distances.clip(0))] + future_mask)[None]


def encode_tokens(
    operations: Operations, weights: Weights, inputs: Array, biases: Array, is_last_only: bool = False
) -> Array:
    """Return a unit vector per token of `inputs`, which has the shape (row_count, length, factor_count).

    With `is_last_only`, the result has only each row's last token.
    """
    normalize, apply_dropout = operations.normalize, operations.apply_dropout
    head_count, layer_count = biases.shape[1], len(weights["query"])

    def split_heads(vectors: Array) -> Array:
        return vectors.reshape(*vectors.shape[:2], head_count, -1).swapaxes(1, 2)

    states = apply_dropout(normalize(inputs))
    for layer in range(layer_count):
        normalized = normalize(states)
        keys, values = (split_heads(normalized @ weights[name][layer]) for name in ("key", "value"))
        if is_last_only and layer == layer_count - 1:
            states, normalized, biases = states[:, -1:], normalized[:, -1:], biases[:, :, -1:]
        attended = operations.attend(split_heads(normalized @ weights["query"][layer]), keys, values, biases)
        attended = attended.swapaxes(1, 2).reshape(states.shape)
        states = states + apply_dropout(attended @ weights["attention_output"][layer])
        hidden = operations.apply_relu(normalize(states) @ weights["hidden"][layer])
        states = states + apply_dropout(hidden @ weights["hidden_output"][layer])
    return normalize(states) * states.shape[-1] ** -0.5


def encode_histories(
    operations: Operations, weights: Weights, title_vectors: Array, histories: Histories
) -> np.ndarray:
    """Return each row's user vector, from its last max_length steps. An empty row gives the zero vector."""
    biases = build_attention_biases(operations, weights)
    lengths = np.minimum(histories.lengths, biases.shape[-1])
    user_vectors = np.zeros((len(lengths), title_vectors.shape[1]), np.float32)
    # Rows of one length need no padding.
    for length in np.unique(lengths[lengths > 0]).tolist():
        same_length_rows = np.flatnonzero(lengths == length)
        rows_per_call = max(1, operations.max_tokens_per_call // length)
        for start in range(0, len(same_length_rows), rows_per_call):
            rows = same_length_rows[start : start + rows_per_call]
            steps, _ = expand_ranges(histories.stop_steps[rows] - length, histories.stop_steps[rows])
            entries, tokens = histories.get_entries(steps, steps + 1)
            entry_vectors = title_vectors[operations.from_numpy(histories.titles[entries])]
            inputs = operations.sum_rows(entry_vectors, operations.from_numpy(tokens), len(steps))
            inputs = inputs.reshape(len(rows), length, -1)
            outputs = encode_tokens(operations, weights, inputs, biases[:, :, :length, :length], True)
            user_vectors[rows] = operations.to_numpy(outputs[:, 0])
    return user_vectors
