"""The peers' side of each job. Each function loads its inputs and returns the function that is timed."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array, csr_matrix

from benchmarks.peers import cases
from benchmarks.peers.cases import Inputs

TimedFunction = Callable[[], Any]
THREADS = int(os.environ["OMP_NUM_THREADS"])
_BATCH_ENTRIES = 10_000_000


def prepare_item_knn_fit(inputs: Inputs, peer: str) -> TimedFunction:
    ratings, k = csr_matrix(inputs.load_matrix("ratings")), cases.SMALL_K

    def fit_by_product() -> csr_matrix:
        columns = _scale_columns(ratings, 1 / _compute_row_norms(ratings.T))
        return _multiply_top_k(peer, columns.T.tocsr(), columns, k + 1)

    def fit_implicit() -> csr_matrix:
        from implicit.nearest_neighbours import CosineRecommender

        model = CosineRecommender(K=k + 1, num_threads=THREADS)
        model.fit(ratings, show_progress=False)
        return model.similarity

    def fit_irspack() -> csr_matrix:
        from irspack import CosineKNNRecommender

        return CosineKNNRecommender(ratings, normalize=True, top_k=k + 1, n_threads=THREADS).learn().W

    return {"implicit": fit_implicit, "irspack": fit_irspack}.get(peer, fit_by_product)


def prepare_item_knn_loo(inputs: Inputs, peer: str) -> TimedFunction:
    test, weights = (
        csr_matrix(inputs.load_split(inputs.case.item_knn_users)[1]),
        _load_weights(inputs, "weights_small_k"),
    )

    def run_job() -> np.ndarray:
        ranks = [
            _compute_hidden_ranks(_rank_with_similaripy(histories, weights, histories, cases.N), hidden)
            for histories, hidden in _iterate_leave_one_out(test)
        ]
        return np.mean(np.concatenate(ranks) <= cases.N)

    return run_job


def prepare_user_knn_loo(inputs: Inputs, peer: str) -> TimedFunction:
    return _prepare_user_knn(inputs, peer, inputs.case.user_knn_users, [cases.LARGE_K], [0], [cases.N])


def prepare_user_knn_grid(inputs: Inputs, peer: str) -> TimedFunction:
    return _prepare_user_knn(
        inputs, peer, inputs.case.grid_users, cases.GRID_KS, cases.GRID_BETAS, cases.GRID_NS
    )


def prepare_item_knn_lists(inputs: Inputs, peer: str) -> TimedFunction:
    ratings, weights = csr_matrix(inputs.load_matrix("ratings")), _load_weights(inputs, "weights_large_k")
    if peer == "similaripy":
        return lambda: _rank_with_similaripy(ratings, weights, ratings, cases.N)
    from implicit.nearest_neighbours import ItemItemRecommender, NearestNeighboursScorer

    model, float64_ratings = ItemItemRecommender(num_threads=THREADS), ratings.astype(np.float64)
    model.similarity = weights.astype(np.float64)
    model.scorer = NearestNeighboursScorer(model.similarity)
    return lambda: model.recommend(np.arange(ratings.shape[0]), float64_ratings, cases.N)[1]


def prepare_factor_lists(inputs: Inputs, peer: str) -> TimedFunction:
    from implicit.cpu.als import AlternatingLeastSquares

    ratings = csr_matrix(inputs.load_matrix("ratings"))
    model = AlternatingLeastSquares(cases.FACTORS, num_threads=THREADS)
    model.user_factors, model.item_factors = inputs.load_vectors()
    return lambda: model.recommend(np.arange(ratings.shape[0]), ratings, cases.N)[1]


def prepare_als_fit(inputs: Inputs, peer: str) -> TimedFunction:
    """Both minimise the same loss as hiersql. A peer's name ends in its conjugate-gradient steps."""
    ratings, steps = csr_matrix(inputs.load_matrix("train")), int(peer.split()[1])

    def fit_irspack() -> tuple[np.ndarray, np.ndarray]:
        from irspack import IALSRecommender

        model = IALSRecommender(
            ratings * cases.ALPHA,
            n_components=cases.FACTORS,
            alpha0=1.0,
            reg=cases.REGULARIZATION,
            nu=0.0,
            loss_type="ORIGINAL",
            max_cg_steps=steps,
            train_epochs=cases.SWEEPS,
            n_threads=THREADS,
        ).learn()
        return model.get_user_embedding(), model.get_item_embedding()

    def fit_implicit() -> tuple[np.ndarray, np.ndarray]:
        from implicit.cpu.als import AlternatingLeastSquares
        from threadpoolctl import threadpool_limits

        confidences = ratings * cases.ALPHA
        confidences.data += 1
        with threadpool_limits(1, "blas"):  # as implicit advises
            model = AlternatingLeastSquares(
                cases.FACTORS,
                cases.REGULARIZATION,
                iterations=cases.SWEEPS,
                num_threads=THREADS,
                random_state=0,
            )
            model.cg_steps = steps
            model.fit(confidences, show_progress=False)
        return model.user_factors, model.item_factors

    return fit_irspack if peer.startswith("irspack") else fit_implicit


def _prepare_user_knn(
    inputs: Inputs,
    peer: str,
    test_user_count: int,
    ks: Sequence[int],
    betas: Sequence[float],
    ns: Sequence[int],
) -> TimedFunction:
    """`peer` finds the neighbours once. similaripy scores, because only it can exclude seen titles."""
    train, test = map(csr_matrix, inputs.load_split(test_user_count))

    def run_job() -> np.ndarray:
        find_neighbors, popularity = (
            _build_neighbor_search(peer, train, max(ks)),
            np.asarray(train.sum(axis=0)).ravel(),
        )
        penalised = [
            _scale_columns(train, np.where(popularity, popularity, 1) ** -beta) if beta else train
            for beta in betas
        ]
        ranks = []
        for histories, hidden in _iterate_leave_one_out(test):
            neighbors_by_k = _truncate_neighbors(find_neighbors(histories), ks)
            ranks.append(
                [
                    [
                        _compute_hidden_ranks(
                            _rank_with_similaripy(truncated, ratings, histories, max(ns)), hidden
                        )
                        for ratings in penalised
                    ]
                    for truncated in neighbors_by_k
                ]
            )
        return np.mean(np.concatenate(ranks, axis=2)[:, :, None] <= np.array(ns)[:, None], axis=3)

    return run_job


def _build_neighbor_search(peer: str, train: csr_matrix, k: int) -> Callable[[csr_matrix], csr_matrix]:
    # The norm of a history scales all its scores equally, so it does not affect the ranking.
    if peer != "scikit-learn":
        title_users = _scale_columns(train.T.tocsr(), 1 / _compute_row_norms(train))
        return lambda histories: _multiply_top_k(peer, histories, title_users, k)
    from sklearn.neighbors import NearestNeighbors

    index = NearestNeighbors(n_neighbors=min(k, train.shape[0]), metric="cosine", n_jobs=THREADS).fit(train)

    def find_neighbors(histories: csr_matrix) -> csr_matrix:
        graph = index.kneighbors_graph(histories, mode="distance")
        graph.data = 1 - graph.data
        return graph

    return find_neighbors


def _multiply_top_k(peer: str, left: csr_matrix, right: csr_matrix, k: int) -> csr_matrix:
    """Return the k largest entries in each row of the product."""
    if peer == "similaripy":
        return _rank_with_similaripy(left, right, None, k)
    from sparse_dot_topn import sp_matmul_topn

    return sp_matmul_topn(left, right, k, n_threads=THREADS)


def _rank_with_similaripy(left: csr_matrix, right: csr_matrix, seen: csr_matrix | None, n: int) -> csr_matrix:
    from similaripy import dot_product

    return dot_product(
        left, right, n, filter_cols=seen, verbose=False, format_output="csr", num_threads=THREADS
    )


def _iterate_leave_one_out(test: csr_matrix) -> Iterator[tuple[csr_matrix, np.ndarray]]:
    """Yield batches of histories with one title hidden in each, and the hidden titles."""
    lengths = np.diff(test.indptr)
    users = np.repeat(np.arange(len(lengths)), lengths)
    batch = np.cumsum(lengths[users]) // _BATCH_ENTRIES
    for start, stop in pairwise([0, *np.flatnonzero(np.diff(batch)) + 1, len(users)]):
        histories = test[users[start:stop]]
        histories.data[histories.indptr[:-1] + np.arange(start, stop) - test.indptr[users[start:stop]]] = 0
        histories.eliminate_zeros()
        yield histories, test.indices[start:stop]


def _compute_hidden_ranks(lists: csr_array, hidden: np.ndarray) -> np.ndarray:
    """Return each hidden title's rank in its row, or infinity."""
    rows = np.repeat(np.arange(len(hidden)), np.diff(lists.indptr))
    hits, hidden_scores = (
        (lists.indices == hidden[rows]) & (lists.data > 0),
        np.zeros(len(hidden), np.float32),
    )
    hidden_scores[rows[hits]] = lists.data[hits]
    return np.where(
        hidden_scores > 0,
        1 + np.bincount(rows[lists.data > hidden_scores[rows]], minlength=len(hidden)),
        np.inf,
    )


def _truncate_neighbors(neighbors: csr_matrix, ks: Sequence[int]) -> Iterator[csr_matrix]:
    """Yield the k nearest neighbours for each k of the ascending `ks`."""
    if len(ks) > 1:
        filled = np.arange(ks[-1]) < np.diff(neighbors.indptr)[:, None]
        weights, users = np.zeros(filled.shape, np.float32), np.zeros(filled.shape, np.int32)
        weights[filled], users[filled] = neighbors.data, neighbors.indices
        order = np.argsort(-weights, axis=1)
        for k in ks[:-1]:
            top_entries = (
                np.take_along_axis(array, order[:, :k], axis=1).ravel() for array in (weights, users)
            )
            truncated = csr_matrix((*top_entries, np.arange(len(order) + 1) * k), neighbors.shape)
            truncated.eliminate_zeros()
            yield truncated
    yield neighbors


def _load_weights(inputs: Inputs, name: str) -> csr_matrix:
    return csr_matrix(inputs.load_matrix(name)).sorted_indices()


def _compute_row_norms(rows: csr_matrix) -> np.ndarray:
    return np.maximum(np.sqrt(rows.power(2) @ np.ones(rows.shape[1], np.float32)), 1e-30)


def _scale_columns(matrix: csr_matrix, factors: np.ndarray) -> csr_matrix:
    scaled = matrix.data * factors.astype(np.float32)[matrix.indices]
    return csr_matrix((scaled, matrix.indices, matrix.indptr), matrix.shape)
