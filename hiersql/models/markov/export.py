"""The tables from which SQL computes the scores of `markov`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hiersql.data.key_index import get_indices
from hiersql.kernels.sparse import expand_indptr
from hiersql.models.sql_export import SqlExport, TableReader, Tables

if TYPE_CHECKING:
    from hiersql.models.markov.scorer import MarkovScorer

# In the order of the activations.
_WEIGHT_COLUMNS = ("primary_weight", "secondary_weight", "walk_weight")


class MarkovExport(SqlExport):
    """The edges are stored only as rows. The priors and the memberships are small, and stay fields as well."""

    scorer_type = "markov"
    table_fields = ("edge_titles", "edge_weights")
    is_live = True

    def to_tables(self, scorer: MarkovScorer, title_keys: np.ndarray) -> Tables:
        memberships = scorer.memberships
        return {
            "markov_edges": {
                "source_index": expand_indptr(scorer.edge_indptr),
                "title_key": title_keys[scorer.edge_titles],
                **dict(zip(_WEIGHT_COLUMNS, scorer.edge_weights, strict=True)),
            },
            "markov_memberships": {
                "title_key": title_keys[expand_indptr(memberships.indptr)],
                "source_index": len(title_keys) + memberships.indices,
                "segment_key": scorer.segment_keys[memberships.indices],
                "membership": memberships.data,
                "segment_share": scorer.segment_shares[memberships.indices],
            },
        }

    def from_tables(
        self, read_table: TableReader, title_keys: np.ndarray, user_keys: np.ndarray
    ) -> dict[str, Any]:
        table = read_table("markov_edges")
        titles = get_indices(title_keys, table["title_key"].to_numpy()).astype(np.int32)
        # The stable sort takes linear time on rows that are read in the order of their insertion.
        order = np.argsort(table["source_index"].to_numpy().astype(np.int64) << 32 | titles, kind="stable")
        weights = np.stack([table[column].to_numpy()[order] for column in _WEIGHT_COLUMNS])
        return {"edge_titles": titles[order], "edge_weights": weights}

    def get_shared_scores(self, scorer: MarkovScorer) -> np.ndarray:
        return scorer.priors
