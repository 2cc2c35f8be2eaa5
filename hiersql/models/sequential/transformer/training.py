"""The training loop: Adam, a moving average of the weights, and early stopping."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch.optim.adam import adam

from .batches import Batches, build_batches
from .config import TrainingConfig
from .embeddings import TitleEncoder
from .histories import Histories, Segments
from .loss import SampledSoftmaxLoss
from .negatives import NegativeSampler
from .network import Weights, build_attention_biases, compute_distance_biases, initialize_layers
from .torch_operations import TorchOperations
from .validation import ValidationSet, split_validation

# Takes a description and a total, and yields a function that advances by an amount.
type ProgressFactory = Callable[[str, float], AbstractContextManager[Callable[[float], None]]]

# Training stops once the validation NDCG has not improved for this many epochs and this many updates.
_EARLY_STOPPING_EPOCHS = 2
_EARLY_STOPPING_UPDATES = 100
_MIN_RELATIVE_IMPROVEMENT = 0.001
_REFIT_EPOCHS = 2
_UPDATES_PER_AVERAGING = 8
_AVERAGED_EPOCHS = 2
# torch's random state belongs to the process, and a CUDA graph cannot be captured while another thread uses it.
_training_lock = threading.Lock()


class TrainedNetwork(NamedTuple):
    weights: Weights  # numpy arrays
    title_vectors: np.ndarray
    validation_ndcgs: list[float]  # by epoch


def hide_progress(description: str, total: float) -> AbstractContextManager[Callable[[float], None]]:
    return nullcontext(lambda amount: None)


def train_network(
    histories: Histories,
    segments: Segments,
    config: TrainingConfig,
    seed: int,
    device: str,
    show_progress: ProgressFactory = hide_progress,
) -> TrainedNetwork:
    """Train until validation stops improving, then continue from the best weights on all steps, weighted by recency.

    The rows of `histories` must not overlap, and at least one must have two steps.
    """
    with _training_lock, torch.random.fork_rng([torch.cuda.current_device()] if device == "cuda" else []):
        torch.manual_seed(seed)
        trainer = Trainer(histories, segments, config, np.random.default_rng(seed), device)
        train, validation = split_validation(histories, trainer.is_target, config.recommend_seen, trainer.rng)
        ndcgs, refit_epochs = [], config.epochs
        if len(validation.titles):
            trainer.load_batches(train)
            ndcgs, refit_epochs = _train_until_converged(trainer, validation, show_progress), _REFIT_EPOCHS
        trainer.load_batches(histories, histories.compute_recency_weights())
        with show_progress("Fitting sasrec to all data", refit_epochs * trainer.batch_count) as advance:
            for _ in range(refit_epochs):
                trainer.run_epoch(advance)
        return TrainedNetwork(*trainer.export_network(), ndcgs)


def _train_until_converged(
    trainer: Trainer, validation: ValidationSet, show_progress: ProgressFactory
) -> list[float]:
    """Return the validation NDCG of each epoch, and leave `trainer` with the best epoch's weights."""
    ndcgs: list[float] = []
    best_epoch, best_weights = 0, trainer.average
    max_stale_epochs = max(_EARLY_STOPPING_EPOCHS, _EARLY_STOPPING_UPDATES // trainer.batch_count)
    for epoch in range(trainer.config.epochs):
        status = f" (validation NDCG {ndcgs[-1]:.4f})" if ndcgs else ""
        with show_progress(f"Fitting sasrec, epoch {epoch + 1}{status}", trainer.batch_count) as advance:
            trainer.run_epoch(advance)
            ndcgs.append(trainer.compute_ndcg(validation))
        if not epoch or ndcgs[-1] > ndcgs[best_epoch] * (1 + _MIN_RELATIVE_IMPROVEMENT):
            best_epoch, best_weights = epoch, {name: value.clone() for name, value in trainer.average.items()}
        if epoch - best_epoch >= max_stale_epochs:
            break
    trainer.restore_weights(best_weights)
    return ndcgs


class Trainer:
    """On a GPU, all batches stay on the device, and an update is one replay of a CUDA graph, in bfloat16."""

    def __init__(
        self,
        histories: Histories,
        segments: Segments,
        config: TrainingConfig,
        rng: np.random.Generator,
        device: str,
    ) -> None:
        self.config, self.rng = config, rng
        self.is_target = (
            np.ones(len(histories.titles), bool)
            if config.recommend_seen
            else histories.mark_first_occurrences()
        )
        self._device = device
        self._operations = operations = TorchOperations(device, config.dropout)
        entries, _ = histories.get_entries(histories.first_steps, histories.stop_steps)
        title_counts = np.bincount(histories.titles[entries], minlength=len(segments.indices))
        self._title_encoder = TitleEncoder(operations, segments, title_counts > 0)
        self._sampler = NegativeSampler(operations, title_counts, config.negatives)
        self._distance_biases = operations.from_numpy(
            compute_distance_biases(config.heads, config.max_length)
        )
        layers = initialize_layers(config.factors, config.layers, rng)
        self._layer_names = list(layers)
        initial = layers | self._title_encoder.initialize_embeddings(config.factors, rng)
        self.weights = {
            name: operations.from_numpy(value).requires_grad_() for name, value in initial.items()
        }
        self.average = {name: value.detach().clone() for name, value in self.weights.items()}
        self._moments = [[torch.zeros_like(value) for value in self.average.values()] for _ in range(2)]
        self._adam_steps = [torch.zeros((), device=device) for _ in initial]
        self._batch_index = torch.zeros(1, dtype=torch.int64, device=device)
        self._update_count = 0
        self._uses_bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)

    def load_batches(self, histories: Histories, entry_weights: np.ndarray | float = 1) -> None:
        """Set the data of the following epochs. `entry_weights` scales each entry's loss as a target."""
        config, from_numpy = self.config, self._operations.from_numpy
        batch_size = config.get_batch_size(histories)
        target_weights = self.is_target * entry_weights
        batches = build_batches(histories, target_weights, config.max_length, batch_size, self.rng)
        self._entry_counts: list[int] = np.diff(batches.entry_starts).tolist()
        self.batch_count = len(self._entry_counts)
        self._graph: torch.cuda.CUDAGraph | None = None
        self.loss = SampledSoftmaxLoss(
            self._operations,
            self._title_encoder,
            self._sampler,
            build_attention_biases(self._operations, {"distance_biases": self._distance_biases}),
            config.temperature,
            config.recommend_seen,
            from_numpy(histories.step_starts),
            from_numpy(histories.titles.astype(np.int64)),
            Batches(*map(from_numpy, batches)),
        )

    def run_epoch(self, advance: Callable[[float], None]) -> None:
        self._sampler.shuffle()
        for position, batch_index in enumerate(self.rng.permutation(self.batch_count).tolist(), 1):
            self._batch_index.fill_(batch_index)
            if self._device == "cpu":
                self._update_weights(self._entry_counts[batch_index])
            elif self._graph is None:
                self._graph = self._update_and_capture_graph()
            else:
                self._graph.replay()
            if position % _UPDATES_PER_AVERAGING == 0 or position == self.batch_count:
                self._update_average((position - 1) % _UPDATES_PER_AVERAGING + 1)
            advance(1)

    def compute_ndcg(self, validation: ValidationSet) -> float:
        title_vectors = self._title_encoder.encode_all(self.average)
        return validation.compute_ndcg(
            TorchOperations(self._device), self._get_network_weights(), title_vectors
        )

    def restore_weights(self, weights: Weights) -> None:
        for name, value in weights.items():
            self.weights[name].detach().copy_(value)
            self.average[name].copy_(value)

    def export_network(self) -> tuple[Weights, np.ndarray]:
        """Return the averaged weights of the layers, and the title vectors, as numpy arrays."""
        to_numpy = self._operations.to_numpy
        weights = {name: to_numpy(value) for name, value in self._get_network_weights().items()}
        return weights, to_numpy(self._title_encoder.encode_all(self.average))

    def _get_network_weights(self) -> Weights:
        return {name: self.average[name] for name in self._layer_names} | {
            "distance_biases": self._distance_biases
        }

    def _update_weights(self, entry_count: int) -> None:
        with torch.autocast(self._device, torch.bfloat16, self._uses_bfloat16, cache_enabled=False):
            loss = self.loss.compute(self.weights, self._batch_index, entry_count)
        parameters = list(self.weights.values())
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss, parameters)]
        # The class `Adam` would import torch's compiler, which takes seconds.
        with torch.no_grad():
            adam(
                parameters,
                gradients,
                *self._moments,
                [],
                self._adam_steps,
                fused=True,
                capturable=self._device == "cuda",
                amsgrad=False,
                beta1=0.9,
                beta2=0.98,
                lr=self.config.learning_rate,
                weight_decay=0,
                eps=1e-8,
                maximize=False,
            )

    def _update_and_capture_graph(self) -> torch.cuda.CUDAGraph:
        """Run one update, which is the warm-up that a capture needs on a side stream, and return its graph."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._update_weights(max(self._entry_counts))
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._update_weights(max(self._entry_counts))
        return graph

    def _update_average(self, new_update_count: int) -> None:
        """The average spans about `_AVERAGED_EPOCHS`, and at most the last third of all updates."""
        self._update_count += new_update_count
        weight = min(1, new_update_count / min(_AVERAGED_EPOCHS * self.batch_count, self._update_count / 3))
        for name, value in self.weights.items():
            self.average[name].lerp_(value.detach(), weight)
