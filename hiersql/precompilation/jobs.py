"""Small jobs on generated data, whose only purpose is to compile the kernels that they call."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from scipy.sparse import csr_array

from hiersql.data.dataset import Data, DatasetLoader, LeaveOneOutBatch
from hiersql.kernels.sparse import contains_entries
from hiersql.models.neighborhood.user_knn import UserKNN
from hiersql.ranking.ranker import Ranker
from hiersql.ranking.scores import BoundedProductScores, GroupScores, LeaveOneOutProductScores, Scores

if TYPE_CHECKING:
    from hiersql.warehouse import Warehouse


def run_jobs(job_names: Sequence[str], directory: str) -> None:
    """Run the jobs in order. They may create a warehouse in `directory`."""
    for name in job_names:
        JOBS[name](directory)


def _compile_lists(directory: str) -> None:
    data = _create_dataset()
    _rank_scores(GroupScores(data.ratings, data.loader_rows), data)
    contains_entries(data.ratings, data.seen)


def _compile_leave_one_out(directory: str) -> None:
    data = _create_dataset()
    product = BoundedProductScores(data.ratings, data.ratings)
    _rank_scores(product, data)
    batch = LeaveOneOutBatch(data, 0, data.ratings.nnz)
    UserKNN().fit(data, 0).score_leave_one_out(batch)
    _rank_scores(LeaveOneOutProductScores(product, batch), batch)


def _compile_calibration(directory: str) -> None:
    _create_warehouse(directory).evaluate("popular", "shows", set={"balance": "kind"})


def _compile_tuned_models(directory: str) -> None:
    _create_warehouse(directory).evaluate("markov,als,ease,blend", "shows", protocol="replay")


def _create_dataset() -> Data:
    """Return ratings without a loader, since creating a warehouse takes as long as a short command's fit."""
    ratings, keys = csr_array(np.ones((2, 2), np.float32)), np.array([1, 2], np.int32)
    return Data(ratings, ratings, keys, keys, cast(DatasetLoader, None), np.arange(2))


def _rank_scores(scores: Scores, histories: Data | LeaveOneOutBatch) -> None:
    Ranker(_create_dataset().popularity, [0], recommend_seen=False).rank(scores, histories, top_n=1)


@cache
def _create_warehouse(directory: str) -> Warehouse:
    from hiersql.demo import streaming
    from hiersql.warehouse import connect

    warehouse = connect(Path(directory, "generated.duckdb"))
    warehouse.load(*streaming.generate_tables(600, 60, 20, 15_000, 0))
    warehouse.hierarchy("shows", path="series,season", mixed=True)
    return warehouse


JOBS: dict[str, Callable[[str], None]] = {
    "lists": _compile_lists,
    "leave_one_out": _compile_leave_one_out,
    "calibration": _compile_calibration,
    "tuned_models": _compile_tuned_models,
}
