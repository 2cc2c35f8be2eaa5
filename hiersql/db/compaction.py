"""Compact copies of a warehouse that atomically replace the warehouse itself or another file."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hiersql.db.format import CREATE_OPTIONS
from hiersql.db.instances import Connection
from hiersql.db.permissions import copy_permissions, set_copy_permissions
from hiersql.db.quoting import Sql, quote_identifier, quote_literal
from hiersql.db.replacement import create_atomically, replace_atomically
from hiersql.db.session import Session, StatementError
from hiersql.db.store import Store
from hiersql.utils.atomic_write import create_temporary_directory
from hiersql.utils.errors import HiersqlError, InvalidArgumentError

EditFunction = Callable[[Session], object]
# By table name, such as `_hiersql.runs`: the WHERE condition of the copied rows. Other tables are copied whole.
RowFilters = Mapping[str, Sql]

_ORDER_BY_TABLE = {
    "_hiersql.interactions": Sql("ORDER BY user_key, rowid"),
    "_hiersql.candidates": Sql("ORDER BY recommender_key, user_key, rowid"),
    "_hiersql.user_vectors": Sql("ORDER BY recommender_key, user_key"),
}


def write_copy(
    store: Store, target: Path, row_filters: RowFilters | None = None, edit: EditFunction | None = None
) -> None:
    """Write a compact copy to `target`, which may have open readers. `edit` runs on the copy before the rename."""
    target = target.expanduser().resolve()
    if target.exists():
        if store.path.exists() and target.samefile(store.path):
            raise InvalidArgumentError(f"{target} is the warehouse itself. Name another file for the copy.")
        Store(target).check_format()
    target.parent.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(target.parent) as directory:
        temporary_path = directory / "new_file"
        with store.open_connection(is_writable=False) as connection:
            _copy_database(Store(target), connection, "warehouse", temporary_path, row_filters or {}, edit)
        set_copy_permissions(store.path, temporary_path, target)
        if not target.exists():
            create_atomically(temporary_path, target)
            return
        with ExitStack() as stack:
            # A writer of the old copy would leave its write-ahead log beside the new one.
            stack.enter_context(Store(target).attach(is_writable=False))
            replace_atomically(temporary_path, target, stack.close)


def rewrite_in_place(store: Store, edit: EditFunction | None = None) -> None:
    """Replace the warehouse with a compact copy. Data that `edit` deletes is absent from the new file's bytes."""
    path = store.resolve_existing_path()
    # The old file stays locked until the new one, also locked, is renamed, so no concurrent write is lost.
    with create_temporary_directory(path.parent) as directory, ExitStack() as stack:
        temporary_path = directory / "new_file"
        connection = stack.enter_context(store.open_connection(is_writable=True))
        store.execute(connection, "CHECKPOINT warehouse")

        if edit:
            # Deleted rows stay in a file's blocks, so the edited copy is copied again.
            _copy_database(store, connection, "warehouse", directory / "edited", {}, edit)
        _copy_database(store, connection, "edited" if edit else "warehouse", temporary_path, {}, None)
        copy_permissions(path, temporary_path)

        def close_files() -> None:
            # DETACH deletes the write-ahead log at this path, so the new file must stay locked until then.
            store.execute(connection, "DETACH warehouse")
            stack.close()

        replace_atomically(temporary_path, path, close_files)


def _copy_database(
    store: Store,
    connection: Connection,
    source: str,
    destination: Path,
    row_filters: RowFilters,
    edit: EditFunction | None,
) -> None:
    """Copy the attached database `source` to the new file `destination`, which stays attached under its file name."""
    store.execute(
        connection,
        f"ATTACH {quote_literal(str(destination))} AS {destination.name} {CREATE_OPTIONS}",
        f"USE {source}",
    )
    with store.open_transaction(connection) as db:
        db.execute("database/copy_schema", source=Sql(source), copy=Sql(destination.name))
        for table in db.fetch_rows("database/list_tables", database=source):
            name = f"{table['schema']}.{table['name']}"
            try:
                _copy_rows(
                    db,
                    table,
                    Sql(destination.name),
                    row_filters.get(name, Sql("true")),
                    _ORDER_BY_TABLE.get(name, Sql("")),
                )
            except StatementError as error:
                raise HiersqlError(f"Could not copy the table {name}, so nothing changed: {error}") from error
    store.execute(connection, f"USE {destination.name}")
    if edit:
        with store.open_transaction(connection) as db:
            edit(db)
    store.execute(connection, f"CHECKPOINT {destination.name}")


def _copy_rows(db: Session, table: dict[str, Any], database: Sql, condition: Sql, order: Sql) -> None:
    relation = Sql(f"{quote_identifier(table['schema'])}.{quote_identifier(table['name'])}")
    fragments = {"copy": database, "table": relation, "columns": _join_identifiers(table["columns"])}
    if not table["self_references"]:
        db.execute("database/copy_rows", condition=condition, order=order, **fragments)
        return
    # With a self-referencing foreign key, DuckDB accepts a row only if an earlier statement inserted its parent.
    has_parents = " AND ".join(
        _build_parent_condition(foreign_key, f"{database}.{relation}")
        for foreign_key in table["self_references"]
    )
    while db.fetch_value("database/copy_missing_rows", condition=Sql(has_parents), **fragments):
        pass
    db.execute("database/copy_missing_rows", condition=Sql("true"), **fragments)


def _build_parent_condition(foreign_key: dict[str, list[str]], destination_table: str) -> str:
    """Return a condition that holds if `foreign_key` has a NULL or its parent is in `destination_table`."""
    null_tests = ", ".join(f"{quote_identifier(column)} IS NULL" for column in foreign_key["child_columns"])
    child_columns = _join_identifiers(foreign_key["child_columns"])
    parent_columns = _join_identifiers(foreign_key["parent_columns"])
    return (
        f"(list_contains([{null_tests}], true) "
        f"OR ({child_columns}) IN (SELECT {parent_columns} FROM {destination_table}))"
    )


def _join_identifiers(columns: list[str]) -> Sql:
    return Sql(", ".join(map(quote_identifier, columns)))
