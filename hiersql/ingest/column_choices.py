"""The roles of each table of a load, with the caller's explicit columns and those of earlier loads."""

import json

from hiersql.db import Session, Sql
from hiersql.ingest import ratings
from hiersql.ingest.options import Columns
from hiersql.ingest.roles import Roles, get_header_signature
from hiersql.ingest.staged_source import StagedSource
from hiersql.utils.errors import make_unknown_name_error
from hiersql.utils.logging import logger

_ROLES_BY_PART = {
    "interactions": Roles(
        ("user", "item"),
        (
            *("portion", "time", "event", "label", "quantity", "watched", "duration", "rating"),
            *("basket", "price", "revenue", "status", "cancellation"),
        ),
    ),
    "items": Roles(("item",), ("label",)),
    "users": Roles(("user",)),
}


class ColumnChoices:
    """The argument `columns` of one load of the tables `parts`, and which of its keys a source has matched."""

    def __init__(self, db: Session, parts: list[str], columns: Columns) -> None:
        _validate_column_keys(columns)
        self.db = db
        self.parts = parts
        self.columns = columns
        self._unmatched_column_keys = {key for key, column in columns.items() if column not in (None, "")}
        self._source_column_names: set[str] = set()
        self._logged_descriptions: set[str] = set()

    def mark_all_matched(self) -> None:
        """Accept every key, since a source that was skipped as unchanged may have had its column."""
        self._unmatched_column_keys.clear()

    def check_all_matched(self) -> None:
        if self._unmatched_column_keys:
            key = min(self._unmatched_column_keys)
            raise make_unknown_name_error(
                f"column for the {key}:", str(self.columns[key]), self._source_column_names
            )

    def resolve_roles(self, part: str) -> Roles:
        """Return the roles of `part`. The key `items.item` overrides `item`, which applies to any source it matches."""
        unqualified_columns = {
            role: column
            for role, column in self.columns.items()
            if "." not in role and (not str(column).isdecimal() or part == self._find_positional_part(role))
        }
        qualified_columns = {
            key.partition(".")[2]: column
            for key, column in self.columns.items()
            if key.startswith(f"{part}.")
        }
        columns_by_header = {
            row["header"]: json.loads(row["columns"])
            for row in self.db.fetch_rows("loads/list_column_choices", part=part)
        }
        return Roles(
            _ROLES_BY_PART[part].required,
            _ROLES_BY_PART[part].optional,
            given=unqualified_columns | qualified_columns,
            lenient=True,
            earlier=columns_by_header,
            part=part if len(self.parts) > 1 else None,
        )

    def _find_positional_part(self, role: str) -> str | None:
        """Return the one part to which a position for `role` applies, since a position would match any source."""
        parts = ("items", "interactions") if role == "label" else _ROLES_BY_PART
        return next((part for part in parts if part in self.parts and role in _ROLES_BY_PART[part].all), None)

    def find_item_duration_column(self, roles: Roles) -> str | None:
        columns = self.db.fetch_rows("sources/describe", relation=Sql("_hiersql.item_attributes"))
        names = [column["name"] for column in columns]
        if "duration" not in roles.given:
            indices = roles.find_candidate_columns("duration", names)
            return names[indices[0]] if len(indices) == 1 else None
        if roles.get_position("duration") or (index := roles.find_explicit_column("duration", names)) is None:
            return None
        self._unmatched_column_keys -= {"duration", "interactions.duration"}
        return names[index]

    def log_column_roles(self, part: str, staged: StagedSource, roles: Roles) -> None:
        """Log each distinct assignment of roles once, and mark the keys of `columns` that the source matches."""
        names = staged.table.names
        self._source_column_names.update(filter(None, names))
        for role in roles.all:
            if roles.find_explicit_column(role, names) is not None:
                self._unmatched_column_keys -= {role, f"{part}.{role}"}
        description = ", ".join(
            f"{role} = {staged.get_column_name(role)}" for role in staged.column_index_by_role
        )
        used_indices = staged.column_index_by_role.values()
        unused_names = [name for index, name in enumerate(names) if name and index not in used_indices]
        if unused_names and part == "interactions":
            description += f"; not used: {', '.join(unused_names[:12])}"
        if staged.formats.portion_scale not in (None, 1):
            description += f"; portions run from 0 to {staged.formats.portion_scale:g}"
        if staged.formats.date_order:
            description += f"; dates are {staged.formats.date_order}"
        if staged.formats.min_rating is not None:
            description += (
                f"; {ratings.describe_ratings(staged.formats.rating_scale, staged.formats.min_rating)}"
            )
        elif staged.roles.is_disabled("rating") and ratings.has_rating_name(get_header_signature(names)):
            description += "; every rating counts as a view"
        if description not in self._logged_descriptions:
            self._logged_descriptions.add(description)
            logger.info(f"Read {part} from {staged.table.name}: {description}.")


def _validate_column_keys(columns: Columns) -> None:
    """Raise unless each key of `columns` is ROLE or PART.ROLE."""
    all_roles = {role for roles in _ROLES_BY_PART.values() for role in roles.all}
    for key in columns:
        part, dot, role = key.rpartition(".")
        if dot and part not in _ROLES_BY_PART:
            raise make_unknown_name_error("table", part, _ROLES_BY_PART)
        valid_roles = _ROLES_BY_PART[part].all if dot else all_roles
        if role not in valid_roles:
            raise make_unknown_name_error("role", role, valid_roles)
