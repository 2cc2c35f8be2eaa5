"""Distributed `als`, with the initial vectors, sweeps and conjugate-gradient steps of `ALS.fit`.

User vectors stay in their partitions. Title vectors are broadcast, and are solved for in blocks of titles.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import batched, pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack

from hiersql.backends.spark.block_multiply import compute_block_boundaries
from hiersql.backends.spark.cluster import Cluster, shuffle_by_group, wrap_task
from hiersql.backends.spark.matrix import DistributedMatrix
from hiersql.data.dataset import Data
from hiersql.models.factorization.als import ALS, ALSScorer, build_confidence_equations
from hiersql.models.factorization.factors import initialize_vectors
from hiersql.models.factorization.least_squares import diagonalize_gram, run_conjugate_gradient
from hiersql.models.regularization import estimate_noise_level
from hiersql.utils.memory import check_available_memory

# A sweep's user vectors derive from those of the previous sweep, so the lineage and its persisted RDDs grow.
# After this many sweeps they are released, and the next sweep solves for the users from zero in _RESTART_STEPS.
_MAX_LINEAGE_SWEEPS = 20
_RESTART_STEPS = 50


class UserRows(NamedTuple):
    """Some rows of R, with their users' vectors."""

    min_user_key: int  # orders the partitions, so that sums do not depend on the shuffle
    ratings: csr_array
    vectors: np.ndarray


class _Sweep(NamedTuple):
    scorer: ALSScorer
    rotation: np.ndarray  # from the basis of the previous sweep's user vectors to that of `scorer`


def fit_als(cluster: Cluster, matrix: DistributedMatrix, model: ALS, seed: int) -> ALSScorer:
    """Return the scorer without user vectors."""

    def initialize_users(data: Data) -> UserRows:
        min_user_key = int(data.user_keys.min(initial=np.iinfo(np.int32).max))
        return UserRows(min_user_key, data.ratings, np.zeros((len(data), model.factors), np.float32))

    initial_users = cluster.persist(matrix.map_partitions(initialize_users))
    regularization = model.regularization or _estimate_regularization(initial_users, matrix, model)
    boundaries = compute_block_boundaries(
        matrix.user_counts, cluster.max_partition_rows, cluster.context.defaultParallelism
    )
    title_vectors = initialize_vectors(matrix.popularity > 0, model.factors, np.random.default_rng(seed))
    for sweeps in batched(range(model.sweeps), _MAX_LINEAGE_SWEEPS, strict=False):
        users = initial_users
        with cluster.open_scope() as scope:
            for sweep in sweeps:
                is_restart = sweep > 0 and sweep == sweeps[0]
                user_steps = _RESTART_STEPS if is_restart else model.steps
                rotation = np.eye(model.factors, dtype=np.float32)
                eigenvalues = diagonalize_gram(title_vectors, rotation)
                scorer = ALSScorer(title_vectors, eigenvalues, model.alpha, regularization)
                get_sweep = scope.broadcast(_Sweep(scorer, rotation))
                users = scope.persist(_solve_users(users, get_sweep, user_steps))
                title_blocks = _solve_titles(users, get_sweep, boundaries, model.steps)
                title_vectors = np.concatenate(list(scope.collect(title_blocks)))
    return ALSScorer(title_vectors, diagonalize_gram(title_vectors), model.alpha, regularization)


def add_user_vectors(cluster: Cluster, matrix: DistributedMatrix, scorer: ALSScorer) -> ALSScorer:
    """Return `scorer` with every user's vector, folded in on the cluster."""
    check_available_memory(
        8 * matrix.user_count * len(scorer.gram_eigenvalues),
        f"{matrix.user_count:,} user vectors",
        "Set fewer factors.",
    )
    get_scorer = cluster.broadcast(scorer)
    results = cluster.collect(
        matrix.map_partitions(lambda data: (data.user_keys, get_scorer().fold_in(data)))
    )
    user_keys, user_vectors = map(np.concatenate, zip(*results, strict=True))
    return replace(scorer, user_keys=user_keys, user_vectors=user_vectors)


def _estimate_regularization(users: Any, matrix: DistributedMatrix, model: ALS) -> float:
    def sum_squared_confidences(rows: UserRows) -> float:
        return np.square(model.compute_confidences(rows.ratings).data).sum(dtype=float)

    sum_of_squares = users.map(wrap_task(sum_squared_confidences)).sum()
    rated_title_count = int(np.count_nonzero(matrix.user_counts))
    return model.get_regularization(
        estimate_noise_level(sum_of_squares, matrix.user_count, rated_title_count)
    )


def _solve_users(users: Any, get_sweep: Callable[[], _Sweep], steps: int) -> Any:
    """Return an RDD of `UserRows`: `users` after the sweep's rotation and `steps` conjugate-gradient steps."""

    def solve_partition(rows: UserRows) -> UserRows:
        scorer, rotation = get_sweep()
        vectors = rows.vectors @ rotation
        equations = build_confidence_equations(rows.ratings, scorer.alpha, scorer.regularization)
        run_conjugate_gradient(equations, scorer.title_vectors, scorer.gram_eigenvalues, vectors, steps)
        return rows._replace(vectors=vectors)

    return users.map(wrap_task(solve_partition))


def _solve_titles(users: Any, get_sweep: Callable[[], _Sweep], boundaries: np.ndarray, steps: int) -> Any:
    """Return an RDD of each block's title vectors after `steps` conjugate-gradient steps, in the basis of `users`."""

    def split_by_block(rows: UserRows) -> Iterator[tuple[int, tuple[UserRows, np.ndarray]]]:
        # Stacked, the partitions' triangular factors have the same Gram matrix as all the user vectors.
        triangular_factor = np.linalg.qr(rows.vectors, mode="r")
        ratings_by_title = rows.ratings.tocsc()
        for block_index, (start, stop) in enumerate(pairwise(boundaries)):
            ratings = ratings_by_title[:, start:stop].tocsr()
            row_indices = np.flatnonzero(np.diff(ratings.indptr))
            block_rows = UserRows(rows.min_user_key, ratings[row_indices], rows.vectors[row_indices])
            yield block_index, (block_rows, triangular_factor)

    def solve_block(block_index: int, fragments: list[tuple[UserRows, np.ndarray]]) -> np.ndarray:
        scorer = get_sweep().scorer
        fragments.sort(key=lambda fragment: fragment[0].min_user_key)
        block_rows, triangular_factors = zip(*fragments, strict=True)
        ratings = vstack([rows.ratings for rows in block_rows]).T.tocsr()
        user_vectors = np.concatenate([rows.vectors for rows in block_rows])
        rotation = np.eye(len(scorer.gram_eigenvalues), dtype=np.float32)
        eigenvalues = diagonalize_gram(np.concatenate(triangular_factors), user_vectors, rotation)
        vectors = scorer.title_vectors[boundaries[block_index] : boundaries[block_index + 1]] @ rotation
        equations = build_confidence_equations(ratings, scorer.alpha, scorer.regularization)
        run_conjugate_gradient(equations, user_vectors, eigenvalues, vectors, steps)
        # The signs of eigenvectors may differ between executors.
        return vectors @ rotation.T

    return shuffle_by_group(users.flatMap(wrap_task(split_by_block)), len(boundaries) - 1, solve_block)
