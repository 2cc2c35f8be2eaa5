"""The training loss of one batch. Its shapes are static and it never reads a value on the host, as CUDA graphs need."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .embeddings import TitleEncoder
from .negatives import NegativeSampler
from .network import Weights, encode_tokens
from .torch_operations import TorchOperations

# The weights of the titles that follow a token by 1, 2, … steps.
TARGET_WEIGHTS = (1, 0.4)
# How many of the user's own titles are excluded from a token's negatives.
MAX_EXCLUDED_TITLES = 64


@dataclass(frozen=True)
class SampledSoftmaxLoss:
    """Cross-entropy of the cosines over `temperature`, with the log-Q correction for the sampled titles.

    A token's negatives exclude the titles of its next step. Unless `allows_repeats`, they also exclude the earlier
    titles of its history, which are never ranked.
    """

    operations: TorchOperations
    title_encoder: TitleEncoder
    sampler: NegativeSampler
    attention_biases: Tensor
    temperature: float
    allows_repeats: bool
    step_starts: Tensor
    titles: Tensor
    batches: Any  # `Batches`, with tensors on the device

    def compute(self, weights: Weights, batch_index: Tensor, entry_count: int) -> Tensor:
        """`batch_index` has one element. `entry_count` may exceed the batch's number of entries."""
        batches, device = self.batches, self.operations.device
        entries = batches.entry_starts[batch_index] + torch.arange(entry_count, device=device)
        is_valid = entries < batches.entry_starts[batch_index + 1]
        entries = entries * is_valid
        negatives = self.sampler.sample_titles()
        vectors = self.title_encoder.encode(weights, torch.cat([batches.entry_titles[entries], negatives]))
        entry_vectors, negative_vectors = vectors.split([entry_count, len(negatives)])

        windows, slots = batches.token_windows[batch_index][0], batches.entry_slots[entries]
        token_count = windows.numel()
        # The entries that are no input are summed in one extra row.
        input_slots = torch.where(batches.entry_is_input[entries] & is_valid, slots, token_count)
        inputs = self.operations.sum_rows(entry_vectors, input_slots, token_count + 1)[:-1]
        is_same_window = windows[:, None, :, None] == windows[:, None, None, :]
        biases = torch.where(is_same_window, self.attention_biases, -torch.inf)
        outputs = encode_tokens(self.operations, weights, inputs.view(*windows.shape, -1), biases)
        queries = outputs.flatten(0, 1).float() / self.temperature

        # The logits are bounded, so the exponential needs no shift.
        logits = torch.addmm(self._build_logit_offsets(batch_index, negatives), queries, negative_vectors.T)
        negative_sums = logits.exp_().sum(1, dtype=torch.float32)

        losses = []
        positions, entry_weights = batches.entry_positions[entries], batches.entry_weights[entries] * is_valid
        for distance, weight in enumerate(TARGET_WEIGHTS, 1):
            query_slots = (slots - distance).clamp(min=0)
            positive_logits = (queries.index_select(0, query_slots) * entry_vectors).sum(1)
            entropies = (negative_sums.index_select(0, query_slots) * (-positive_logits).exp()).log1p()
            losses.append(weight * (entropies * entry_weights * (positions >= distance)).sum())
        return torch.stack(losses).sum() / token_count

    def _build_logit_offsets(self, batch_index: Tensor, negatives: Tensor) -> Tensor:
        """Return the log-Q corrections by token and negative, with -inf where a title is excluded."""
        batches, device = self.batches, self.operations.device
        next_steps = batches.token_steps[batch_index].flatten() + 1
        first_steps = next_steps if self.allows_repeats else batches.token_first_steps[batch_index].flatten()
        entries = (
            self.step_starts[next_steps + 1][:, None] - 1 - torch.arange(MAX_EXCLUDED_TITLES, device=device)
        )
        entries = entries.maximum(self.step_starts[first_steps][:, None])
        probabilities = self.sampler.probabilities
        columns = torch.full((len(probabilities),), -1, device=device)
        columns = columns.scatter_(0, negatives, torch.arange(len(negatives), device=device))
        columns = columns.take(self.titles.take(entries))
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cuda") else torch.float32
        offsets = (-probabilities[negatives].log()).to(dtype).repeat(len(next_steps), 1)
        # A title outside the sample adds 0 to some column.
        penalties = torch.where(columns < 0, 0, -torch.inf).to(dtype)
        return offsets.scatter_add_(1, torch.where(columns < 0, entries % len(negatives), columns), penalties)
