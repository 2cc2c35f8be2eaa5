"""Evaluating a rule on the training data alone, through whichever views and macros it reads the logs."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from typing import Any

import polars as pl

from hiersql.db import Session, Sql, quote_identifier, quote_literal, quote_timestamp, render_statement
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.interface import format_option

_NO_REQUESTS = pl.DataFrame(schema={"user_key": pl.Int32, "request_time": pl.Datetime})
_NO_HIDDEN_TITLES = pl.DataFrame(schema={"user_key": pl.Int32, "title_key": pl.Int32})
# The part of a view's stored statement up to the end of its name.
_VIEW_HEADER = re.compile(r'CREATE VIEW (?:"[^"]*"|[^\s"(])+')


@dataclass(frozen=True, eq=False)
class TrainingBounds:
    """Which part of the logs is training data."""

    as_of: datetime | None = None  # the cutoff
    # user_key and request_time, if each history has its own end. Only a rule on user_id reads past the cutoff.
    requests: pl.DataFrame | None = None
    # user_key and title_key. The title is null where each of the user's titles is hidden in turn.
    hidden_titles: pl.DataFrame | None = None


class TrainingViews:
    """Creates the catalogs of `training_views.sql` on first use: one for rules on user_id, and one for the others."""

    def __init__(self, db: Session, target: str, bounds: TrainingBounds) -> None:
        self._db = db
        self._target = target
        self._bounds = bounds
        self._catalogs: set[Sql] = set()
        self._view_numbers = count(1)

    def restrict_query(self, query: str, is_per_user: bool) -> Sql:
        """Return the relation of `query` on the training data."""
        rows = Sql(f"query({quote_literal(query)})")
        dependencies = _list_dependencies(self._db, query)
        if not any(dependency["reads_log"] for dependency in dependencies):
            return rows
        catalog = self._open_catalog(is_per_user)
        for dependency in dependencies:
            if statement := dependency["view_definition"]:
                definition = _VIEW_HEADER.sub("", statement, count=1)
                self._create_view(catalog, dependency["schema_name"], dependency["name"], definition)
        view = self._create_view(
            catalog, "main", f"hiersql_rule_{next(self._view_numbers)}", f"AS FROM {rows}"
        )
        if is_per_user:
            self._check_leave_one_out(view)
        return view

    def close(self) -> None:
        for catalog in self._catalogs:
            self._db.execute("training_views/detach_catalog", catalog=catalog)

    def _open_catalog(self, is_per_user: bool) -> Sql:
        db, bounds = self._db, self._bounds
        catalog = Sql("hiersql_user_training" if is_per_user else "hiersql_training")
        if catalog not in self._catalogs:
            self._catalogs.add(catalog)
            db.execute(
                "training_views/create_catalog",
                catalog=catalog,
                search_path=quote_literal(db.fetch_value("training_views/get_search_path")),
                target=self._target,
                is_per_user=is_per_user,
                as_of=bounds.as_of,
                requests=_NO_REQUESTS if bounds.requests is None else bounds.requests,
                hidden_titles=_NO_HIDDEN_TITLES if bounds.hidden_titles is None else bounds.hidden_titles,
            )
            columns = db.fetch_rows("sources/describe", relation=Sql("_hiersql.interactions"))
            has_returns = any(column["name"] == "returns" for column in columns)
            db.execute(
                "training_views/create_logs",
                catalog=catalog,
                as_of=quote_timestamp(bounds.as_of),
                replace_clause=render_statement("training_views/undo_later_returns")
                if has_returns
                else Sql(""),
            )
        return catalog

    def _create_view(self, catalog: Sql, schema: str, name: str, definition: str) -> Sql:
        names = {"catalog": catalog, "schema": quote_identifier(schema), "name": quote_identifier(name)}
        self._db.execute("training_views/create_view", definition=Sql(definition), **names)
        return Sql(".".join(names.values()))

    def _check_leave_one_out(self, view: Sql) -> None:
        """Raise if `view` reads histories that leave-one-out changes for every list."""
        hidden_titles = self._bounds.hidden_titles
        if hidden_titles is None or not hidden_titles["title_key"].has_nulls():
            return
        tables = self._db.fetch_rows("rules/list_scanned_tables", query=f"FROM {view}")
        if any(table["name"] in ("_hiersql.hidden_items", None) for table in tables):
            raise InvalidArgumentError(
                "It has a column user_id and reads the interactions, so under leave-one-out it would see the hidden "
                f"title. Pass {format_option('protocol', 'replay')}, or without times "
                f"{format_option('protocol', 'holdout')}."
            )


@contextmanager
def open_training_views(db: Session, target: str, bounds: TrainingBounds) -> Iterator[TrainingViews | None]:
    """Yield None if all data is training data."""
    if bounds.as_of is None and bounds.hidden_titles is None:
        yield None
        return
    with closing(TrainingViews(db, target, bounds)) as views:
        yield views


def may_read_logs(db: Session, query: str) -> bool:
    """Return whether `query` may read the interactions or the campaigns' logs."""
    return any(dependency["reads_log"] for dependency in _list_dependencies(db, query))


def _list_dependencies(db: Session, query: str) -> list[dict[str, Any]]:
    return db.fetch_rows("training_views/list_dependencies", query=query)
