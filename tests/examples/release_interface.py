"""Lists the public names of the installed hiersql. Runs on Python 3.13 too, like release_recorder.py."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path

import duckdb
from examples.runner import run_command

import hiersql


def list_command_options(command: str = "hiersql") -> dict[str, list[str]]:
    """{command: its options, and each `option=choice`}, from `--help`, for `command` and its subcommands."""
    usage, _, subcommands = run_command(f"{command} --help")[0].partition("\nCommands:\n")
    names = []
    for option, negation, choices in re.findall(
        r"^  (--[\w-]+)(?: / (--[\w-]+))?(?: <(\S+\|\S+)>)?", usage, re.M
    ):
        names += [
            option,
            *filter(None, [negation]),
            *(f"{option}={choice}" for choice in choices.split("|") if choice),
        ]
    options = {command: names}
    for name in re.findall(r"^  (\w[\w-]*)", subcommands, re.M):
        options |= list_command_options(f"{command} {name}")
    return options


def list_parameters(function: Callable) -> list[str]:
    """Each parameter as `name=default`, with its index in front if it can be passed by position."""
    parameters = []
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.kind is not parameter.VAR_KEYWORD:
            prefix = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{index}: "
            parameters.append(f"{prefix}{parameter.name}{default}")
    return parameters


def list_python_names() -> dict[str, list[str]]:
    functions = {"connect": hiersql.connect, "run": hiersql.run} | {
        f"Warehouse.{name}": method
        for name, method in inspect.getmembers(hiersql.Warehouse, inspect.isfunction)
        if not name.startswith("_")
    }
    return {"hiersql": sorted(hiersql.__all__)} | {
        name: list_parameters(function) for name, function in functions.items()
    }


def list_sql_names(warehouse: Path) -> dict[str, list[str]]:
    """{view: its columns} and {macro(): the parameters of its overloads}."""
    with duckdb.connect(warehouse, read_only=True) as client:
        names = client.sql("""
            SELECT table_name, list(column_name ORDER BY column_index) FROM duckdb_columns()
            WHERE schema_name = 'main' AND NOT internal GROUP BY ALL
            UNION ALL
            SELECT function_name || '()', list_sort(list_distinct(flatten(list(parameters)))) FROM duckdb_functions()
            WHERE schema_name = 'main' AND NOT internal GROUP BY ALL
            ORDER BY 1
        """)
        return dict(names.fetchall())
