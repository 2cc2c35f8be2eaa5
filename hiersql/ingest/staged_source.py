"""The request to stage a source, and the description of the staged result."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

from hiersql.db import Sql
from hiersql.ingest.options import RatingScale, ReadOptions
from hiersql.ingest.roles import Roles
from hiersql.ingest.table import BadRow, SourceTable

_DERIVED_ROLES = {
    "watched": ("portion",),
    "rating": ("portion", "event"),
    "status": ("portion",),
    "cancellation": ("portion",),
}
# The stored role that each order role fills. A line total is stored as a unit price.
_STORED_ORDER_ROLES = {role: role for role in ("basket", "quantity", "price", "status")} | {
    "revenue": "price",
    "cancellation": "status",
}


@dataclass(frozen=True)
class StagingRequest:
    """What to read from a source. The field names are stored as JSON."""

    roles: Roles
    options: ReadOptions
    keep_others: bool = False  # also stage the columns without a role
    event: str | None = None  # the event kind of rows that have none
    anonymous: bool = False  # count rows without a user as anonymous instead of rejecting them
    item_duration: str | None = None  # the column of the items table to use if the source has no duration
    has_inferred_roles: bool = False  # `roles` has the result of `infer_log_roles` already


@dataclass
class InferredFormats:
    """Formats inferred from a source, which resolve ambiguities in later ones. The field names are stored as JSON."""

    portion_scale: float | None = None
    date_order: str | None = None
    rating_scale: RatingScale | None = None
    min_rating: float | None = None
    anonymous_users: tuple[str, ...] | None = None

    @staticmethod
    def from_loads(loads: list[dict[str, Any]]) -> InferredFormats:
        """Return the latest formats of `loads`, which are rows of `_hiersql.loads` from oldest to newest."""
        formats = InferredFormats()
        for load in loads:
            values = (load[format_field.name] for format_field in fields(InferredFormats))
            arguments: list[Any] = [tuple(value) if isinstance(value, list) else value for value in values]
            formats.update(InferredFormats(*arguments))
        return formats

    def update(self, other: InferredFormats) -> None:
        """Copy the fields that are set in `other`."""
        self.portion_scale = other.portion_scale or self.portion_scale
        self.date_order = other.date_order or self.date_order
        if other.min_rating is not None:
            self.rating_scale, self.min_rating = other.rating_scale, other.min_rating
        if other.anonymous_users is not None:
            self.anonymous_users = other.anonymous_users


@dataclass(frozen=True)
class ExtraColumn:
    """A source column that is kept under its source name."""

    name: str
    index: int
    type: str

    @property
    def staged_column(self) -> Sql:
        return Sql(f"c{self.index}")


@dataclass
class StagedSource:
    table: SourceTable
    column_index_by_role: dict[str, int]
    extra_columns: list[ExtraColumn]
    roles: Roles
    formats: InferredFormats = field(default_factory=InferredFormats)
    status_counts: Counter[str] = field(default_factory=Counter)
    bad_rows: list[BadRow] = field(default_factory=list)
    cancelled_count: int = 0  # the rows that their order status gave the portion 0

    @property
    def has_portions(self) -> bool:
        return "portion" in self.column_index_by_role or "watched" in self.column_index_by_role

    @property
    def filled_roles(self) -> list[str]:
        """The roles that `staged` has values of, including those derived from other roles."""
        roles = self.column_index_by_role
        return list(
            dict.fromkeys([*roles, *(name for role in roles for name in _DERIVED_ROLES.get(role, ()))])
        )

    @property
    def order_roles(self) -> list[str]:
        """The roles among basket, quantity, price and status that the source stores."""
        roles = self.column_index_by_role if self.roles.stores_orders else ()
        return [_STORED_ORDER_ROLES[role] for role in roles if role in _STORED_ORDER_ROLES]

    @property
    def are_all_rows_valid(self) -> bool:
        return self.status_counts["loaded"] == self.status_counts.total()

    def get_column_name(self, role: str) -> str:
        return self.table.names[self.column_index_by_role[role]]
