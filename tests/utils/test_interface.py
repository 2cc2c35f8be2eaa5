"""Messages name the keyword in Python and in project files, and the option on the command line."""

import ast
import dataclasses
import inspect
import re
from functools import cache
from pathlib import Path

import pytest
import typer

import hiersql
from hiersql.cli import app
from hiersql.evaluation.protocols import PROTOCOLS
from hiersql.ingest import ReadOptions
from hiersql.utils.interface import format_command, format_option, is_command_line, set_interface

PACKAGE_DIRECTORY = Path(hiersql.__file__).parent


@pytest.mark.parametrize(
    ("arguments", "expected_keyword", "expected_option"),
    [
        (("top_n",), "top_n", "--top-n"),
        (("append", True), "append=True", "--append"),
        (("header", False), "header=False", "--no-header"),
        (("seed", 0), "seed=0", "--seed 0"),
        (("protocol", "time"), "protocol='time'", "--protocol time"),
        (
            ("columns", {"item": "a", "user": 1}),
            "columns={'item': 'a', 'user': 1}",
            "--column item=a --column user=1",
        ),
    ],
)
def test_format_option_follows_interface(arguments, expected_keyword, expected_option):
    with set_interface(is_command_line=True):
        assert format_option(*arguments) == expected_option
    assert format_option(*arguments) == expected_keyword


def test_format_command_follows_interface():
    with set_interface(is_command_line=True):
        assert format_command("campaign_send") == "`hiersql campaign send`"
    assert format_command("campaign_send") == "`campaign_send()`"


def test_error_names_keyword_in_python_and_option_on_command_line(warehouse, cli):
    with pytest.raises(hiersql.InvalidArgumentError, match="as in model='item_knn'"):
        warehouse.evaluate()
    assert "as in --model item_knn" in cli("evaluate", warehouse.path, status=1).err
    assert not is_command_line()


def test_error_names_method_in_python_and_command_on_command_line(warehouse, cli):
    with pytest.raises(hiersql.NotFoundError, match=re.escape("Create it with `load()`")):
        warehouse.info()
    assert "Create it with `hiersql load`" in cli("info", warehouse.path, status=1).err


def test_error_in_project_file_names_key_on_command_line(tmp_path, cli):
    (tmp_path / "job.toml").write_text("[recommend]\nname = 'home'\nusers = ['a']\noutput_dir = 'lists'")
    message = cli("run", tmp_path / "job.toml", status=1).err.replace(str(tmp_path), "")
    assert "`output_dir` writes" in message
    assert "--" not in message


@cache
def get_options_by_command():
    """Return the options of each command, under a name such as "campaign send"."""
    options_by_command = {}
    pending_commands = [((), typer.main.get_command(app))]
    while pending_commands:
        words, command = pending_commands.pop()
        options_by_command[" ".join(words)] = {
            option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)
        }
        pending_commands += [
            ((*words, name), child) for name, child in getattr(command, "commands", {}).items()
        ]
    return options_by_command


def get_all_options():
    return {option for options in get_options_by_command().values() for option in options if option[0] == "-"}


def get_public_functions():
    methods = inspect.getmembers(hiersql.Warehouse, inspect.isfunction)
    return {name: method for name, method in methods if name[0] != "_"} | {
        "connect": hiersql.connect,
        "run": hiersql.run,
    }


@cache
def list_syntax_nodes():
    """Return the relative path and node of each syntax node outside the command line's own modules."""
    paths = (path.relative_to(PACKAGE_DIRECTORY) for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")))
    return [
        (path, node)
        for path in paths
        if path.parts[0] != "cli" and path != Path("utils/interface.py")
        for node in ast.walk(ast.parse((PACKAGE_DIRECTORY / path).read_text("utf-8")))
    ]


def iter_literal_arguments(*function_names):
    """Yield the location and value of each string literal that a call passes as a keyword or method name."""
    for path, node in list_syntax_nodes():
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in function_names:
            # `_format_options` takes several keywords, and the other functions one.
            for argument in node.args if ast.unparse(node.func) == "_format_options" else node.args[:1]:
                branches = [argument.body, argument.orelse] if isinstance(argument, ast.IfExp) else [argument]
                for branch in branches:
                    if isinstance(branch, ast.Constant):
                        yield f"{path}:{node.lineno}", branch.value


def test_strings_outside_cli_contain_no_option():
    docstrings = {node.value for _, node in list_syntax_nodes() if isinstance(node, ast.Expr)}
    # The HTML report shows command lines to its readers, whichever interface wrote it.
    report_text = {
        node
        for path, node in list_syntax_nodes()
        if path.as_posix().startswith(("report/charts", "report/summary"))
    }
    exempt_nodes = docstrings | report_text
    options = get_all_options()
    violations = [
        f"{path}:{node.lineno} {option}"
        for path, node in list_syntax_nodes()
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in exempt_nodes
        for option in re.findall(r"(?<![\w-])--[a-z][a-z-]*", node.value)
        if option in options
    ]
    assert violations == [], "Use format_option."


def test_format_option_quotes_key_of_project_that_a_command_runs():
    with set_interface(is_command_line=True), set_interface(is_command_line=False):
        assert format_option("budget") == "`budget`"
    assert format_option("budget") == "budget"


def test_format_option_calls_name_existing_keyword_and_option():
    keywords = {
        name
        for function in get_public_functions().values()
        for name in inspect.signature(function).parameters
    }
    keywords |= {field.name for field in dataclasses.fields(ReadOptions)}
    keywords |= {name for protocol in PROTOCOLS.values() for name in protocol.model_fields}
    calls = list(iter_literal_arguments("format_option", "_format_options"))
    assert calls
    with set_interface(is_command_line=True):
        violations = [
            (location, keyword)
            for location, keyword in calls
            if keyword not in keywords or format_option(keyword) not in get_all_options()
        ]
    assert violations == []


def test_format_command_calls_name_existing_method_and_command():
    calls = list(iter_literal_arguments("format_command"))
    assert calls
    violations = [
        (location, method)
        for location, method in calls
        if method not in get_public_functions() or method.replace("_", " ") not in get_options_by_command()
    ]
    assert violations == []
