"""The docs' examples give the documented results, the reference pages are complete, and links resolve."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, chdir, closing
from pathlib import Path

import pytest
import typer
from fixtures.paths import REPOSITORY_ROOT
from fixtures.published import wait_until

# Before the import, so that a failed assertion in that module shows its operands.
pytest.register_assert_rewrite("examples.assertions", "examples.shop_assertions")

from examples.assertions import ASSERTIONS, SETUP_COMMANDS  # noqa: E402
from examples.reference_results import Reference  # noqa: E402
from examples.runner import (  # noqa: E402
    CODE_BLOCK,
    build_demo_warehouse,
    find_example,
    parse_examples,
    run_command,
    run_examples,
)
from examples.shop_assertions import write_shop_files  # noqa: E402

import hiersql  # noqa: E402
from hiersql.cli import app  # noqa: E402
from hiersql.demo import streaming  # noqa: E402

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if CODE_BLOCK.search(page.read_text("utf-8"))]
ENTRY_PAGES = {"README.md", "python.md"}
DOCUMENTED_PORT = 8000


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Generated CSV files, and the demo warehouse built from them."""
    directory = tmp_path_factory.mktemp("docs")
    streaming.write_csv_files(directory, users=300, films=100, series=30, views=15_000)
    write_shop_files(directory)
    with chdir(directory):
        build_demo_warehouse()
    return directory


@pytest.fixture(scope="module")
def reference(input_directory):
    return Reference(input_directory)


def start_server(command, exit_stack):
    """Run a `hiersql serve` command on a free port of loopback until `exit_stack` closes. Return its URL."""
    assert f"--port {DOCUMENTED_PORT}" in command
    arguments = shlex.split(command.replace(f"--port {DOCUMENTED_PORT}", "--port 0"))
    log_path = Path("server.log")
    with log_path.open("w") as log:
        process = exit_stack.enter_context(subprocess.Popen([sys.executable, "-m", *arguments], stderr=log))
    exit_stack.callback(process.terminate)

    def find_url():
        assert process.poll() is None, log_path.read_text()
        return re.search(r"(http://127\.0\.0\.1:\d+)\D", log_path.read_text())

    wait_until(find_url, 120)
    return find_url()[1]


def run_page(examples):
    """Yield each example with its result. `hiersql serve` has none, and runs beside the later examples."""
    documented_url, server_url, current_example = f"http://localhost:{DOCUMENTED_PORT}", None, None

    def iter_client_examples():
        nonlocal server_url, current_example
        for current_example in examples:
            if current_example.text.startswith("hiersql serve "):
                server_url = start_server(current_example.text, exit_stack)
            elif documented_url in current_example.code:
                yield current_example._replace(code=current_example.code.replace(documented_url, server_url))
            else:
                yield current_example

    with ExitStack() as exit_stack:
        for result in run_examples(iter_client_examples()):
            yield current_example, result


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name in ENTRY_PAGES else pytest.mark.costly)
        for page in PAGES_WITH_EXAMPLES
    ],
)
def test_examples_on_generated_data_give_documented_results(
    page, input_directory, reference, tmp_path, monkeypatch
):
    assert page.name in ASSERTIONS, f"{page.name} has examples but no assertion in assertions.py."
    examples = parse_examples(page.read_text("utf-8"))
    assertions = [
        (find_example(examples, fragment), assertion) for fragment, assertion in ASSERTIONS[page.name]
    ]
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "page"))
    for command in SETUP_COMMANDS.get(page.name, ()):
        run_command(command)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HIERSQL_TOKEN", raising=False)
    with closing(run_page(examples)) as results:
        for example, result in results:
            for asserted_example, assertion in assertions:
                if asserted_example is example:
                    assertion(result, reference)


def test_assertions_refer_to_pages_with_examples():
    assert {*ASSERTIONS, *SETUP_COMMANDS} <= {page.name for page in PAGES_WITH_EXAMPLES}


def iter_commands(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from iter_commands(command, f"{prefix}{name} ")
        else:
            yield f"{prefix}{name}", command


def test_docs_mention_every_command_option_and_method():
    all_text = "".join(page.read_text("utf-8") for page in PAGES)
    cli_text, python_text = (
        (REPOSITORY_ROOT / "docs" / name).read_text("utf-8") for name in ("cli.md", "python.md")
    )
    methods = [
        name for name, _ in inspect.getmembers(hiersql.Warehouse, inspect.isfunction) if name[0] != "_"
    ]
    missing = [method for method in methods if f"`{method}(" not in python_text]
    for name, command in iter_commands(typer.main.get_command(app)):
        if f"`{name}" not in cli_text:
            missing.append(f"hiersql {name}")
        options = [parameter.opts[0] for parameter in command.params if parameter.opts[0].startswith("--")]
        missing += [f"hiersql {name} {option}" for option in options if option not in all_text]
    assert not missing


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked_path = page.parent / (file or page.name)
        assert linked_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_path.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
