"""Matrix factorisation by stochastic gradient descent."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels.jit import jit_kernel
from hiersql.kernels.sparse import CSRView, expand_indptr, to_csr_view, to_unsigned, with_values
from hiersql.models.base import Model, SearchSpace
from hiersql.models.factorization.factors import (
    MAX_FACTORS,
    SEARCHED_FACTORS,
    check_factor_memory,
    initialize_vectors,
)
from hiersql.models.factorization.least_squares import (
    FAST_MATH,
    LeastSquaresScorer,
    NormalEquations,
    diagonalize_gram,
    make_normal_equations,
)
from hiersql.models.regularization import estimate_matrix_noise_level
from hiersql.utils.logging import show_progress


class FunkSVD(Model):
    """score(u, i) = p_u · q_i, minimising Σ (p_u · q_i - r)² + λ (Σ‖p‖² + Σ‖q‖²) (Funk, 2006).

    The sum is over the ratings, and over sampled pairs without one, for which r is 0. A history is folded in
    by minimising the expectation of that sum exactly.
    """

    name = "funk_svd"
    family = "factorization"

    factors: int = Field(64, ge=1, le=MAX_FACTORS, description="The number of latent factors.")
    regularization: float | None = Field(
        None,
        ge=1e-4,
        le=1e6,
        description="The L2 regularisation strength λ. By default half the noise level of R.",
    )
    negatives: int = Field(5, ge=1, le=100, description="The number of negative samples per rating.")
    epochs: int = Field(15, ge=1, le=1000, description="The number of passes over the ratings.")
    learning_rate: float = Field(
        0.05, gt=0, le=10, description="The initial learning rate, which decays linearly to 0."
    )

    def get_search_space(self, data: Data) -> SearchSpace:
        return super().get_search_space(data) | {"factors": SEARCHED_FACTORS}

    def fit(self, data: Data, seed: int) -> FunkSVDScorer:
        check_factor_memory(data, self.factors, copies=2)
        # SGD runs on ratings with a root mean square of 1, so that one learning rate suits every aggregation.
        scale = (
            float(np.sqrt(np.square(data.ratings.data).mean(dtype=np.float64))) if data.ratings.nnz else 1.0
        )
        ratings = to_csr_view(data.ratings / scale)
        rated_titles = to_unsigned(np.flatnonzero(data.popularity))
        sampling_rate = self.negatives / max(len(rated_titles), 1)
        regularization = self.regularization or estimate_matrix_noise_level(data.ratings) / 2

        rng = np.random.default_rng(seed)
        title_vectors = initialize_vectors(data.popularity > 0, self.factors, rng)
        user_vectors = np.zeros((len(data), self.factors), np.float32)
        # A vector's λ is divided among its expected updates in one epoch.
        user_updates, title_updates = self._estimate_update_counts(data.ratings, sampling_rate)
        users = FactorMatrix(user_vectors, regularization / scale / user_updates)
        titles = FactorMatrix(title_vectors, regularization / scale / title_updates)
        with show_progress("Fitting funk_svd", self.epochs) as advance:
            for epoch in range(self.epochs):
                learning_rate = np.float32(self.learning_rate * (1 - epoch / self.epochs))
                rng_state = np.uint64(rng.integers(2**63))
                user_order = rng.permutation(len(data))
                _train_epoch(
                    ratings, user_order, rated_titles, self.negatives, learning_rate, rng_state, users, titles
                )
                advance(1)
        title_vectors *= scale**0.5
        eigenvalues = diagonalize_gram(title_vectors)
        return FunkSVDScorer(title_vectors, eigenvalues, sampling_rate, regularization).with_users(data)

    def _estimate_update_counts(self, ratings: csr_array, sampling_rate: float) -> list[np.ndarray]:
        """Return the expected SGD updates per epoch of each user and of each title, at least 1."""
        lengths = np.diff(ratings.indptr)
        title_count = ratings.shape[1]
        user_updates = lengths * (1 + self.negatives - sampling_rate * lengths)
        # A title is not a negative for any rating of a user who rated it.
        excluded_counts = np.bincount(ratings.indices, np.repeat(lengths, lengths), title_count)
        positive_counts = np.bincount(ratings.indices, minlength=title_count)
        title_updates = positive_counts + sampling_rate * (ratings.nnz - excluded_counts)
        return [np.maximum(updates, 1).astype(np.float32) for updates in (user_updates, title_updates)]


@dataclass(frozen=True)
class FunkSVDScorer(LeastSquaresScorer):
    """For each of a user's ratings, every unrated title is sampled `negative_sampling_rate` times on average."""

    negative_sampling_rate: float
    regularization: float

    def build_equations(self, ratings: csr_array, held_out_count: int) -> NormalEquations:
        background_weights = self.negative_sampling_rate * (np.diff(ratings.indptr) - held_out_count)
        weights = with_values(ratings, 1 - background_weights[expand_indptr(ratings.indptr)])
        return make_normal_equations(weights, ratings.data, background_weights, self.regularization)


class FactorMatrix(NamedTuple):
    """The vectors of the users or of the titles, and each vector's L2 penalty per update."""

    vectors: np.ndarray
    penalties: np.ndarray


@jit_kernel(fastmath=FAST_MATH)
def _train_epoch(
    ratings: CSRView,
    user_order: np.ndarray,
    rated_titles: np.ndarray,
    negative_count: int,
    learning_rate: np.float32,
    rng_state: np.uint64,
    users: FactorMatrix,
    titles: FactorMatrix,
) -> None:
    last_user_by_title = np.full(len(titles.vectors), -1, np.int64)
    for user in user_order:
        start, stop = ratings.indptr[user], ratings.indptr[user + 1]
        for entry in range(start, stop):
            last_user_by_title[ratings.indices[entry]] = user
        for entry in range(start, stop):
            _update_pair(
                users, np.uint32(user), titles, ratings.indices[entry], ratings.data[entry], learning_rate
            )
            for _ in range(negative_count):
                # Knuth's linear congruential generator, whose high bits select a title.
                rng_state = rng_state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
                high_bits = rng_state >> np.uint64(32)
                negative = rated_titles[(high_bits * np.uint64(len(rated_titles))) >> np.uint64(32)]
                if last_user_by_title[negative] != user:
                    _update_pair(users, np.uint32(user), titles, negative, np.float32(0), learning_rate)


@jit_kernel(fastmath=FAST_MATH, inline="always")
def _update_pair(
    users: FactorMatrix,
    user: int,
    titles: FactorMatrix,
    title: int,
    rating: np.float32,
    learning_rate: np.float32,
) -> None:
    """Apply one SGD step, damped so that neither a large rating nor a large λ can make it overshoot."""
    p, q = users.vectors, titles.vectors
    one = np.float32(1)
    error = rating
    squared_norms = np.float32(0)
    for f in range(p.shape[1]):
        error -= p[user, f] * q[title, f]
        squared_norms += p[user, f] * p[user, f] + q[title, f] * q[title, f]
    step = learning_rate * error / (one + learning_rate * (squared_norms + abs(error)))
    user_decay = one / (one + learning_rate * users.penalties[user])
    title_decay = one / (one + learning_rate * titles.penalties[title])
    for f in range(p.shape[1]):
        old_p, old_q = p[user, f], q[title, f]
        p[user, f], q[title, f] = user_decay * (old_p + step * old_q), title_decay * (old_q + step * old_p)
