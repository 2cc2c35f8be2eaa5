"""A title's vector, as input and as output: the normalised sum of its own embedding and those of its segments."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .histories import Segments
from .network import Operations, Weights

_INITIAL_NORM = 0.4
_TITLES_PER_CALL = 16_384


class TitleEncoder:
    """`is_trained` is a mask of the titles that occur in the training data. The others have only their segments."""

    def __init__(self, operations: Operations, segments: Segments, is_trained: np.ndarray) -> None:
        self._segment_indices, self._segment_weights = map(operations.from_numpy, segments)
        self._is_trained = operations.from_numpy(is_trained)
        has_trained_title = np.zeros(segments.indices.max(initial=0) + 1, bool)
        has_trained_title[segments.indices[is_trained[:, None] & (segments.weights > 0)]] = True
        self._trained_masks = {"titles": is_trained, "segments": has_trained_title}

    def initialize_embeddings(self, factor_count: int, rng: np.random.Generator) -> Weights:
        """Return numpy arrays. An embedding that no gradient will reach is 0, so that it adds no noise."""
        scale = _INITIAL_NORM * factor_count**-0.5
        return {
            name: rng.standard_normal((len(mask), factor_count), np.float32) * scale * mask[:, None]
            for name, mask in self._trained_masks.items()
        }

    def encode(self, weights: Weights, titles: Tensor) -> Tensor:
        """Return the unit vectors of trained `titles`."""
        return functional.normalize(self._sum_embeddings(weights, titles))

    def encode_all(self, weights: Weights) -> Tensor:
        """Return the vectors of all titles.

        An untrained title gets the expectation of a unit vector whose own embedding is unknown, which is shorter.
        """
        all_titles = torch.arange(len(self._is_trained), device=self._is_trained.device)
        sums = torch.cat(
            [self._sum_embeddings(weights, titles) for titles in all_titles.split(_TITLES_PER_CALL)]
        )
        mean_square_norm = weights["titles"].square().sum() / self._is_trained.sum()
        return sums * (sums.square().sum(1) + ~self._is_trained * mean_square_norm).rsqrt()[:, None]

    def _sum_embeddings(self, weights: Weights, titles: Tensor) -> Tensor:
        own = weights["titles"].index_select(0, titles)
        indices = self._segment_indices.index_select(0, titles)
        segments = weights["segments"].index_select(0, indices.flatten()).view(*indices.shape, own.shape[1])
        return own + (segments * self._segment_weights.index_select(0, titles)[:, :, None]).sum(1)
