"""The state and helpers that all methods of `Warehouse` share."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hiersql.backends.base import Backend
from hiersql.db import Store

if TYPE_CHECKING:
    import polars as pl

    from hiersql.ingest.options import Columns


class BaseWarehouse:
    store: Store
    backend: Backend

    @property
    def path(self) -> Path:
        """The absolute path of the file."""
        return self.store.path

    def _read_user_ids(
        self, users: Any, columns: Columns | None, read_options: dict[str, Any]
    ) -> list[str] | None:
        """Return the ids of a list, file, query or frame, or None if `users` is None."""
        from hiersql.ingest import ReadOptions, read_ids

        options = ReadOptions(**read_options)
        if users is None:
            return None
        # Only a query needs the warehouse, and opening it is a quarter of a small call's time.
        with self.store.read() if isinstance(users, str) else nullcontext() as db:
            return read_ids(users, "user", columns, options, db)


def create_frame(rows: list[Any], schema: dict[str, Any]) -> pl.DataFrame:
    import polars as pl

    return pl.DataFrame(rows, schema, orient="row")
