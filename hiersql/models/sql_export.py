"""The interface by which a scorer exports itself to the tables that the SQL macros read."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import polars as pl

# Columns by name, for each table of the schema `_hiersql`.
type Tables = dict[str, dict[str, np.ndarray]]
type TableReader = Callable[[str], pl.DataFrame]


class SqlExport:
    """The base class exports nothing: SQL then serves each user's precomputed candidates."""

    # Names the scorer's SQL template, and is stored with the recommender.
    scorer_type = "lists"
    # The scorer's fields that are stored in tables, and not with its other fields.
    table_fields: tuple[str, ...] = ()
    # Whether SQL computes the scores exactly from any history. If not, it reads per-user state that Python stored.
    is_live = False
    # Whether one title of a history raises the scores of others. If so, a new title does too, through its segments.
    # The scorer's template sets the same variable.
    relates_titles = True
    # Whether the scorer holds nothing by title, so that it also scores the titles that were added after training.
    scores_added_titles = False

    def specialize(self, scorer: Any) -> SqlExport:
        """Return the export of `scorer`, if that depends on more than its implementation of `scores`."""
        return self

    def to_tables(self, scorer: Any, title_keys: np.ndarray) -> Tables:
        """Return the tables that hold `table_fields`. `title_keys` maps title indices to keys."""
        return {}

    def from_tables(
        self, read_table: TableReader, title_keys: np.ndarray, user_keys: np.ndarray
    ) -> dict[str, Any]:
        """Return the values of `table_fields` by name: the inverse of `to_tables`."""
        return {}

    def get_shared_scores(self, scorer: Any) -> np.ndarray | None:
        """Return each title's score if it is the same for all users."""
        return None


STORED_LISTS = SqlExport()
