"""Training events a second: `sasrec` against a plain padded PyTorch SASRec of the same size. Needs only torch.

    python benchmarks/sasrec/throughput.py [--events 10000000] [--device cuda]

The events are generated: Zipf titles, and log-normal history lengths. The plain model also gets all its batches on
the device, and is measured with several batch sizes, with bfloat16, and with a sampled softmax.
"""

import argparse
import time
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from arrays import Histories, Segments, expand_ranges
from torch import Tensor, nn
from transformer.config import TrainingConfig
from transformer.training import Trainer

TITLE_COUNT = 20_000
SEGMENT_COUNTS = (2000, 200, 20)
MEAN_LENGTHS = (100, 10)
CONFIG = TrainingConfig()
MAX_PLAIN_UPDATES = 150
WARM_UP_UPDATES = 5


def generate_histories(event_count: int, mean_length: int, rng: np.random.Generator) -> Histories:
    draws = rng.lognormal(0, 1, event_count // mean_length)
    lengths = 2 + np.round(draws * (mean_length - 2) / draws.mean()).astype(np.int64)
    shares = 1 / np.arange(10, TITLE_COUNT + 10)
    titles = rng.choice(TITLE_COUNT, lengths.sum(), p=shares / shares.sum())
    return Histories(lengths.cumsum() - lengths, lengths.cumsum(), np.arange(len(titles) + 1), titles)


def measure_seconds(function: Callable[[], object], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start


class PlainSASRec(nn.Module):
    """Title 0 is the padding, which follows a window's titles, so the causal mask hides it."""

    def __init__(self) -> None:
        super().__init__()
        self.titles = nn.Embedding(TITLE_COUNT + 1, CONFIG.factors, padding_idx=0)
        self.positions = nn.Parameter(torch.zeros(CONFIG.max_length, CONFIG.factors))
        layer = nn.TransformerEncoderLayer(
            CONFIG.factors, CONFIG.heads, 2 * CONFIG.factors, CONFIG.dropout, batch_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, CONFIG.layers, enable_nested_tensor=False)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONFIG.max_length))

    def forward(self, windows: Tensor, is_sampled: bool) -> Tensor:
        inputs = nn.functional.dropout(self.titles(windows[:, :-1]) + self.positions, CONFIG.dropout)
        states = self.encoder(inputs, self.mask, is_causal=True).flatten(0, 1)
        targets = windows[:, 1:].flatten()
        if not is_sampled:
            return nn.functional.cross_entropy(states @ self.titles.weight.T, targets, ignore_index=0)
        negatives = self.titles(torch.randint(1, TITLE_COUNT + 1, (CONFIG.negatives,), device=windows.device))
        logits = torch.cat([(states * self.titles(targets)).sum(1, keepdim=True), states @ negatives.T], 1)
        return nn.functional.cross_entropy(logits, torch.where(targets > 0, 0, -100))


def pad_windows(histories: Histories) -> np.ndarray:
    """Return rows of max_length + 1 titles, in which each event but a user's first is a target once."""
    counts = -(-(histories.lengths - 1) // CONFIG.max_length)
    indices, rows = expand_ranges(np.zeros_like(counts), counts)
    steps = (histories.first_steps[rows] + indices * CONFIG.max_length)[:, None] + np.arange(
        CONFIG.max_length + 1
    )
    return (1 + histories.titles.take(steps, mode="clip")) * (steps < histories.stop_steps[rows, None])


def measure_plain(windows: Tensor, row_count: int, uses_bfloat16: bool, is_sampled: bool) -> float:
    device = windows.device.type
    model = PlainSASRec().to(device)
    optimizer = torch.optim.Adam(model.parameters())
    batches = torch.randperm(len(windows), device=device).split(row_count)[:MAX_PLAIN_UPDATES]

    def run_updates(selected_batches: tuple[Tensor, ...]) -> None:
        for rows in selected_batches:
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, uses_bfloat16):
                loss = model(windows[rows], is_sampled)
            loss.backward()
            optimizer.step()

    run_updates(batches[:WARM_UP_UPDATES])
    seconds = measure_seconds(lambda: run_updates(batches), device)
    return torch.count_nonzero(windows[torch.cat(batches), 1:]).item() / seconds


def measure_sasrec(histories: Histories, rng: np.random.Generator, device: str) -> None:
    indices = (
        np.cumsum(SEGMENT_COUNTS) - 1 - rng.integers(SEGMENT_COUNTS, size=(TITLE_COUNT, len(SEGMENT_COUNTS)))
    )
    start = time.perf_counter()
    trainer = Trainer(histories, Segments(indices, np.ones(indices.shape, np.float32)), CONFIG, rng, device)
    trainer.load_batches(histories)
    preparation_seconds = time.perf_counter() - start
    seconds = [measure_seconds(lambda: trainer.run_epoch(lambda amount: None), device) for _ in range(4)]
    rate = (histories.lengths - 1).sum() / np.median(seconds[1:])
    print(
        f"  sasrec: {rate:,.0f} events/s; {preparation_seconds:.1f} s to prepare; epochs {np.round(seconds, 2)} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure training throughput.")
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU", f"torch {torch.__version__}")
    for mean_length in MEAN_LENGTHS:
        rng = np.random.default_rng(0)
        histories = generate_histories(arguments.events, mean_length, rng)
        print(f"{len(histories.titles):,} generated events, {mean_length} per user")
        measure_sasrec(histories, rng, arguments.device)
        windows = torch.from_numpy(pad_windows(histories)).to(arguments.device)
        for (uses_bfloat16, is_sampled), row_count in product(
            [(False, False), (True, False), (True, True)], [128, 512, 2048]
        ):
            rate = measure_plain(windows, row_count, uses_bfloat16, is_sampled)
            print(
                f"  plain, {row_count} rows, {uses_bfloat16=}, {is_sampled=}: {rate:,.0f} events/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
