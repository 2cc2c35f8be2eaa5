"""Extracts and runs the python, bash and sql blocks of a Markdown page.

Uses only hiersql's public interface, and Python 3.13 syntax, so that it also runs under release 0.1.0.
"""

import io
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import duckdb
import polars as pl

CODE_BLOCK = re.compile(r"^```(python|sql|bash)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# A hiersql command without pipes, redirections or variables needs no shell, and runs in this process.
PLAIN_COMMAND = re.compile(r"""^(hiersql (?:"[^"$]*"|'[^']*'|[^"'|>$\n])*)$""", re.MULTILINE)
TUNE_BUDGET = re.compile(r"""(--budget |budget ?= ?")\d+[smh]""")
TABLE_SEPARATOR = re.compile(r"-+(  -+)*")
WAREHOUSE = "demo.duckdb"


class Example(NamedTuple):
    """One hiersql command, shell script, Python block or SQL statement."""

    language: str
    code: str

    @property
    def text(self) -> str:
        """The code on one line, with single spaces."""
        return " ".join(self.code.split())


@dataclass
class ExampleResult:
    example: Example
    stdout: str = ""
    stderr: str = ""
    # The tables or CSV that a command printed, the frames that Python printed, or the result of a statement.
    tables: list[pl.DataFrame] = field(default_factory=list)
    # The global variables that a Python block assigned.
    variables: dict[str, Any] = field(default_factory=dict)

    @property
    def rows(self) -> pl.DataFrame:
        """The only table."""
        assert len(self.tables) == 1, f"Expected 1 table, got {len(self.tables)}:\n{self.stdout}"
        return self.tables[0]


def parse_examples(markdown: str) -> list[Example]:
    examples = []
    for language, code in CODE_BLOCK.findall(markdown):
        if language == "python":
            examples.append(Example("python", code))
        elif language == "sql":
            statements = duckdb.extract_statements(code)
            examples += [Example("sql", statement.query.strip().rstrip(";")) for statement in statements]
        else:
            parts = enumerate(PLAIN_COMMAND.split(code.replace("\\\n", " ")))
            examples += [Example("command" if i % 2 else "shell", part) for i, part in parts if part.strip()]
    return examples


def find_example(examples: list[Example], fragment: str) -> Example:
    """The one example whose text equals `fragment`, or else contains it."""
    matches = [example for example in examples if fragment == example.text]
    matches = matches or [example for example in examples if fragment in example.text]
    assert len(matches) == 1, (
        f"{fragment!r} must match 1 example, but matches {[match.text for match in matches]}."
    )
    return matches[0]


def run_examples(examples: list[Example]) -> Iterator[ExampleResult]:
    """Run the examples in the working directory, each only when its result is requested.

    Python blocks share their globals. SQL runs in a read-only DuckDB client on WAREHOUSE.
    """
    namespace: dict[str, Any] = {"__name__": "__main__"}
    with ExitStack() as open_clients:
        client = None
        for example in examples:
            code = shorten_tune_budget(example.code)
            result = ExampleResult(example)
            try:
                if example.language == "sql":
                    client = client or open_clients.enter_context(duckdb.connect(WAREHOUSE, read_only=True))
                    # A reader blocks writers, so only a prepared statement keeps the client open.
                    if code.startswith("PREPARE"):
                        client.execute(code)
                    else:
                        result.tables = [client.sql(code).pl()]
                        open_clients.close()
                        client = None
                elif example.language == "python":
                    result.tables, result.variables = _run_python(code, namespace)
                else:
                    run = run_command if example.language == "command" else _run_shell
                    result.stdout, result.stderr = run(code)
                    is_csv = example.language == "command" and "--format csv" in code and result.stdout
                    result.tables = (
                        [read_csv(result.stdout.encode())] if is_csv else parse_tables(result.stdout)
                    )
            except Exception as error:
                error.add_note(f"In the example: {example.text}")
                raise
            yield result


def shorten_tune_budget(code: str) -> str:
    return TUNE_BUDGET.sub(r"\g<1>0.2s", code)


@cache
def _load_console_script():
    return entry_points(group="console_scripts")["hiersql"].load()


def run_command(command: str) -> tuple[str, str]:
    """Run a `hiersql ...` command line in this process, and return its stdout and stderr."""
    stdout, stderr = io.StringIO(), io.StringIO()
    arguments = shlex.split(command, comments=True)
    with patch.object(sys, "argv", arguments), redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            exit_status = _load_console_script()()
        except SystemExit as error:
            exit_status = error.code
    assert not exit_status, f"Exit status {exit_status}: {stderr.getvalue()}"
    return stdout.getvalue(), stderr.getvalue()


def _run_shell(script: str) -> tuple[str, str]:
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(["bash", "-ec", script], env=environment, capture_output=True, encoding="utf-8")
    assert not process.returncode, f"Exit status {process.returncode}: {process.stderr}"
    return process.stdout, process.stderr


def _run_python(code: str, namespace: dict[str, Any]) -> tuple[list[pl.DataFrame], dict[str, Any]]:
    printed_values = []
    namespace["print"] = lambda *values, **_: printed_values.extend(values)
    previous = dict(namespace)
    exec(code, namespace)
    assigned = {name: value for name, value in namespace.items() if previous.get(name) is not value}
    return [value for value in printed_values if isinstance(value, pl.DataFrame)], assigned


def read_csv(source: str | Path | bytes) -> pl.DataFrame:
    return _infer_numeric_columns(pl.read_csv(source, infer_schema=False))


def parse_tables(stdout: str) -> list[pl.DataFrame]:
    """Parse the aligned tables that a command printed. The dashes under a header give the column spans."""
    tables = []
    for paragraph in stdout.split("\n\n"):
        lines = paragraph.splitlines()
        index = next((i for i, line in enumerate(lines) if i and TABLE_SEPARATOR.fullmatch(line)), None)
        if index is not None:
            spans = [slice(*match.span()) for match in re.finditer("-+", lines[index])]
            columns = {
                lines[index - 1][span].strip(): [line[span].strip() or None for line in lines[index + 1 :]]
                for span in spans
            }
            tables.append(_infer_numeric_columns(pl.DataFrame(columns, dict.fromkeys(columns, pl.String))))
    return tables


def _infer_numeric_columns(table: pl.DataFrame) -> pl.DataFrame:
    """Cast text columns to numbers where every value is one. Ids of users and titles stay text."""
    for column in table.drop("id", "item_id", "user_id", "segment_id", strict=False):
        for dtype in (pl.Int64, pl.Float64):
            if (numbers := column.cast(dtype, strict=False)).null_count() == column.null_count():
                table = table.with_columns(numbers)
                break
    return table


def build_demo_warehouse() -> None:
    """Create WAREHOUSE, which the pages assume, from the three CSV files in the working directory."""
    import hiersql

    warehouse = hiersql.connect(WAREHOUSE)
    warehouse.load("interactions.csv", items="items.csv", users="users.csv")
    warehouse.hierarchy("shows", path="series,season", mixed=True, order="season,episode")
    for name in ("genres", "actors"):
        warehouse.hierarchy(name, attribute=name)
    for name in ("shows", "genres"):
        warehouse.train(name, "item_knn", name)
