"""The jobs. Except for the end-to-end job, each has a `prepare_<job>` in `hiersql_jobs` and `peer_jobs`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.peers import agreement
from benchmarks.peers.cases import Inputs

HIERSQL, END_TO_END_JOB = "hiersql", "csv_to_lists"


class Job(NamedTuple):
    """`peers` is in run order, with the usually fastest peer first."""

    title: str
    peers: tuple[str, ...]
    compare_answers: Callable[[np.ndarray, np.ndarray], agreement.Comparison]
    extract_answer: Callable[[Any, Inputs], np.ndarray] = agreement.flatten_recalls


JOBS = {
    "item_knn_fit": Job(
        "item_knn fit, k=10",
        ("sparse_dot_topn", "similaripy", "implicit", "irspack"),
        agreement.compare_values,
        agreement.get_neighbor_weights,
    ),
    "item_knn_loo": Job(
        "item_knn leave-one-out, {0.item_knn_users:,} users", ("similaripy",), agreement.compare_recalls
    ),
    "user_knn_loo": Job(
        "user_knn leave-one-out, {0.user_knn_users} users",
        ("similaripy", "sparse_dot_topn", "scikit-learn"),
        agreement.compare_recalls,
    ),
    "user_knn_grid": Job(
        "user_knn grid of 60, {0.grid_users} users", ("similaripy",), agreement.compare_recalls
    ),
    "item_knn_lists": Job(
        "top 10 for everyone, item_knn",
        ("similaripy", "implicit"),
        agreement.compare_values,
        agreement.get_list_scores,
    ),
    "factor_lists": Job(
        "top 10 for everyone, 64 factors", ("implicit",), agreement.compare_values, agreement.get_list_scores
    ),
    "als_fit": Job(
        "als, 64 factors, 10 sweeps",
        ("irspack 1", "irspack 2", "irspack 3", "implicit 2"),
        agreement.compare_quality,
        agreement.compute_validation_recall,
    ),
    END_TO_END_JOB: Job("CSV to lists in Parquet", ("RecTools", "similaripy"), agreement.compare_totals),
}
