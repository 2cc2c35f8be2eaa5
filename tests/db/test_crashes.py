"""A command that is killed, interrupted or out of disk space leaves either the old or the new contents."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from multiprocessing.connection import wait

import pytest
from fixtures.contents import copy_warehouse, read_table_rows

from hiersql.cli import main
from hiersql.db import Session, Store, quote_literal

INTERACTIONS_QUERY = """
SELECT 'u' || range % 999 AS user, range % 50 AS item, 1 AS portion, to_timestamp(17e8 + range) AS time FROM range({})
"""
COMMANDS = {
    "append": [
        "load",
        "--append",
        "--unlisted-items=offer",
        "--interactions",
        INTERACTIONS_QUERY.format(5000),
    ],
    "replace": [
        "load",
        "--replace",
        "--unlisted-items=offer",
        "--interactions",
        INTERACTIONS_QUERY.format(300_000),
        "--items",
        "SELECT 1 AS item, 'A' AS series, 1 AS episode",
    ],
    "hierarchy": ["hierarchy", "shows", "--path", "series,episode"],
    "evaluate": ["evaluate", "--model", "user_knn"],
    "train": ["train", "knn", "--model", "user_knn"],
    "recommend": ["recommend", "people"],
    "drop": ["drop", "--run", "1", "--recommender", "knn", "--hierarchy", "shows"],
    "compact": ["compact"],
    "erase": ["erase", "--user", "viewer-07"],
}

# The fork server preloads the imports, so each command starts quickly.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(
    ["pytest", "hiersql.cli", "hiersql.ingest.loader", "hiersql.serving", "pandas", "pyarrow.dataset"]
)


FILE_EVENTS = ("os.rename", "os.link", "os.chmod", "shutil.rmtree")


def trace_points(directory, visit):
    """Call `visit(label, connection)` around each write statement and before each query and file operation."""
    prepare, execute = Session._prepare_statements, Store.execute

    def traced_prepare(session, name, text, values):
        visit(f"query {name}", session._connection)
        return prepare(session, name, text, values)

    def traced_execute(store, connection, *statements):
        for statement in statements:
            visit(f"before {statement.split()[0]}", None)
            execute(store, connection, statement)
            visit(f"after {statement.split()[0]}", None)

    def audit_hook(event, arguments):
        if event in FILE_EVENTS and str(arguments[0]).startswith(str(directory)):
            visit(event, None)

    Session._prepare_statements, Store.execute = traced_prepare, traced_execute
    sys.addaudithook(audit_hook)


def run_command(arguments, log_directory, stop_index=None, stop_signal=None, max_file_size=None):
    """In a child process: run a command, log its points, and raise `stop_signal` at one of them.

    SIGXFSZ is raised by the kernel instead, in the write that would take a file beyond `max_file_size`.
    """
    labels = []
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def visit(label, connection):
        labels.append(label)
        if len(labels) - 1 != stop_index:
            return
        if stop_signal == signal.SIGINT and connection:
            # The parent sends the signal once this endless statement produces rows.
            # DuckDB may not stop a task that runs on a worker thread until it ends.
            connection.execute("SET threads = 1")
            pipe = quote_literal(str(log_directory / "pipe"))
            connection.execute(f"COPY (FROM range({10**18})) TO {pipe} (USE_TMP_FILE false)").fetchall()
        signal.raise_signal(stop_signal)

    trace_points(os.path.dirname(arguments[1]), visit)  # noqa: PTH120
    with (log_directory / "messages").open("w") as sys.stderr, open(os.devnull, "w") as sys.stdout:  # noqa: PTH123
        if stop_signal == signal.SIGXFSZ:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        if max_file_size:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
        try:
            main(arguments)
        finally:
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            if stop_signal is None and max_file_size is None:
                (log_directory / "points").write_text("\n".join(labels))


@contextmanager
def start_command(*arguments, **options):
    process = PROCESS_CONTEXT.Process(target=run_command, args=arguments, kwargs=options)
    process.start()
    try:
        yield process
        process.join()
    finally:
        process.kill()


def interrupt_statement(process, pipe_path):
    """Send SIGINT once the statement writes to the pipe, and drain the pipe until it stops."""
    with os.fdopen(os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert pipe in wait([pipe, process.sentinel]), "The command ended before its stop point."
        os.kill(process.pid, signal.SIGINT)
        os.set_blocking(pipe.fileno(), True)
        while pipe.read(1 << 16):
            pass


class CrashScenario:
    """A command, its stop points, and the file's contents before and after it."""

    def __init__(self, name, original, log_directory):
        self.name = name
        self.original = original
        self.log_directory = log_directory
        self.directory = log_directory / name
        os.mkfifo(log_directory / "pipe")
        self.before = read_table_rows(original.path)
        assert self.run() == 0, self.read_messages()
        self.points = (log_directory / "points").read_text().splitlines()
        self.after = read_table_rows(self.warehouse.path)
        # The statement or rename that makes the command's work visible.
        label = "os.rename" if "os.rename" in self.points else "before COMMIT"
        self.commit_index = self.points.index(label)
        self.query_indices = [index for index, label in enumerate(self.points) if label.startswith("query")]

    def run(self, stop_index=None, stop_signal=None, max_file_size=None):
        """Run the command on a new copy of the warehouse, and return its exit code."""
        self.warehouse = copy_warehouse(self.original, self.directory)
        command, *options = COMMANDS[self.name]
        arguments = [command, str(self.warehouse.path), *options]
        with start_command(arguments, self.log_directory, stop_index, stop_signal, max_file_size) as process:
            if stop_signal == signal.SIGINT and stop_index in self.query_indices:
                interrupt_statement(process, self.log_directory / "pipe")
        return process.exitcode

    def read_messages(self):
        return (self.log_directory / "messages").read_text()

    def select_points(self, is_thorough):
        """Return the two points around the commit, or if `is_thorough`, five queries and all other points."""
        if not is_thorough:
            return [self.commit_index, self.commit_index + 1]
        queries = self.query_indices[:: max(1, len(self.query_indices) // 5)]
        return sorted({*queries, *set(range(len(self.points))) - set(self.query_indices)})

    def check_contents(self, allowed_contents):
        """Check the file, before and after the next command has cleaned up."""
        actual = read_table_rows(self.warehouse.path)
        assert actual in allowed_contents, self.name
        self.warehouse.sql("COMMENT ON VIEW busy_days IS 'written to'", write=True)
        assert read_table_rows(self.warehouse.path) == actual
        assert [path.name for path in self.directory.iterdir()] == ["w.duckdb"]

    def check_stopped_at(self, index):
        self.check_contents([self.before if index <= self.commit_index else self.after])

    def get_size_limit(self, fraction):
        return int(fraction * self.original.path.stat().st_size)


def make_cases(quick, slow):
    """Return a `costly` case per command in `quick`, with its own argument, and a `slow` case for every command."""
    slow_cases = [pytest.param(name, slow, marks=pytest.mark.slow, id=f"{name}-many") for name in COMMANDS]
    costly_cases = [
        pytest.param(name, argument, marks=pytest.mark.costly, id=f"{name}-few")
        for name, argument in quick.items()
    ]
    return costly_cases + slow_cases


SIZE_FRACTIONS = [0.0001, 0.01, 0.5, 1, 1.2]


@pytest.mark.parametrize(("name", "is_thorough"), make_cases({"append": False, "erase": False}, True))
def test_command_killed_at_point_is_atomic(full_warehouse, tmp_path, name, is_thorough):
    scenario = CrashScenario(name, full_warehouse, tmp_path)
    for index in scenario.select_points(is_thorough):
        assert scenario.run(index, signal.SIGKILL) == -signal.SIGKILL, scenario.points[index]
        scenario.check_stopped_at(index)


@pytest.mark.parametrize(("name", "fractions"), make_cases({"append": [0.5]}, SIZE_FRACTIONS))
def test_command_killed_inside_file_write_is_atomic(full_warehouse, tmp_path, name, fractions):
    """A small size limit stops it inside the write-ahead log, and a larger one inside the checkpoint."""
    scenario, exit_codes = CrashScenario(name, full_warehouse, tmp_path), set()
    for fraction in fractions:
        exit_codes.add(scenario.run(None, signal.SIGXFSZ, scenario.get_size_limit(fraction)))
        scenario.check_contents([scenario.before, scenario.after])
    assert exit_codes - {0} == {-signal.SIGXFSZ}


@pytest.mark.parametrize(("name", "is_thorough"), make_cases({"append": False}, True))
def test_command_interrupted_at_point_exits_quietly_and_is_atomic(
    full_warehouse, tmp_path, name, is_thorough
):
    scenario = CrashScenario(name, full_warehouse, tmp_path)
    last_query = max(index for index in scenario.query_indices if index < scenario.commit_index)
    for index in scenario.select_points(True) if is_thorough else [last_query, scenario.commit_index + 1]:
        assert scenario.run(index, signal.SIGINT) == 130, scenario.read_messages()
        assert "Error" not in scenario.read_messages()
        # Only an interrupted cleanup leaves a temporary directory.
        assert scenario.points[index] == "shutil.rmtree" or not list(scenario.directory.glob(".*"))
        scenario.check_stopped_at(index)


@pytest.mark.parametrize(
    ("name", "fractions"), make_cases({"replace": [0.1], "compact": [0.1]}, SIZE_FRACTIONS)
)
def test_command_on_full_disk_prints_error_and_is_atomic(full_warehouse, tmp_path, name, fractions):
    """A limit on the size of files makes writes fail as a full disk does."""
    scenario, has_failed = CrashScenario(name, full_warehouse, tmp_path), False
    for fraction in fractions:
        if exit_code := scenario.run(max_file_size=scenario.get_size_limit(fraction)):
            has_failed = True
            assert "Error: " in scenario.read_messages(), scenario.read_messages()
        scenario.check_contents([scenario.before if exit_code else scenario.after])
    assert has_failed


def test_first_load_killed_leaves_no_file_and_next_load_cleans_up(warehouse, tmp_path_factory):
    directory = warehouse.path.parent
    arguments = ["load", str(warehouse.path), "--interactions", INTERACTIONS_QUERY.format(10)]
    with start_command(arguments, tmp_path_factory.mktemp("log"), 5, signal.SIGKILL):
        pass
    assert list(directory.glob(".hiersql-draft-*/new_file"))
    assert not warehouse.path.exists()
    warehouse.load(INTERACTIONS_QUERY.format(1))
    assert list(directory.iterdir()) == [warehouse.path]


def test_main_interrupted_before_command_exits_with_130(monkeypatch):
    monkeypatch.setattr("typer.main.get_command", lambda app: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(SystemExit, match="130"):
        main(["--version"])


def test_run_parallel_interrupted_during_thread_start_exits():
    code = """
import threading
from hiersql.utils import parallel
is_running = threading.Event()
def start(thread, original_start=threading.Thread.start):
    original_start(thread)
    is_running.wait()
    raise KeyboardInterrupt
threading.Thread.start = start
parallel.set_thread_limit(2)
try:
    parallel.run_parallel(is_running.set, int)
except KeyboardInterrupt as error:
    retained_error = error
    print("interrupted")
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=20) == "interrupted\n"


def test_sql_interrupted_while_reading_frame_raises_keyboard_interrupt(full_warehouse):
    class InterruptingFrame:
        def __arrow_c_stream__(self, requested_schema=None):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        full_warehouse.sql("FROM frame", frame=InterruptingFrame())
