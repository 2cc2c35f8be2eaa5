"""Association rules between pairs of titles that share baskets."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from hiersql.data.dataset import Data
from hiersql.data.long_rows import cap_rows
from hiersql.kernels.sparse import expand_indptr
from hiersql.models.base import SearchSpace
from hiersql.models.neighborhood.pair_mining import MinedPairs, mine_pairs
from hiersql.models.neighborhood.weights import NeighborModel, WeightMatrix, WeightsExport
from hiersql.models.sql_export import Tables
from hiersql.ranking.scores import SparseProductScores
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger


class Association(NeighborModel):
    """score(u, i) = Σ w(j, i) · R[u, j] over the titles j of a cart or history that have i among their k rules.

    w(j, i) = (n(j, i) - e(j, i)) / ((n(j) + 20)^0.75 · (n(i) + 20)^0.25) · lift^segment_weight

    n counts baskets. e is the count that the two titles would share by chance, given the sizes of their baskets, so
    a bestseller gets no weight for being in every large basket. `lift` is n / e of the two items' segments, which
    pools the evidence for products that come in many brands and sizes.
    """

    name = "association"
    completes_carts = True
    family = "association"

    min_baskets: int = Field(
        3, ge=1, le=2**31 - 1, description="The minimum number of baskets with both titles."
    )
    segment_weight: float = Field(
        0.75,
        ge=0,
        le=4,
        description="The exponent of the lift between two items' segments. 0 ignores hierarchies.",
    )

    def fit(self, data: Data, seed: int) -> AssociationScorer:
        baskets = self.get_baskets(data)
        pairs = mine_pairs(baskets, self.k, self.min_baskets, self.find_segments(data), self.segment_weight)
        return self.create_scorer(pairs, int(np.count_nonzero(np.diff(baskets.indptr))))

    def get_baskets(self, data: Data) -> csr_array:
        return cap_rows(data.baskets)

    def find_segments(self, data: Data) -> np.ndarray | None:
        return _find_item_segments(data) if self.segment_weight else None

    def create_scorer(self, pairs: MinedPairs, total_count: int) -> AssociationScorer:
        if not pairs.weights.nnz:
            logger.warning(
                f"association found no two titles that share min_baskets={self.min_baskets} baskets, and more than "
                "by chance. A basket is an order, or else one user's interactions at one time. Lower min_baskets, "
                f"or load the orders' ids with {format_option('columns', {'basket': 'NAME'})}."
            )
        return AssociationScorer(
            pairs.weights,
            self.half_life,
            pair_counts=pairs.pair_counts,
            basket_counts=pairs.basket_counts,
            total_count=total_count,
        )

    def get_search_space(self, data: Data) -> SearchSpace:
        space = super().get_search_space(data) | {"min_baskets": (1, 2, 3, 5, 10, 30)}
        if _find_item_segments(data) is not None:
            space["segment_weight"] = (0, 0.25, 0.5, 0.75, 1)
        return space

    def get_optional_inputs(self) -> set[str]:
        return super().get_optional_inputs() | ({"hierarchy"} if self.segment_weight else set())


def _find_item_segments(data: Data) -> np.ndarray | None:
    """Return each item's segment index in the finest level that has it in at most one, or None without such a level.

    An item outside that level gets a segment of its own. Segments have enough baskets to need no pooling.
    """
    if (data.title_keys < 0).any():
        return None
    title_count = len(data.title_keys)
    levels = [
        members
        for members in data.groups.values()
        if np.diff(members.indptr).max() == 1
        and 2 * members.nnz >= title_count
        and members.shape[1] < members.nnz
    ]
    if not levels:
        return None
    members = max(levels, key=lambda level: level.shape[1])
    segments = members.shape[1] + np.arange(title_count, dtype=np.int32)
    segments[expand_indptr(members.indptr)] = members.indices
    return segments


class AssociationExport(WeightsExport):
    """Adds the counts of the view `association_rules`."""

    def to_tables(self, scorer: Any, title_keys: np.ndarray) -> Tables:
        rows, columns = expand_indptr(scorer.weights.indptr), scorer.weights.indices
        tables = super().to_tables(scorer, title_keys)
        counts = {name: tables["weights"][name] for name in ("source_key", "rank", "title_key")} | {
            "pair_count": scorer.pair_counts,
            "source_count": scorer.basket_counts[rows],
            "title_count": scorer.basket_counts[columns],
            "total_count": np.full(len(rows), scorer.total_count, np.int32),
        }
        return tables | {"pair_counts": counts}


@dataclass(frozen=True, kw_only=True)
class AssociationScorer(WeightMatrix):
    sql_export: ClassVar = AssociationExport()

    pair_counts: np.ndarray  # by entry of `weights`, the number of baskets with both titles
    basket_counts: np.ndarray  # by title
    total_count: int

    def scores(self, data: Data) -> SparseProductScores:
        """The same as the base class. `get_sql_export` takes the export of the class that defines this method."""
        return super().scores(data)
