"""Hive partitions: the directories `name=value` above a Parquet file, as further columns of it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from hiersql.db import Session, Sql, quote_literal
from hiersql.ingest.roles import Roles, normalize_column_name
from hiersql.ingest.table import SourceTable, describe_relation, quote_path

NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"


def select_partition_names(names: Iterable[str], file_columns: Sequence[str], roles: Roles) -> list[str]:
    """Return the partition `names` that do not compete with a column of the file, by name or for a required role."""
    file_names = set(map(normalize_column_name, file_columns))
    file_roles = roles.recognize_roles(file_columns) & set(roles.required)
    return [
        name
        for name in names
        if normalize_column_name(name) not in file_names
        and (name in roles.given.values() or not roles.recognize_roles([name]) & file_roles)
    ]


def open_parquet_file(db: Session, path: Path, name: str, roles: Roles) -> SourceTable:
    # DuckDB's own partitioning lets any directory of the absolute path overwrite a column of the file.
    relation = f"read_parquet({quote_path(path)}, hive_partitioning = false)"
    table = describe_relation(db, name, Sql(relation))
    directories = (part.partition("=") for part in path.absolute().parent.parts)
    values = {unquote(key): unquote(value) for key, separator, value in directories if key and separator}
    for key in select_partition_names(sorted(values), table.names, roles):
        value = "NULL" if values[key] in (NULL_PARTITION_VALUE, "NULL") else quote_literal(values[key])
        table.relation = Sql(f"(SELECT *, {value}::VARCHAR FROM {table.relation})")
        table.names.append(key)
        table.types.append("VARCHAR")
    return table
