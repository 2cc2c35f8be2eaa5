"""Runs a request of the fixture, for the release that writes it and for the version under test."""

import json
from decimal import Decimal


def run_sql(client, query):
    """Return the result of `query` in a plain DuckDB client."""
    cursor = client.execute(query)
    return to_result([column[0] for column in cursor.description], cursor.fetchall())


def run_python(warehouse, arguments):
    """Return the result of `Warehouse.recommend(**arguments)`."""
    frame = warehouse.recommend(**arguments)
    return to_result(frame.columns, frame.rows())


def to_result(columns, rows):
    """Return columns and rows with JSON types only."""
    text = json.dumps(rows, default=lambda value: float(value) if isinstance(value, Decimal) else str(value))
    return {"columns": columns, "rows": json.loads(text)}
