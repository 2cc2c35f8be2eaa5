"""The forward pass of a multilayer perceptron (MLP)."""

from collections.abc import Iterable

import numpy as np

# The weights, of shape (input_size, output_size), and the biases of a dense layer.
type Layer = tuple[np.ndarray, np.ndarray]


def compute_mlp_outputs(inputs: np.ndarray, layers: Iterable[Layer]) -> np.ndarray:
    """Return the outputs of ReLU hidden layers and a linear last layer, with a row per row of `inputs`.

    The arithmetic is float64, so that a row's float32 result does not depend on the rounding of its batch.
    """
    *hidden_layers, (output_weights, output_biases) = layers
    activations = inputs.astype(np.float64)
    for weights, biases in hidden_layers:
        activations = np.maximum(activations @ weights + biases, 0)
    return activations @ output_weights + output_biases
