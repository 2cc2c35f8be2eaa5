"""Reading a given test set, whose ratings, returns, statuses and placeholder users are read as in the stored log."""

import json
from dataclasses import replace

import polars as pl

from hiersql.db import Session
from hiersql.ingest.options import Columns, ReadOptions, Source
from hiersql.ingest.ratings import DISLIKE_EVENT, has_ignored_ratings
from hiersql.ingest.reader import read_table
from hiersql.ingest.staged_source import InferredFormats

_OPTIONAL_ROLES = ("portion", "event", "rating", "basket", "quantity", "status", "cancellation")


def read_test_set(db: Session, source: Source, columns: Columns, options: ReadOptions) -> pl.DataFrame:
    """Return the columns user, item, portion and event."""
    loads = db.fetch_rows("loads/list_interaction_loads")
    formats = replace(InferredFormats.from_loads(loads), portion_scale=None)
    has_rating_options = options.min_rating is not None or options.rating_scale is not None
    if formats.min_rating is None and not has_rating_options and any(map(has_ignored_ratings, loads)):
        columns = {"rating": "", **columns}
    if any(json.loads(load["columns"]).get("status") == "" for load in loads):
        columns = {"status": "", **columns}
    rows = read_table(source, ("user", "item"), _OPTIONAL_ROLES, columns, options, db=db, formats=formats)
    schema = {"portion": pl.Float64, "event": pl.String, "basket": pl.String, "quantity": pl.Float64}
    test_rows = pl.concat([rows, pl.DataFrame(schema=schema)], how="diagonal_relaxed")
    return db.fetch_frame("test_sets/read_net_rows", test_rows=test_rows, dislike_event=DISLIKE_EVENT)
