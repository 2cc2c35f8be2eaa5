"""Train RecTools' SASRec on a fold from export.py, and print the result as JSON. Needs `rectools[torch]`.

    python benchmarks/sasrec/rectools_job.py FOLD.npz [--config small] [--epochs 300] [--test] [--device cuda]

It reports the validation NDCG every `--interval` epochs, with the CPU seconds of training alone. With `--test` it
refits on all training data for the best number of epochs, and reports each test user's NDCG.
"""

import argparse
import json
import logging
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytorch_lightning as lightning
from arrays import TOP_N, Histories, Requests, Segments, load_fold, split_validation
from rectools.dataset import Dataset
from rectools.models import SASRecModel

CONFIGS = {
    "default": {},
    "small": {"n_factors": 64, "session_max_len": 50, "lr": 0.005},
    "long": {"n_factors": 64, "session_max_len": 200, "lr": 0.005, "batch_size": 32},
}
MAX_CHECKS_WITHOUT_IMPROVEMENT = 6


def build_dataset(histories: Histories, segments: Segments | None = None) -> Dataset:
    """Return a dataset with a user per row. The titles of a step are in index order."""
    entries, rows = histories.get_entries(histories.first_steps, histories.stop_steps)
    columns = {"user_id": rows, "item_id": histories.titles[entries], "weight": 1.0}
    interactions = pd.DataFrame(columns | {"datetime": pd.to_datetime(entries, unit="s")})
    if segments is None:
        return Dataset.construct(interactions)
    is_used = segments.weights > 0
    features = pd.DataFrame(
        {"id": is_used.nonzero()[0], "feature": "segment", "value": segments.indices[is_used]}
    )
    return Dataset.construct(interactions, item_features_df=features, cat_item_features=["segment"])


def compute_ndcg(model: SASRecModel, dataset: Dataset, requests: Requests) -> np.ndarray:
    users = dataset.user_id_map.external_ids
    rows = model.recommend(users, dataset, TOP_N, filter_viewed=True, on_unsupported_targets="ignore")
    lists = np.full((len(requests.histories.lengths), TOP_N), -1)
    lists[rows["user_id"], rows["rank"] - 1] = rows["item_id"]
    return requests.compute_ndcg(lists)


def create_model(arguments: argparse.Namespace) -> SASRecModel:
    def create_trainer() -> lightning.Trainer:
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
        return lightning.Trainer(accelerator=arguments.device, devices=1, logger=False, **quiet)

    lightning.seed_everything(arguments.seed, verbose=False)
    return SASRecModel(
        get_trainer_func=create_trainer, recommend_torch_device=arguments.device, **CONFIGS[arguments.config]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train RecTools' SASRec.")
    parser.add_argument("fold", type=Path)
    parser.add_argument("--config", choices=CONFIGS, default="default")
    parser.add_argument("--epochs", type=int, default=300)
    parser.add_argument("--interval", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--test", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    all_train, segments, test = load_fold(arguments.fold)
    train, validation = split_validation(all_train, 10)
    dataset, validation_dataset = build_dataset(train, segments), build_dataset(validation.histories)
    model, curve, cpu_seconds = create_model(arguments), [], 0.0
    for epoch in range(arguments.interval, arguments.epochs + 1, arguments.interval):
        start = time.process_time()
        model.fit_partial(dataset, arguments.interval, arguments.interval)
        cpu_seconds += time.process_time() - start
        ndcg = compute_ndcg(model, validation_dataset, validation).mean()
        curve.append({"epoch": epoch, "cpu_seconds": cpu_seconds, "ndcg": ndcg})
        best = max(curve, key=lambda point: point["ndcg"])
        if epoch - best["epoch"] >= MAX_CHECKS_WITHOUT_IMPROVEMENT * arguments.interval:
            break
    result = {"fold": arguments.fold.stem, "config": arguments.config, "best": best, "curve": curve}
    if arguments.test:
        model = create_model(arguments)
        model.fit_partial(build_dataset(all_train, segments), best["epoch"], best["epoch"])
        result["test_ndcg"] = compute_ndcg(model, build_dataset(test.histories), test).tolist()
    print(json.dumps(result))


if __name__ == "__main__":
    main()
