"""RP3beta: item-item weights from a random walk on the user-title graph."""

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.kernels.sparse import expand_indptr, with_values
from hiersql.models.base import SearchSpace
from hiersql.models.neighborhood.similarity import Neighbors, compute_top_k_product
from hiersql.models.neighborhood.weights import CooccurrenceModel


class RP3beta(CooccurrenceModel):
    """W[j, i] = Σ over users v of (R[v, j] / column sum of j) ^ alpha · (R[v, i] / row sum of v) ^ alpha.

    The diagonal is 0, each row keeps its k largest weights, and score(u, ·) = R[u] · W. The paper's beta is the
    ranking parameter `beta` (Paudel, Christoffel, Newell and Bernstein, 2016).
    """

    name = "rp3beta"

    alpha: float = Field(1.0, ge=0, le=3, description="The exponent of the transition probabilities.")

    def get_search_space(self, data: Data) -> SearchSpace:
        return super().get_search_space(data) | {"alpha": (0.3, 0.5, 0.65, 0.8, 1, 1.2, 1.5)}

    def get_transition_matrix(self, ratings: csr_array) -> csr_array:
        return self._compute_transition_weights(ratings)

    def find_neighbors(
        self, sources: csr_array, candidates: csr_array, transitions: csr_array, self_columns: np.ndarray
    ) -> Neighbors:
        return compute_top_k_product(
            self._compute_transition_weights(sources), transitions, self.k, self_columns
        )

    def _compute_transition_weights(self, matrix: csr_array) -> csr_array:
        """Normalise each row of `matrix` to sum 1, and raise the entries to the power `alpha`."""
        rows = expand_indptr(matrix.indptr)
        probabilities = matrix.data / np.bincount(rows, matrix.data)[rows]
        return with_values(matrix, (probabilities**self.alpha).astype(np.float32))
