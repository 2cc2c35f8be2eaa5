"""The speed and the accuracy of the blend's lists, with all features and with the selected ones.

    python benchmarks/blend.py WAREHOUSE [--features all selected fast] [--set NAME=VALUE...]

`python benchmarks/warehouses.py reference WAREHOUSE` builds the reference warehouse. Each blend is trained on the
training part of the protocol. Its speed is that of the top 20 of training users, whose histories are in memory.
NDCG@20 is that of the test users, with the 95% interval of the paired difference to the first row.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import hiersql
from hiersql.datasets import apply_target_defaults
from hiersql.datasets.source import DataSource
from hiersql.evaluation import grid
from hiersql.evaluation.folds import Fold
from hiersql.evaluation.request import EvaluationRequest
from hiersql.evaluation.runs import Evaluation
from hiersql.evaluation.splitter_factory import create_validation_splitter
from hiersql.ranking.constraints import RankingConstraints
from hiersql.recommender import Recommender

TOP_N = 20


def measure_users_per_second(recommender: Recommender, fold: Fold, user_count: int) -> float:
    histories = fold.train.drop_empty_rows()
    rows = np.sort(np.random.default_rng(0).permutation(len(histories))[:user_count])
    # Loads the kernels.
    recommender.recommend(histories.take_rows(rows[:100]), RankingConstraints(), TOP_N)
    start_time = time.perf_counter()
    recommender.recommend(histories.take_rows(rows), RankingConstraints(), TOP_N)
    return len(rows) / (time.perf_counter() - start_time)


def compute_user_ndcgs(evaluation: Evaluation, recommender: Recommender, fold: Fold) -> np.ndarray:
    configs = {0: recommender.trained.model}
    with evaluation.open_evaluator() as evaluator:
        results = grid.evaluate_configs(
            evaluation.source, evaluation.splitter.target, fold, evaluator, configs, recommender
        )
    return results.user_metrics.filter(subset="all").sort("user_key")["ndcg"].to_numpy()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Measure the speed and the accuracy of the blend's lists.")
    parser.add_argument("warehouse", type=Path)
    parser.add_argument("--target", default="shows")
    parser.add_argument("--protocol", default="replay")
    parser.add_argument("--features", nargs="+", default=["all", "selected"])
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="parameters of the blend")
    parser.add_argument("--timed-users", type=int, default=30_000)
    parser.add_argument("--test-users", type=int, default=30_000)
    parser.add_argument("--validation", action="store_true", help="score validation data, not the test data")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    source, protocol = DataSource(hiersql.connect(arguments.warehouse).store), arguments.protocol
    options = {"test_users": arguments.test_users}
    request = EvaluationRequest.from_options(
        protocol, protocol, options, target=arguments.target, top_ns=[TOP_N], seed=0
    )
    evaluation = Evaluation(source, request)
    splitter = evaluation.splitter
    if arguments.validation:
        splitter = create_validation_splitter(source, splitter, 0)
    params = dict(assignment.split("=", 1) for assignment in arguments.set)
    blend = apply_target_defaults(hiersql.Blend(**params).with_protocol(protocol), evaluation.target_state)
    fold = splitter.create_folds(source, blend)[0]
    print(
        "| `features` | training | users a second | NDCG@20 | difference |\n| --- | --- | --- | --- | --- |"
    )
    first_ndcgs = None
    for features in arguments.features:
        start_time = time.perf_counter()
        trained = blend.with_params(features=features).train(fold.train, 0)
        training_seconds = time.perf_counter() - start_time
        recommender = Recommender.from_dataset(trained, fold.train)
        speed = measure_users_per_second(recommender, fold, arguments.timed_users)
        ndcgs = compute_user_ndcgs(evaluation, recommender, fold)
        difference = ""
        if first_ndcgs is None:
            first_ndcgs = ndcgs
        else:
            differences = ndcgs - first_ndcgs
            mean, half_width = differences.mean(), 1.96 * differences.std(ddof=1) / len(differences) ** 0.5
            difference = f"{mean:+.4f} ({mean - half_width:+.4f} to {mean + half_width:+.4f})"
        print(
            f"| `{features}` | {training_seconds:.0f} s | {speed:,.0f} | {ndcgs.mean():.4f} | {difference} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
