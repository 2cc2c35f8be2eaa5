"""The format of a warehouse: schema creation, version checks and upgrades."""

from functools import cache
from hashlib import sha256
from pathlib import Path

from hiersql.db import queries
from hiersql.db.migrations import apply_migration
from hiersql.db.quoting import Sql, quote_identifier
from hiersql.db.session import Session, StatementError
from hiersql.utils.errors import HiersqlError, InvalidArgumentError

FORMAT_VERSION = 2
# Clients on DuckDB 1.4 and 1.5 cannot open the default format of 2.0. A new file is checkpointed before it gets
# its name, so it needs no write-ahead log.
CREATE_OPTIONS = "(STORAGE_VERSION 'v1.4.0', RECOVERY_MODE no_wal_writes)"


@cache
def get_definitions_digest() -> str:
    return sha256(queries.read_installed_sources().encode()).hexdigest()


def list_schema_inputs() -> list[str]:
    """Return everything that the result of `create_schema` depends on."""
    statements = [*queries.list_files("schema"), "database/stage_public_objects", "database/record_installed"]
    code = Path(__file__).read_text("utf-8")
    return [code, str(FORMAT_VERSION), get_definitions_digest(), *map(queries.get_statement, statements)]


def create_schema(db: Session) -> None:
    """Create all tables, views and macros. The result is cached, so it must hold no random value and no time."""
    for name in queries.list_files("schema"):
        db.execute(name)
    _install_definitions(db)


def is_current(db: Session, path: Path) -> bool:
    """Return whether the file needs no upgrade. Raise if it is not a warehouse or has a newer format."""
    try:
        stored = db.fetch_rows("database/read_format")[0]
    except StatementError as error:
        raise InvalidArgumentError(f"{path} is not a hiersql warehouse. Name another file.") from error
    if stored["format_version"] > FORMAT_VERSION:
        raise HiersqlError(
            f"{path} has format {stored['format_version']}, and this hiersql reads up to {FORMAT_VERSION}. "
            "Upgrade hiersql."
        )
    return (stored["format_version"], stored["definitions"]) == (FORMAT_VERSION, get_definitions_digest())


def upgrade_format(db: Session) -> None:
    """Apply the migration of each format version after the stored one, then reinstall views and macros."""
    for version in range(db.fetch_value("database/read_format") + 1, FORMAT_VERSION + 1):
        apply_migration(db, version)
    _check_name_conflicts(db, list(queries.get_definitions()))
    # An earlier version may have used other macro names. The caller renders the serving macros again.
    for macro in db.fetch_rows("database/list_private_macros"):
        object_type = Sql("MACRO TABLE" if macro["is_table_macro"] else "MACRO")
        db.execute(
            "database/drop_private_macro", object_type=object_type, name=quote_identifier(macro["name"])
        )
    _install_definitions(db)


def reinstall_view(db: Session, name: str) -> None:
    """Recreate the view `name`, which is required after the columns of its tables change."""
    _check_name_conflicts(db, [name])
    db.execute(f"definitions/{name}")


def _check_name_conflicts(db: Session, names: list[str]) -> None:
    """Raise if a user-defined object has one of `names`."""
    _stage_public_objects(db, names)
    for conflict in db.fetch_rows("database/find_name_conflicts"):
        raise HiersqlError(
            f"Your own {conflict['kind']} {conflict['name']!r} has a name that hiersql needs, so nothing was changed. "
            "Rename it in any DuckDB client, and run the command again."
        )


def _stage_public_objects(db: Session, names: list[str]) -> None:
    macros = [name for name in names if queries.get_definitions()[name].is_macro]
    db.execute(
        "database/stage_public_objects", macros=macros, views=[name for name in names if name not in macros]
    )


def _install_definitions(db: Session) -> None:
    for name in queries.get_definitions():
        db.execute(f"definitions/{name}")
    if db.fetch_rows("orders/list_roles"):
        db.execute("orders/enable_macros")
    _stage_public_objects(db, list(queries.get_definitions()))
    db.execute("database/record_installed")
    db.execute("database/write_format", version=FORMAT_VERSION, definitions=get_definitions_digest())
