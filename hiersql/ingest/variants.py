"""Variants in an items table: rows that leave the columns of their product empty, since another row has them."""

import re

from hiersql.db import Session, Sql
from hiersql.ingest.roles import normalize_column_name
from hiersql.ingest.staged_source import StagedSource
from hiersql.utils.logging import format_count, logger

_VALID_ROWS = Sql("(FROM staged WHERE row_status IS NULL)")
_VARIANT_ROWS = Sql("(FROM staged WHERE rowid IN (SELECT row_index FROM variants))")


def attach_variants(db: Session, staged: StagedSource) -> None:
    """Fill the columns that every variant leaves empty from its product's row."""
    if not (variant_count := _find_variants(db, staged)):
        return
    value_counts = db.fetch_rows("attributes/count_values", table=_VARIANT_ROWS)[0]
    columns = ["label", *(extra.staged_column for extra in staged.extra_columns)]
    if assignments := [f"{column} = products.{column}" for column in columns if not value_counts[column]]:
        db.execute("variants/inherit_columns", assignments=Sql(", ".join(assignments)))
        logger.info(
            f"{staged.table.name}: read {format_count(variant_count, 'row')} as variants of other rows, "
            "whose values fill the columns that all variants leave empty."
        )
    item_counts = db.fetch_rows("attributes/count_values", table=_VALID_ROWS)[0]
    conditions = [
        f"staged.{column} IS NULL" for column in columns if item_counts[column] == item_counts["item"]
    ]
    db.execute("variants/mark_continuation_rows", lacks_value=Sql(" OR ".join(["false", *conditions])))


def _find_variants(db: Session, staged: StagedSource) -> int:
    """Create the table `variants` from the first column that links rows to their products, and return its row count."""

    def find_columns(pattern: str, before_index: int = 0) -> list[Sql]:
        return [
            extra.staged_column
            for extra in staged.extra_columns
            if extra.index < before_index or re.fullmatch(pattern, normalize_column_name(extra.name))
        ]

    if "label" in staged.column_index_by_role and db.fetch_value("variants/has_unlabelled_rows"):
        # A product's key precedes the id, or is named as one. Another column may repeat by coincidence.
        keys = find_columns(".*handle|(product|parent|.*group)(id|sku)", staged.column_index_by_role["item"])
        for key in (*keys, Sql("item")):
            if variant_count := db.fetch_value("variants/find_by_shared_key", key=key):
                return variant_count
    for parent in find_columns("parent(id|sku)?"):
        keys_sql = ", ".join(f"{key}::VARCHAR" for key in ("item", *find_columns("id|sku")))
        if variant_count := db.fetch_value("variants/find_by_parent", parent=parent, keys=Sql(keys_sql)):
            return variant_count
    return 0
