"""The formula guard of CSV output, and its inverse.

Text that a spreadsheet would evaluate gets one leading apostrophe. So does such text after any number of
apostrophes (`'=x` becomes `''=x`), so that no two texts have the same guarded form. `'tis` and `-5` stay as they are.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

# Python, polars and DuckDB all evaluate these patterns, and differ on \s and \d.
_WHITESPACE = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
FORMULA_PATTERN = f"^'*([{_WHITESPACE}]*[-=+@]|[\t\r])"
NUMBER_PATTERN = r"^'*[+-]?[0-9]+(\.[0-9]+)?\z"


def guard_column(texts: pl.Series) -> pl.Series:
    needs_guard = texts.str.contains(FORMULA_PATTERN) & ~texts.str.contains(NUMBER_PATTERN)
    return ("'" + texts).zip_with(needs_guard, texts).alias(texts.name) if needs_guard.any() else texts


def guard_text(text: str) -> str:
    return "'" + text if _needs_guard(text) else text


def unguard_text(text: str) -> str:
    """Invert `guard_text`. `hiersql.ingest.guarded_text` does the same in SQL."""
    return text.removeprefix("'") if _needs_guard(text) else text


def _needs_guard(text: str) -> bool:
    return bool(re.match(FORMULA_PATTERN, text)) and not re.match(NUMBER_PATTERN, text)
