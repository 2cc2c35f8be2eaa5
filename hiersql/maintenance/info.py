"""A summary of a warehouse's contents. It imports no heavy library, so that `hiersql info` starts quickly."""

from typing import Any

from hiersql.db import Sql, Store
from hiersql.utils.interface import format_command
from hiersql.utils.logging import logger

INFO_COLUMNS = {"part": str, "name": str, "count": int, "stale": bool, "details": str}

# After compaction a user's interactions are in one row group. Each additional one slows the serving macros.
_MAX_ROW_GROUPS_PER_USER = 4
_MAX_UNUSED_BYTES = 64 << 20


def get_info_rows(store: Store) -> list[tuple[Any, ...]]:
    """Return rows of `INFO_COLUMNS`, and warn if the file would benefit from compaction."""
    with store.read() as db:
        rows = db.fetch_rows("maintenance/get_info")
        table_name = "user_counts" if db.fetch_value("external/get_location") else "interactions"
        layout = db.fetch_rows("maintenance/get_layout", table=Sql(f"_hiersql.{table_name}"))[0]
    size_bytes = store.path.stat().st_size
    if layout["row_groups_per_user"] > _MAX_ROW_GROUPS_PER_USER:
        logger.warning(
            f"Appends have spread a user's history over {layout['row_groups_per_user']:.0f} row groups, "
            f"which slows recommendations in SQL. Run {format_command('compact')}."
        )
    elif layout["unused_bytes"] > max(_MAX_UNUSED_BYTES, size_bytes / 2):
        logger.warning(
            f"{layout['unused_bytes'] / 1e6:,.0f} MB of the file are unused. Run {format_command('compact')}."
        )
    file_row = (
        "file",
        store.path.name,
        None,
        None,
        f"{size_bytes / 1e6:,.1f} MB, format {layout['format_version']}",
    )
    return [file_row, *(tuple(row[name] for name in INFO_COLUMNS) for row in rows)]
