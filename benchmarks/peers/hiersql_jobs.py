"""hiersql's side of each job. Each function loads its inputs and returns the function that is timed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from benchmarks.peers import cases
from benchmarks.peers.cases import Inputs
from hiersql.data.dataset import Data
from hiersql.evaluation.leave_one_out import LeaveOneOutFold
from hiersql.models.base import TrainedModel
from hiersql.models.factorization.als import ALS
from hiersql.models.neighborhood.item_knn import ItemKNN
from hiersql.models.neighborhood.user_knn import UserKNN
from hiersql.models.neighborhood.weights import WeightMatrix
from hiersql.ranking.ranker import Ranker
from hiersql.ranking.scores import DotProductScores
from hiersql.recommender import RankingVariant

TimedFunction = Callable[[], Any]


def build_data(ratings: csr_array, first_user_key: int = 1) -> Data:
    users, titles = (np.arange(size, dtype=np.int32) for size in ratings.shape)
    return Data(ratings, ratings, users + first_user_key, titles + 1, None, users)


def prepare_item_knn_fit(inputs: Inputs) -> TimedFunction:
    data, model = build_data(inputs.load_matrix("ratings")), ItemKNN(k=cases.SMALL_K)
    return lambda: model.fit(data, 0).weights


def prepare_item_knn_loo(inputs: Inputs) -> TimedFunction:
    train, test = _load_split(inputs, inputs.case.item_knn_users)
    trained = TrainedModel(
        ItemKNN(k=cases.SMALL_K), WeightMatrix(inputs.load_matrix("weights_small_k")), train.popularity
    )
    return lambda: _compute_recalls(trained, train, test, [cases.SMALL_K], [0], [cases.N])


def prepare_user_knn_loo(inputs: Inputs) -> TimedFunction:
    return _prepare_user_knn(inputs, inputs.case.user_knn_users, [cases.LARGE_K], [0], [cases.N])


def prepare_user_knn_grid(inputs: Inputs) -> TimedFunction:
    return _prepare_user_knn(inputs, inputs.case.grid_users, cases.GRID_KS, cases.GRID_BETAS, cases.GRID_NS)


def prepare_item_knn_lists(inputs: Inputs) -> TimedFunction:
    data = build_data(inputs.load_matrix("ratings"))
    trained = TrainedModel(
        ItemKNN(k=cases.LARGE_K), WeightMatrix(inputs.load_matrix("weights_large_k")), data.popularity
    )
    return lambda: trained.rank_titles(data, cases.N).scores


def prepare_factor_lists(inputs: Inputs) -> TimedFunction:
    data, vectors = build_data(inputs.load_matrix("ratings")), inputs.load_vectors()
    return lambda: (
        Ranker(data.popularity, [0], False).rank(DotProductScores(*vectors), data, cases.N).scores[0]
    )


def prepare_als_fit(inputs: Inputs) -> TimedFunction:
    data = build_data(inputs.load_matrix("train"))
    model = ALS(
        factors=cases.FACTORS, sweeps=cases.SWEEPS, alpha=cases.ALPHA, regularization=cases.REGULARIZATION
    )

    def run_job() -> tuple[np.ndarray, np.ndarray]:
        fitted = model.fit(data, 0)
        return fitted.user_vectors, fitted.title_vectors

    return run_job


def _load_split(inputs: Inputs, test_user_count: int) -> tuple[Data, Data]:
    train, test = inputs.load_split(test_user_count)
    return build_data(train, first_user_key=1 + test_user_count), build_data(test)


def _prepare_user_knn(
    inputs: Inputs, test_user_count: int, ks: Sequence[int], *grid: Sequence[Any]
) -> TimedFunction:
    train, test = _load_split(inputs, test_user_count)
    return lambda: _compute_recalls(UserKNN(k=max(ks)).train(train, 0), train, test, ks, *grid)


def _compute_recalls(
    trained: TrainedModel,
    train: Data,
    test: Data,
    ks: Sequence[int],
    betas: Sequence[float],
    ns: Sequence[int],
) -> np.ndarray:
    """Return the recall of hidden titles by k, beta and N, computed by the code that `evaluate` runs."""
    fold = LeaveOneOutFold(
        all_users=train, train=train, test=test, ground_truth=pl.DataFrame(), rated_title_keys=test.title_keys
    )
    variants = [
        RankingVariant(list(range(len(betas))), k, Ranker(trained.popularity, betas, False)) for k in ks
    ]
    statistics = fold.compute_hit_statistics(trained, variants, list(ns), np.ones((len(test), 1), bool))
    return np.array(
        [
            [[np.mean(ranks <= n) for n in ns] for ranks in variant_statistics.hit_ranks]
            for variant_statistics in statistics
        ]
    )
