"""Alternating least squares for implicit feedback."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels.simd import allocate_aligned, pad_to_simd_width
from hiersql.kernels.sparse import with_values
from hiersql.models.base import Model, SearchSpace
from hiersql.models.factorization.factors import (
    MAX_FACTORS,
    SEARCHED_FACTORS,
    check_factor_memory,
    initialize_vectors,
)
from hiersql.models.factorization.least_squares import (
    LeastSquaresScorer,
    NormalEquations,
    diagonalize_gram,
    make_normal_equations,
    run_conjugate_gradient,
)
from hiersql.models.regularization import estimate_matrix_noise_level
from hiersql.utils import parallel
from hiersql.utils.logging import show_progress


class ALS(Model):
    """score(u, i) = x_u · y_i, minimising Σ (1 + alpha · R[u, i]) (p - x_u · y_i)² + λ (Σ‖x‖² + Σ‖y‖²).

    The sum is over all pairs, and p is 1 where there is a rating, else 0 (Hu, Koren and Volinsky, 2008). Each
    least-squares problem gets `steps` conjugate-gradient steps (Takács, Pilászy and Tikk, 2011).
    """

    name = "als"
    family = "factorization"

    factors: int = Field(64, ge=1, le=MAX_FACTORS, description="The number of latent factors.")
    alpha: float = Field(
        1.0, ge=0, le=10_000, description="The confidence scale: a rating r has the confidence 1 + alpha · r."
    )
    regularization: float | None = Field(
        None,
        ge=1e-4,
        le=1e6,
        description="The L2 regularisation strength λ. By default half the noise level of the confidences.",
    )
    sweeps: int = Field(
        10, ge=1, le=1000, description="The number of ALS iterations, each over all users and all titles."
    )
    steps: int = Field(
        1, ge=1, le=100, description="The number of conjugate-gradient steps per vector and iteration."
    )

    def get_search_space(self, data: Data) -> SearchSpace:
        return super().get_search_space(data) | {"factors": SEARCHED_FACTORS, "alpha": (0.3, 1, 3, 10, 30)}

    def fit(self, data: Data, seed: int) -> ALSScorer:
        check_factor_memory(data, self.factors, copies=2)
        regularization = self.regularization or self.get_regularization(
            estimate_matrix_noise_level(self.compute_confidences(data.ratings))
        )
        prepared: list[Any] = parallel.run_parallel(
            lambda: build_confidence_equations(data.ratings.T.tocsr(), self.alpha, regularization),
            lambda: pad_to_simd_width(
                initialize_vectors(data.popularity > 0, self.factors, np.random.default_rng(seed))
            ),
            lambda: build_confidence_equations(data.ratings, self.alpha, regularization),
        )
        title_equations, padded_titles, user_equations = prepared
        padded_users = allocate_aligned(len(data), padded_titles.shape[1])
        # Views without the SIMD padding.
        user_vectors = padded_users[:, : self.factors]
        title_vectors = padded_titles[:, : self.factors]
        with show_progress("Fitting als", self.sweeps) as advance:
            for _ in range(self.sweeps):
                eigenvalues = diagonalize_gram(title_vectors, user_vectors)
                run_conjugate_gradient(user_equations, padded_titles, eigenvalues, padded_users, self.steps)
                eigenvalues = diagonalize_gram(user_vectors, title_vectors)
                run_conjugate_gradient(title_equations, padded_users, eigenvalues, padded_titles, self.steps)
                advance(1)
        title_vectors = np.ascontiguousarray(title_vectors)
        eigenvalues = diagonalize_gram(title_vectors)
        return ALSScorer(title_vectors, eigenvalues, self.alpha, regularization).with_users(data)

    def compute_confidences(self, ratings: csr_array) -> csr_array:
        return with_values(ratings, 1 + self.alpha * ratings.data)

    def get_regularization(self, noise_level: float) -> float:
        """Return `regularization`, or its default for confidences with this `noise_level`."""
        return self.regularization or noise_level / 2


@dataclass(frozen=True)
class ALSScorer(LeastSquaresScorer):
    alpha: float
    regularization: float

    def build_equations(self, ratings: csr_array, held_out_count: int) -> NormalEquations:
        return build_confidence_equations(ratings, self.alpha, self.regularization)


def build_confidence_equations(ratings: csr_array, alpha: float, regularization: float) -> NormalEquations:
    """Every pair has the background confidence 1, so a rating adds only alpha · r to its weight."""
    excess_confidences = alpha * ratings.data
    return make_normal_equations(
        with_values(ratings, excess_confidences),
        1 + excess_confidences,
        np.ones(ratings.shape[0]),
        regularization,
    )
