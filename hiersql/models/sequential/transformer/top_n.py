"""Exact top-N selection of dot products on a torch device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .torch_operations import TorchOperations

_MAX_SCORES_PER_CALL = 1 << 25
_EXCLUDED_KEY = -(1 << 63)


def select_top_n(
    device: str,
    user_vectors: np.ndarray,
    title_vectors: np.ndarray,
    positive_multipliers: np.ndarray,
    negative_multipliers: np.ndarray,
    excluded_rows: np.ndarray,
    excluded_titles: np.ndarray,
    top_n: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return title indices, padded with -1, and their scores, in the shape (beta_count, row_count, top_n).

    As on a CPU, a score is computed in float64 and rounded to float32, the smaller index wins a tie, and a score of
    0 or a multiplier of NaN excludes a title. `excluded_rows` is sorted.
    """
    operations = TorchOperations(device)
    titles, positive, negative = (
        operations.from_numpy(array).double()
        for array in (title_vectors, positive_multipliers, negative_multipliers)
    )
    shape = (len(positive), len(user_vectors), top_n)
    top_indices, top_scores = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
    rows_per_call = max(1, _MAX_SCORES_PER_CALL // len(titles))
    for start in range(0, len(user_vectors), rows_per_call):
        rows = slice(start, start + rows_per_call)
        products = operations.from_numpy(user_vectors[rows]).double() @ titles.T
        entries = slice(*np.searchsorted(excluded_rows, [rows.start, rows.stop]))
        products[
            operations.from_numpy(excluded_rows[entries] - start),
            operations.from_numpy(excluded_titles[entries]),
        ] = 0
        for beta_index, multipliers in enumerate(positive):
            scores = (products * torch.where(products > 0, multipliers, negative)).float()
            keys = _pack_sort_keys(scores).masked_fill_((products == 0) | scores.isnan(), _EXCLUDED_KEY)
            top_keys, indices = keys.topk(min(top_n, len(titles)))
            is_candidate, output = top_keys > _EXCLUDED_KEY, (beta_index, rows, slice(indices.shape[1]))
            top_indices[output] = operations.to_numpy(indices.where(is_candidate, -1))
            top_scores[output] = operations.to_numpy(scores.gather(1, indices).where(is_candidate, 0))
    return top_indices, top_scores


def _pack_sort_keys(scores: Tensor) -> Tensor:
    """Return integers that are ordered by float32 score, and then by descending column index."""
    bits = scores.view(torch.int32)
    ordered_bits = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return (ordered_bits.long() << 32) - torch.arange(scores.shape[1], device=scores.device)
