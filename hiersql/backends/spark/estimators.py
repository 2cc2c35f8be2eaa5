"""The distributed fit of each model that has one."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import numpy as np

from hiersql.backends.spark import als, association, block_multiply
from hiersql.backends.spark.cluster import Cluster
from hiersql.backends.spark.driver import check_driver_memory
from hiersql.backends.spark.matrix import DistributedMatrix
from hiersql.data.dataset import Data, sample_rows
from hiersql.datasets.source import DataSource
from hiersql.datasets.user_sample import UserSample
from hiersql.models.base import Fitted, Model, TrainedModel, get_sql_export
from hiersql.models.baselines.popular import Popular, PopularityScorer
from hiersql.models.baselines.repeat import Repeat
from hiersql.models.ensembles.blend import Blend
from hiersql.models.factorization.als import ALS
from hiersql.models.live import LIVE_MODEL_SEED, fit_once, select_live_model
from hiersql.models.neighborhood.association import Association
from hiersql.models.neighborhood.ease import EASE
from hiersql.models.neighborhood.item_knn import ItemKNN
from hiersql.models.neighborhood.rp3beta import RP3beta
from hiersql.models.neighborhood.weights import CooccurrenceModel
from hiersql.recommender import Recommender
from hiersql.utils.logging import logger


def has_distributed_fit(model: Model) -> bool:
    """Return whether `model` has a distributed fit. Subclasses have none, since they may override `fit`."""
    return type(model) in _FIT_FUNCTIONS


def fit_on_cluster(matrix: DistributedMatrix, model: Model, seed: int) -> TrainedModel:
    with matrix.interactions.cluster.open_scope() as cluster:
        scorer = _FIT_FUNCTIONS[type(model)](cluster, matrix, model, seed)
    return TrainedModel(model, scorer, matrix.popularity)


def create_recommender(
    matrix: DistributedMatrix, trained: TrainedModel, load_on_driver: Callable[[], Data]
) -> Recommender:
    """Like `Recommender.from_dataset`. `load_on_driver` returns R, for a live model without a distributed fit."""
    live_model = select_live_model(trained, partial(fit_live_model_on_cluster, matrix, load_on_driver))
    is_live = get_sql_export(trained.scorer).is_live
    reference_time = None if is_live else matrix.reference_time
    return Recommender(trained, matrix.title_keys, matrix.user_counts, live_model, reference_time)


def fit_live_model_on_cluster(
    matrix: DistributedMatrix, load_on_driver: Callable[[], Data], config: Model
) -> TrainedModel:
    def fit_model() -> TrainedModel:
        if has_distributed_fit(config):
            return fit_on_cluster(matrix, config, LIVE_MODEL_SEED)
        announce_driver_fit(matrix, config)
        return config.train(load_on_driver(), LIVE_MODEL_SEED)

    return fit_once(matrix, config, fit_model)


def is_fitted_on_sample(model: Model, matrix: DistributedMatrix) -> TypeGuard[Blend]:
    return _count_driver_ratings(model, matrix.entry_count) < matrix.entry_count


def fit_on_sample(source: DataSource, matrix: DistributedMatrix, model: Blend, seed: int) -> TrainedModel:
    """Like `Model.train`, but the driver fetches only the users that `model.max_ratings` selects."""
    announce_driver_fit(matrix, model)
    rated_keys = np.concatenate(
        list(matrix.interactions.cluster.collect(matrix.map_partitions(lambda data: data.user_keys)))
    )
    with source.read() as db:
        user_keys = source.read_user_keys(db)
    user_keys = user_keys[np.isin(user_keys, rated_keys)]
    random = np.random.default_rng(seed)
    rows = sample_rows(
        len(user_keys), _count_driver_ratings(model, matrix.entry_count) / matrix.entry_count, random
    )
    sample = matrix.read_partition(UserSample(source, user_keys[rows]), matrix.title_keys).train
    scorer = model.fit_sample(sample.drop_empty_rows(), len(user_keys), random, seed)
    return TrainedModel(model, scorer, matrix.popularity)


def check_driver_fit(model: Model, rating_count: int) -> None:
    """Raise if the ratings that `model` needs, of `rating_count` in R, do not fit in the driver's memory."""
    rating_count = _count_driver_ratings(model, rating_count)
    check_driver_memory(rating_count, f"Fitting {model.name} to {rating_count:,} ratings")


def announce_driver_fit(matrix: DistributedMatrix, model: Model) -> None:
    """Run `check_driver_fit`, and warn if all of R will be collected on the driver."""
    check_driver_fit(model, matrix.entry_count)
    if not is_fitted_on_sample(model, matrix):
        logger.warning(
            f"{model.name} needs one machine, so it is fitted on the driver, to all {matrix.entry_count:,} ratings. "
            "It is scored on the cluster."
        )


def _count_driver_ratings(model: Model, rating_count: int) -> int:
    # A subclass may override `fit`.
    return min(model.max_ratings or rating_count, rating_count) if type(model) is Blend else rating_count


def _fit_popular(cluster: Cluster, matrix: DistributedMatrix, model: Popular, seed: int) -> Fitted:
    scorers = cluster.collect(matrix.map_partitions(lambda data: model.fit(data, seed)))
    return PopularityScorer(
        sum((scorer.user_counts for scorer in scorers), np.zeros_like(matrix.user_counts))
    )


def _fit_repeat(cluster: Cluster, matrix: DistributedMatrix, model: Repeat, seed: int) -> Fitted:
    # The fit does not depend on the ratings, so any partition gives the same scorer.
    return cluster.collect_first(matrix.map_partitions(lambda data: model.fit(data, seed)))


def _fit_cooccurrence(
    cluster: Cluster, matrix: DistributedMatrix, model: CooccurrenceModel, seed: int
) -> Fitted:
    return model.create_scorer(block_multiply.compute_neighbors(cluster, matrix, model))


def _fit_ease(cluster: Cluster, matrix: DistributedMatrix, model: EASE, seed: int) -> Fitted:
    title_indices = model.select_titles(matrix.capped_popularity)
    logger.info(
        f"ease sums its Gram matrix of {len(title_indices):,} titles on the cluster, and inverts it on the driver."
    )
    return model.fit_from_gram(
        block_multiply.compute_gram_matrix(cluster, matrix, title_indices),
        title_indices,
        (matrix.user_count, len(matrix.title_keys)),
    )


_FIT_FUNCTIONS: dict[type[Model], Callable[[Cluster, DistributedMatrix, Any, int], Fitted]] = {
    Popular: _fit_popular,
    Repeat: _fit_repeat,
    ItemKNN: _fit_cooccurrence,
    RP3beta: _fit_cooccurrence,
    EASE: _fit_ease,
    ALS: als.fit_als,
    Association: association.fit_association,
}
