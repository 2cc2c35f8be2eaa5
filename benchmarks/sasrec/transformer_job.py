"""Train the network of `sasrec` on a fold from export.py, and print the result as JSON. Needs only torch.

    python benchmarks/sasrec/transformer_job.py FOLD.npz [--test] [--no-hierarchy] [--seed 0] [--device cuda]

With `--test` it trains as `sasrec` does, and reports each test user's NDCG. Otherwise it reports the NDCG after each
epoch on the validation data of rectools_job.py, with the CPU seconds of training alone.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from arrays import TOP_N, Histories, Requests, Segments, load_fold, split_validation
from transformer.config import TrainingConfig
from transformer.network import Operations, Weights, encode_histories
from transformer.top_n import select_top_n
from transformer.training import Trainer, train_network


def compute_ndcg(weights: Weights, title_vectors: np.ndarray, requests: Requests, device: str) -> np.ndarray:
    histories, ones = requests.histories, np.ones(len(title_vectors))
    user_vectors = encode_histories(Operations(), weights, title_vectors, histories)
    entries, rows = histories.get_entries(histories.first_steps, histories.stop_steps)
    lists, _ = select_top_n(
        device, user_vectors, title_vectors, ones[None], ones, rows, histories.titles[entries], TOP_N
    )
    return requests.compute_ndcg(lists[0])


def measure_curve(
    all_train: Histories, segments: Segments, arguments: argparse.Namespace
) -> list[dict[str, float]]:
    train, validation = split_validation(all_train, 10)
    start = time.process_time()
    trainer = Trainer(
        train, segments, TrainingConfig(), np.random.default_rng(arguments.seed), arguments.device
    )
    trainer.load_batches(train)
    curve, cpu_seconds = [], 0.0
    for epoch in range(1, arguments.epochs + 1):
        trainer.run_epoch(lambda amount: None)
        cpu_seconds += time.process_time() - start
        ndcg = compute_ndcg(*trainer.export_network(), validation, arguments.device).mean()
        curve.append({"epoch": epoch, "cpu_seconds": cpu_seconds, "ndcg": ndcg})
        start = time.process_time()
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the network of sasrec.")
    parser.add_argument("fold", type=Path)
    parser.add_argument("--epochs", type=int, default=10, help="without --test")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--hierarchy", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--test", action="store_true")
    arguments = parser.parse_args()
    train, segments, test = load_fold(arguments.fold)
    if not arguments.hierarchy:
        segments = Segments(*(array[:, :0] for array in segments))
    result = {"fold": arguments.fold.stem, "hierarchy": arguments.hierarchy, "seed": arguments.seed}
    if arguments.test:
        network = train_network(train, segments, TrainingConfig(), arguments.seed, arguments.device)
        ndcgs = compute_ndcg(network.weights, network.title_vectors, test, arguments.device)
        result |= {"epochs": len(network.validation_ndcgs), "ndcg": ndcgs.mean(), "test_ndcg": ndcgs.tolist()}
    else:
        result["curve"] = measure_curve(train, segments, arguments)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
