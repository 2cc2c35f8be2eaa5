"""Upserts into the items and users tables, by id."""

from hiersql.db import Session, Sql, format, quote_identifier
from hiersql.ingest import fingerprints, keys, variants
from hiersql.ingest.reader import build_cast_expression, infer_lossless_type
from hiersql.ingest.staged_source import ExtraColumn, StagedSource

_INTEGER_TYPES = ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "UTINYINT", "USMALLINT", "UINTEGER")
_WIDENED_TYPES = dict.fromkeys(_INTEGER_TYPES, "BIGINT") | {"FLOAT": "DOUBLE"}


def mark_surplus_rows(db: Session, staged: StagedSource, role: str) -> None:
    """Set the status of the staged rows that are not one more item or user: footers, and repetitions of an id."""
    columns = Sql(", ".join(["label", *(extra.staged_column for extra in staged.extra_columns)]))
    if staged.table.is_untyped and len(staged.table.names) > 1:
        db.execute("attributes/mark_footers", role=quote_identifier(role), columns=columns)
        # A totals line may precede the footers.
        db.execute("staging/mark_totals", role=quote_identifier(role))
    if role == "item":
        variants.attach_variants(db, staged)
    db.execute("attributes/mark_duplicate_ids", role=quote_identifier(role), role_name=role, columns=columns)


def merge_attributes(db: Session, staged: StagedSource, role: str) -> None:
    """Upsert the staged rows into the attribute table of `role`, which is "item" or "user"."""
    keys.add_staged_ids(db, role)
    if role == "item":
        db.execute("attributes/mark_listed_items")
    table = Sql(f"_hiersql.{role}_attributes")
    db.execute(
        "attributes/merge",
        table=table,
        id_column=Sql(f"{role}_id"),
        role=quote_identifier(role),
        columns=_build_merged_columns(db, staged, role, table),
    )
    digest = fingerprints.digest_table(db, Sql("merged_attributes"))
    if digest != fingerprints.get_fingerprint(db, f"{role}s") or not digest.row_count:
        db.execute("attributes/replace_table", table=table)
        fingerprints.set_fingerprint(db, f"{role}s", digest)
        # A view's column list is fixed when it is created.
        format.reinstall_view(db, f"{role}s")


def _build_merged_columns(db: Session, staged: StagedSource, role: str, table: Sql) -> Sql:
    """Return the select list of `attributes/merge` after the id. Column names match case-insensitively."""
    stored_value_counts = db.fetch_rows("attributes/count_values", table=table)[0]
    staged_value_counts = db.fetch_rows("attributes/count_values", table=Sql("staged"))[0]
    stored_columns = {
        column["name"].casefold(): column for column in db.fetch_rows("sources/describe", relation=table)[1:]
    }
    reserved_names = ("item_id", "label") if role == "item" else ("user_id",)
    expressions = {
        key: (column["name"], f"stored.{quote_identifier(column['name'])}")
        for key, column in stored_columns.items()
    }
    for extra in staged.extra_columns:
        has_values = staged_value_counts[extra.staged_column] > 0
        if not has_values and extra.name == f"column{extra.index + 1}":
            continue
        name = f"{extra.name}_2" if extra.name.casefold() in reserved_names else extra.name
        stored_type = None
        if stored_column := stored_columns.get(name.casefold()):
            name = stored_column["name"]
            if stored_value_counts[name]:
                stored_type = stored_column["type"]
        if has_values:
            merged_type = _get_common_type(stored_type, infer_lossless_type(db, extra))
        else:
            merged_type = stored_type or "VARCHAR"
        old_value = (
            _cast_expression(f"stored.{quote_identifier(name)}", stored_type, merged_type)
            if stored_type
            else "NULL"
        )
        new_value = _cast_staged_column(extra, merged_type)
        expressions[name.casefold()] = (
            name,
            f"CASE WHEN incoming.is_present THEN {new_value} ELSE {old_value} END",
        )
    return Sql(
        "".join(f", {expression} AS {quote_identifier(name)}" for name, expression in expressions.values())
    )


def _get_common_type(old_type: str | None, new_type: str) -> str:
    types = {_WIDENED_TYPES.get(sql_type, sql_type) for sql_type in (old_type or new_type, new_type)}
    if len(types) == 1:
        return types.pop()
    if types == {"DATE", "TIMESTAMP"}:
        return "TIMESTAMP"
    is_numeric = all(sql_type.startswith(("BIGINT", "DOUBLE", "DECIMAL")) for sql_type in types)
    return "DOUBLE" if is_numeric else "VARCHAR"


def _cast_staged_column(extra: ExtraColumn, target_type: str) -> str:
    expression = f"incoming.{extra.staged_column}"
    if extra.type == "VARCHAR":
        return build_cast_expression(expression, target_type)
    return _cast_expression(expression, extra.type, target_type)


def _cast_expression(expression: str, source_type: str, target_type: str) -> str:
    if target_type == "VARCHAR" and (source_type.endswith("]") or source_type.startswith(("STRUCT", "MAP"))):
        return f"to_json({expression})::VARCHAR"
    if target_type == "VARCHAR" and source_type == "DOUBLE":
        return f"regexp_replace({expression}::VARCHAR, '\\.0$', '')"
    return f"{expression}::{target_type}"
