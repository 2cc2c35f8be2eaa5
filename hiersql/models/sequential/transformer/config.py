"""The hyperparameters of training."""

from __future__ import annotations

from dataclasses import dataclass

from .histories import Histories, Segments

_BATCHES_PER_EPOCH = 128
_MIN_BATCH_SIZE = 256
_MAX_BATCH_ENTRIES = 16_384


@dataclass(frozen=True)
class TrainingConfig:
    """The model `sasrec` documents these, and takes its defaults from here."""

    factors: int = 128
    layers: int = 1
    heads: int = 2
    max_length: int = 32
    dropout: float = 0.5
    temperature: float = 0.07
    negatives: int = 1024
    learning_rate: float = 0.005
    epochs: int = 100
    batch_size: int | None = None
    recommend_seen: bool = False

    def get_batch_size(self, histories: Histories) -> int:
        """Return the tokens per batch. The default depends on the data, and not on the device."""
        step_count, entry_count = len(histories.step_starts) - 1, len(histories.titles)
        max_size = _MAX_BATCH_ENTRIES * step_count // entry_count
        return self.batch_size or max(_MIN_BATCH_SIZE, min(step_count // _BATCHES_PER_EPOCH, max_size))

    def estimate_memory(self, histories: Histories, segments: Segments) -> float:
        """Return the bytes that training needs: for the weights, for one update, and for all batches."""
        title_count, segment_width = segments.indices.shape
        step_count, entry_count = len(histories.step_starts) - 1, len(histories.titles)
        weight_count = self.factors * (
            title_count + segments.indices.max(initial=0) + 8 * self.layers * self.factors
        )
        floats_per_token = (
            3 * min(self.negatives, title_count)
            + self.layers * (25 * self.factors + 2 * self.heads * self.max_length)
            + entry_count / step_count * self.factors * (12 + 3 * segment_width)
        )
        token_count = min(self.get_batch_size(histories), step_count) + self.max_length
        return 4 * (8 * weight_count + token_count * floats_per_token) + 200 * entry_count
