"""The file of a warehouse without data. Copying its views and macros is much faster than creating them."""

from collections.abc import Callable
from pathlib import Path

import duckdb

from hiersql.db import format
from hiersql.utils import disk_cache

# For a process that cannot write the disk cache.
_content_by_key: dict[str, bytes] = {}


def write_empty_warehouse(path: Path, create_file: Callable[[Path], None]) -> None:
    """Write the cached file to `path`. On a cache miss, `create_file(path)` writes it."""
    key = disk_cache.compute_key("warehouse", [duckdb.__version__, *format.list_schema_inputs()])
    if content := _content_by_key.get(key) or disk_cache.read_entry(key):
        path.write_bytes(content)
    else:
        create_file(path)
        content = path.read_bytes()
        disk_cache.write_entry(key, content)
    _content_by_key[key] = content
