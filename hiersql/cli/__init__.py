"""The command line. Each command parses its arguments, calls a `Warehouse` method and prints the result."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterable
from types import ModuleType

import typer

from hiersql.cli import (
    campaigns,
    data,
    evaluation,
    hierarchies,
    jobs,
    maintenance,
    recommenders,
    reports,
    requests,
    sql,
)
from hiersql.cli.output import configure_logging, print_message
from hiersql.cli.redaction import RedactingGroup
from hiersql.precompilation import precompile_on_cache_miss
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import set_interface
from hiersql.version import VERSION

_COMMAND_MODULES = (
    jobs,
    data,
    hierarchies,
    evaluation,
    recommenders,
    requests,
    campaigns,
    reports,
    sql,
    maintenance,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"hiersql {VERSION}")
        raise typer.Exit


def _initialize_cli(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
    ),
) -> None:
    configure_logging()


def _create_app(modules: Iterable[ModuleType]) -> typer.Typer:
    new_app = typer.Typer(
        help="Recommend items, series, genres or categories from one DuckDB file. Start with `hiersql demo`.",
        cls=RedactingGroup,
        callback=_initialize_cli,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module in modules:
        new_app.add_typer(module.app)
    return new_app


app = _create_app(_COMMAND_MODULES)


def _select_app(arguments: list[str]) -> typer.Typer:
    """Return an app with only the module of the requested command, since Typer builds every command that it has."""
    for module in _COMMAND_MODULES:
        if any(arguments[:1] == [command.name] for command in module.app.registered_commands):
            return _create_app([module])
    return app


def main(arguments: list[str] | None = None) -> None:
    # Imports create some 200,000 long-lived objects. Scanning them for garbage, then and at exit, is slow.
    gc.set_threshold(400_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe would otherwise use the locale's encoding, which may not cover every label.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        words = sys.argv[1:] if arguments is None else arguments
        with set_interface(is_command_line=True), precompile_on_cache_miss("".join(words[:1])):
            _select_app(words)(arguments, prog_name="hiersql")
    except KeyboardInterrupt:
        # Typer handles Ctrl-C only after it has built the commands.
        sys.exit(130)
    except BrokenPipeError:
        # The reader closed the pipe early, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (HiersqlError, OSError) as error:
        print_message(f"Error: {error}")
        sys.exit(1)
    except MemoryError:
        print_message(
            "Error: Out of memory. Choose a smaller model or fewer users, or limit DuckDB with --memory."
        )
        sys.exit(1)
