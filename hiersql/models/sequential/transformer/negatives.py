"""The titles of the sampled softmax, which all tokens of a batch share."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .network import Operations

_POPULARITY_EXPONENT = 0.5


class NegativeSampler:
    """Systematic sampling: the titles of a sample are distinct, and their inclusion probabilities are exact.

    If `sample_size` is at least the number of titles that occur, every sample has them all.
    """

    def __init__(self, operations: Operations, title_counts: np.ndarray, sample_size: int) -> None:
        self.sample_size = min(sample_size, int(np.count_nonzero(title_counts)))
        self.probabilities = operations.from_numpy(
            compute_inclusion_probabilities(title_counts**_POPULARITY_EXPONENT, self.sample_size)
        )
        self._titles = operations.from_numpy(np.flatnonzero(title_counts))
        self._interval_stops = self.probabilities[self._titles].cumsum(0)

    def shuffle(self) -> None:
        """Change which titles are drawn together. It writes in place, since a CUDA graph refers to the tensors."""
        self._titles.copy_(self._titles[torch.randperm(len(self._titles), device=self._titles.device)])
        self._interval_stops.copy_(self.probabilities[self._titles].cumsum(0))

    def sample_titles(self) -> Tensor:
        device = self._titles.device
        points = torch.rand(1, dtype=torch.float64, device=device) + torch.arange(
            self.sample_size, device=device
        )
        return self._titles[torch.searchsorted(self._interval_stops[:-1], points, right=True)]


def compute_inclusion_probabilities(sizes: np.ndarray, sample_size: int) -> np.ndarray:
    """Return min(1, c · sizes), with the c for which the sum is `sample_size`."""
    descending = np.sort(sizes)[::-1]
    # scales[k] is c if exactly the k largest have the probability 1.
    scales = (sample_size - np.arange(sample_size)) / descending[::-1].cumsum()[::-1][:sample_size]
    return np.minimum(1, sizes * scales[np.argmax(scales * descending[:sample_size] <= 1)])
