"""Item-based nearest neighbours."""

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.models.base import SearchSpace
from hiersql.models.neighborhood.similarity import (
    CosineNorms,
    Neighbors,
    binarize_weights,
    compute_row_norms,
    compute_top_k_product,
)
from hiersql.models.neighborhood.symmetric_similarity import compute_symmetric_top_k
from hiersql.models.neighborhood.weights import CooccurrenceModel, NeighborModel, WeightMatrix


class CosineModel(NeighborModel):
    """A k-nearest-neighbour model with the similarity a · b / (‖a‖ ‖b‖ + shrink)."""

    weighting: bool = Field(
        True, description="Whether neighbours are weighted by similarity, rather than uniformly."
    )
    shrink: float = Field(0.0, ge=0, description="The shrinkage term, added to the cosine's denominator.")

    def get_search_space(self, data: Data) -> SearchSpace:
        return super().get_search_space(data) | {"shrink": (0, 3, 10, 30, 100, 300)}


class ItemKNN(CosineModel, CooccurrenceModel):
    """score(u, i) = Σ w(j, i) · R[u, j] over the titles j of u that have i among their k neighbours.

    Similarity is the cosine between columns of R (Zindulka, 2023).
    """

    name = "item_knn"

    def find_neighbors(
        self, sources: csr_array, candidates: csr_array, transitions: csr_array, self_columns: np.ndarray
    ) -> Neighbors:
        if candidates is sources:
            return compute_symmetric_top_k(sources, transitions, self.k, self.shrink)
        norms = CosineNorms(compute_row_norms(sources), compute_row_norms(candidates), self.shrink)
        return compute_top_k_product(sources, transitions, self.k, self_columns, norms)

    def create_scorer(self, weights: csr_array) -> WeightMatrix:
        return super().create_scorer(weights if self.weighting else binarize_weights(weights))
