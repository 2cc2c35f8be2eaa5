"""Removal of the formula guard from the fields of delimited text, in SQL."""

from collections.abc import Iterable

from hiersql.db import Sql, quote_identifier, quote_literal
from hiersql.db.session import render_statement
from hiersql.utils.formula_guard import FORMULA_PATTERN, NUMBER_PATTERN


def unguard_relation(relation: Sql, text_columns: Iterable[str]) -> Sql:
    patterns = {
        "formula_pattern": quote_literal(FORMULA_PATTERN),
        "number_pattern": quote_literal(NUMBER_PATTERN),
    }
    fields = ", ".join(
        f"{render_statement('sources/unguard_field', field=column, **patterns)} AS {column}"
        for column in map(quote_identifier, text_columns)
    )
    return Sql(f"(SELECT * REPLACE ({fields}) FROM {relation})") if fields else relation
