"""The demographic baseline: popularity within the user's group."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
from pydantic import Field, field_validator
from scipy.sparse import csr_array, vstack

from hiersql.data.dataset import Data, LeaveOneOutBatch
from hiersql.kernels.sparse import with_values
from hiersql.models.base import USER_KEYS, USER_ROWS, Fitted
from hiersql.models.baselines.popular import Popular
from hiersql.ranking.scores import GroupScores
from hiersql.utils.errors import InvalidArgumentError, NotFoundError, make_unknown_name_error
from hiersql.utils.interface import format_option
from hiersql.utils.logging import logger

_SEX_OR_AGE = re.compile(r"(^|[\W_])(sex|gender|age)($|[\W_])", re.IGNORECASE)
# A column with at most this many distinct values is categorical.
_MAX_CATEGORY_COUNT = 12


class Demographic(Popular):
    """score(u, i) = the number of users in u's group with a rating of i (Khristenko, 2020).

    A group is the users with equal values in `columns`. A small or unknown group gets the counts of all users.
    """

    name = "demographic"

    columns: str | None = Field(
        None,
        description="The user columns that define a group, joined by `+`. "
        "By default sex and age where present, else low-cardinality columns.",
    )
    bands: int = Field(
        5, ge=1, le=100, description="The number of quantile bins for a numeric or date column."
    )
    min_users: int = Field(
        50, ge=1, description="The minimum group size. Smaller groups use global popularity."
    )

    @field_validator("columns", mode="before")
    @classmethod
    def _join_columns(cls, columns: Any) -> Any:
        return "+".join(columns) if isinstance(columns, list | tuple) else columns

    def get_optional_inputs(self) -> set[str]:
        return super().get_optional_inputs() | {"users"}

    def fit(self, data: Data, seed: int) -> DemographicScorer:
        users = data.user_columns
        if not users.width:
            raise NotFoundError(
                "demographic needs user columns, and there are none. "
                f"Load a users table with {format_option('users', 'FILE')}."
            )
        bin_edges = {name: self._compute_bin_edges(users[name]) for name in self._select_columns(users)}
        user_labels = compute_group_labels(users, bin_edges)
        group_sizes = user_labels.drop_nulls().value_counts()
        large_groups = group_sizes.filter(pl.col("count") >= self.min_users)["group"].sort()
        if large_groups.is_empty():
            logger.info(
                f"No group by {' and '.join(bin_edges)} has min_users={self.min_users} users: "
                "demographic equals popular."
            )
        group_labels = [None, *large_groups]
        group_indices = _get_group_indices(user_labels, group_labels)

        ratings = self.get_counted_ratings(data)
        binary_ratings = with_values(ratings, np.ones(ratings.nnz, np.float32))
        memberships = csr_array(
            (np.ones(len(data), np.float32), (group_indices, np.arange(len(data)))),
            shape=(len(group_labels), len(data)),
        )
        global_counts = csr_array(binary_ratings.sum(axis=0)[None, :])
        group_counts = vstack([global_counts, memberships[1:] @ binary_ratings], "csr")

        is_sole_user = (np.bincount(group_indices)[group_indices] == 1) & (group_indices > 0)
        sole_user_keys = np.zeros(len(group_labels), np.int32)
        sole_user_keys[group_indices[is_sole_user]] = data.user_keys[is_sole_user]
        return DemographicScorer(bin_edges, group_labels, group_counts, sole_user_keys)

    def _select_columns(self, users: pl.DataFrame) -> list[str]:
        valid_names = [name for name, dtype in users.schema.items() if not dtype.is_nested()]
        if self.columns is None:
            return self._select_default_columns(users, valid_names)
        # A column's name may itself contain `+`.
        names = [self.columns] if self.columns in valid_names else self.columns.split("+")
        if missing := [name for name in names if name not in valid_names]:
            raise make_unknown_name_error("user column", missing[0], valid_names)
        return names

    def _select_default_columns(self, users: pl.DataFrame, valid_names: list[str]) -> list[str]:
        cardinalities = {}
        for name in valid_names:
            labels = compute_group_labels(users, {name: self._compute_bin_edges(users[name])})
            cardinalities[name] = labels.drop_nulls().n_unique()
        if sex_and_age := [name for name in valid_names if _SEX_OR_AGE.search(name) and cardinalities[name]]:
            return sex_and_age
        categorical = [name for name in valid_names if 1 < cardinalities[name] <= _MAX_CATEGORY_COUNT]
        if not categorical:
            raise InvalidArgumentError(
                f"demographic found no sex or age column, and no user column with 2 to {_MAX_CATEGORY_COUNT} values. "
                f"Pass {format_option('set', {'columns': 'A+B'})}, choosing from: {', '.join(valid_names[:20])}."
            )
        categorical.sort(key=lambda name: cardinalities[name])
        # Each added column splits every group. Stop before the mean group size falls below 2 * min_users.
        labeled_user_count = compute_group_labels(users, dict.fromkeys(categorical)).count()
        group_counts = np.cumprod([float(cardinalities[name]) for name in categorical])
        has_large_groups = group_counts * 2 * self.min_users <= labeled_user_count
        return categorical[: max(1, has_large_groups.sum())]

    def _compute_bin_edges(self, column: pl.Series) -> np.ndarray | None:
        """Return the inner edges of up to `bands` quantile bins, or None if `column` is categorical."""
        numbers = _to_numbers(column).drop_nulls()
        # A minority of values such as `unknown` does not make a numeric column categorical.
        if numbers.n_unique() <= max(self.bands, _MAX_CATEGORY_COUNT) or len(numbers) < 0.5 * column.count():
            return None
        return np.unique(np.quantile(numbers.to_numpy(), np.arange(1, self.bands) / self.bands))


@dataclass(frozen=True)
class DemographicScorer(Fitted):
    """A label and a row of counts per group. Row 0 is for all users, and has no label.

    A group of one user holds that user's attributes and history, so `sole_user_keys` has their key, else 0.
    """

    bin_edges: dict[str, np.ndarray | None]
    group_labels: list[str | None] = field(metadata=USER_ROWS)
    group_counts: csr_array = field(metadata=USER_ROWS)
    # None if the scorer was trained in format 1.
    sole_user_keys: np.ndarray | None = field(metadata=USER_KEYS)

    def scores(self, data: Data) -> GroupScores:
        if missing := [name for name in self.bin_edges if name not in data.user_columns]:
            raise NotFoundError(f"The users table no longer has the column {missing[0]!r}. Train again.")
        user_labels = compute_group_labels(data.user_columns, self.bin_edges)
        return GroupScores(self.group_counts, _get_group_indices(user_labels, self.group_labels))

    def score_leave_one_out(self, batch: LeaveOneOutBatch) -> GroupScores:
        return GroupScores(self.group_counts, self.scores(batch.data).group_indices[batch.row_indices])


def compute_group_labels(users: pl.DataFrame, bin_edges: dict[str, np.ndarray | None]) -> pl.Series:
    """Return each user's group label as JSON text, or null if all the columns of `bin_edges` are null."""
    categories = pl.DataFrame(
        {
            str(index): _to_categories(users[name], edges)
            for index, (name, edges) in enumerate(bin_edges.items())
        }
    )
    has_value = pl.any_horizontal(pl.all().is_not_null())
    label = pl.struct(pl.all()).struct.json_encode()
    return categories.select(group=pl.when(has_value).then(label)).to_series()


def _to_categories(column: pl.Series, bin_edges: np.ndarray | None) -> pl.Series:
    """Return each value's bin index, or the value as text if `bin_edges` is None."""
    if bin_edges is None:
        return column.cast(pl.String)
    numbers = _to_numbers(column)
    return pl.Series(np.searchsorted(bin_edges, numbers.to_numpy())).set(numbers.is_null(), None)


def _to_numbers(column: pl.Series) -> pl.Series:
    """Cast `column` to Float64. A value that is not a finite number, a date or a time becomes null."""
    castable = column.to_physical() if column.dtype.is_temporal() else column.cast(pl.String)
    numbers = castable.cast(pl.Float64, strict=False)
    return numbers.set(~numbers.is_finite().fill_null(True), None)


def _get_group_indices(user_labels: pl.Series, group_labels: list[str | None]) -> np.ndarray:
    """Return the index of each user's label in `group_labels`, or 0 if it is null or absent."""
    index_by_label = {label: index for index, label in enumerate(group_labels) if label is not None}
    return user_labels.replace_strict(index_by_label, default=0, return_dtype=pl.Int32).to_numpy()
