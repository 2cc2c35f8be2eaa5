"""Reading files, frames and queries into tables. Every command reads its input through this package."""

from hiersql.ingest.options import ReadOptions, Source
from hiersql.ingest.reader import read_ids, read_table

__all__ = ["ReadOptions", "Source", "read_ids", "read_table"]
