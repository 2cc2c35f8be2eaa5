"""The network's primitives in torch, for training and for inference on a GPU."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .network import NORM_EPSILON, Operations


class TorchOperations(Operations):
    def __init__(self, device: str, dropout: float = 0) -> None:
        self.device = device
        self.dropout = dropout
        if device == "cuda":
            self.max_tokens_per_call = 131_072

    def from_numpy(self, array: np.ndarray) -> Tensor:
        # Stored arrays are read-only, which torch does not support.
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self.device)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return array.detach().to("cpu", copy=True).numpy()

    def sum_rows(self, vectors: Tensor, group_indices: Tensor, group_count: int) -> Tensor:
        return vectors.new_zeros(group_count, vectors.shape[1]).index_add_(0, group_indices, vectors)

    def normalize(self, vectors: Tensor) -> Tensor:
        return functional.rms_norm(vectors, vectors.shape[-1:], eps=NORM_EPSILON)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, biases: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(queries, keys, values, biases.to(queries.dtype))

    def apply_relu(self, values: Tensor) -> Tensor:
        return values.relu()

    def apply_dropout(self, values: Tensor) -> Tensor:
        if not self.dropout or self.device == "cuda":
            return functional.dropout(values, self.dropout)
        # On a CPU, uniform numbers are faster to draw than the Bernoulli numbers of `dropout`.
        return values * torch.rand_like(values).ge_(self.dropout).div_(1 - self.dropout)
