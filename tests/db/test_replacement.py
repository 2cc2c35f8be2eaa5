"""Creating, compacting and publishing a file: where open files cannot be replaced, and with which permissions."""

import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from fixtures.contents import copy_warehouse, read_table_rows

import hiersql
from hiersql import HiersqlError, WarehouseLockedError
from hiersql.db import compaction, markers

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
needs_root = pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="changes a file's group")

ONE_ROW = "SELECT 'a' AS user, 'x' AS item"
OTHER_GROUP = 4321


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("template") / "w.duckdb")
    warehouse.load(f"{ONE_ROW} UNION ALL SELECT 'b', 'x'")
    warehouse.train("home", "popular")
    return warehouse


@pytest.fixture
def loaded(template, tmp_path):
    umask = os.umask(0o022)
    yield copy_warehouse(template, tmp_path)
    os.umask(umask)


@pytest.fixture
def windows_callbacks(monkeypatch):
    """Refuse to rename, replace or remove a file that this process has open.

    Returns a list of callbacks. The first is removed and run just before each replacement that is allowed.
    """
    callbacks = []

    def reject_open_files(operation):
        def wrapper(*paths, **options):
            open_paths = [Path(file.path) for file in psutil.Process().open_files()]
            for path in paths:
                if any(open_path.is_relative_to(path) for open_path in open_paths):
                    raise PermissionError(13, "The file is being used by another process", str(path))
            if operation.__name__ == "replace" and callbacks:
                callbacks.pop(0)()
            return operation(*paths, **options)

        return wrapper

    for module, name in ((os, "replace"), (os, "rename"), (os, "unlink"), (shutil, "rmtree")):
        monkeypatch.setattr(module, name, reject_open_files(getattr(module, name)))
    return callbacks


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_in_other_process(path):
    code = "import duckdb, sys; duckdb.connect(sys.argv[1]).execute('CREATE TABLE other AS SELECT 1').close()"
    subprocess.run([sys.executable, "-c", code, path], check=True)


def raise_permission_error():
    raise PermissionError


@pytest.mark.costly
def test_commands_where_open_files_cannot_be_replaced_succeed(windows_callbacks, loaded, tmp_path):
    loaded.path.chmod(0o600)
    hiersql.connect(tmp_path / "new.duckdb").load(ONE_ROW)
    copy = hiersql.connect(loaded.publish(tmp_path / "copy.duckdb"))
    # A reader in another process delays the first replacement.
    windows_callbacks.append(raise_permission_error)
    loaded.compact()
    loaded.erase("a")
    loaded.publish(copy.path)
    assert copy.sql("SELECT user_id FROM users").rows() == [("b",)]
    assert list_names(tmp_path) == ["copy.duckdb", "new.duckdb", "w.duckdb"]
    assert get_mode(loaded.path) == get_mode(copy.path) == 0o600


def test_erase_failing_where_open_files_cannot_be_removed_leaves_no_temporary_file(
    windows_callbacks, loaded, tmp_path
):
    with pytest.raises(HiersqlError, match="holds no user"):
        loaded.erase("nobody")
    assert list_names(tmp_path) == ["w.duckdb"]


@pytest.mark.parametrize("is_retried", [False, True])
def test_compact_with_foreign_write_while_unlocked_keeps_that_write(
    windows_callbacks, loaded, tmp_path, is_retried
):
    def write():
        write_in_other_process(loaded.path)
        if is_retried:
            raise_permission_error()

    windows_callbacks.append(write)
    with pytest.raises(HiersqlError, match="Another process wrote"):
        loaded.compact()
    assert read_table_rows(loaded.path)["main.other"] == [(1,)]
    assert list_names(tmp_path) == ["w.duckdb"]


def test_compact_with_hiersql_write_while_unlocked_delays_that_write(windows_callbacks, loaded, monkeypatch):
    monkeypatch.setattr(markers, "REPLACING", markers.Marker("replacing", 600))
    code = """
import sys, time
from hiersql.db import Store
from hiersql.db import markers
markers.REPLACING, sleep = markers.Marker("replacing", 600), time.sleep
time.sleep = lambda seconds: (print("waiting", flush=True), sleep(seconds))
with Store(sys.argv[1]).open_connection(is_writable=True) as connection:
    connection.execute("CREATE TABLE other AS SELECT 1")
"""
    writers = []

    def start_writer():
        writers.append(subprocess.Popen([sys.executable, "-c", code, loaded.path], stdout=subprocess.PIPE))
        assert writers[0].stdout.readline() == b"waiting\n"

    windows_callbacks.append(start_writer)
    loaded.compact()
    writers[0].communicate()
    assert read_table_rows(loaded.path)["main.other"] == [(1,)]


def test_compact_with_persistent_reader_raises_and_changes_nothing(windows_callbacks, loaded, monkeypatch):
    monkeypatch.setattr("hiersql.db.locks.LOCK_TIMEOUT_SECONDS", 0)
    before = loaded.path.read_bytes()
    windows_callbacks.append(raise_permission_error)
    with pytest.raises(WarehouseLockedError, match="Close its readers"):
        loaded.compact()
    assert loaded.path.read_bytes() == before


def test_publish_where_open_files_cannot_be_replaced_waits_for_own_reader(
    windows_callbacks, loaded, tmp_path
):
    copy = hiersql.connect(loaded.publish(tmp_path / "copy.duckdb"))
    loaded.sql("CREATE TABLE added AS SELECT 1", write=True)
    with ThreadPoolExecutor() as pool, copy.store.read():
        publish_future = pool.submit(loaded.publish, copy.path)
        while not markers.REPLACING.is_active(copy.path):
            with suppress(TimeoutError):
                pytest.fail(f"Replaced an open file: {publish_future.result(0.005)}")
    publish_future.result()
    assert copy.sql("FROM added").item() == 1


def test_first_load_with_file_created_at_last_moment_keeps_that_file(warehouse, monkeypatch):
    def create_file_before(operation):
        def wrapper(source, target, **options):
            warehouse.path.write_text("theirs")
            return operation(source, target, **options)

        return wrapper

    for name in ("link", "rename", "replace"):
        monkeypatch.setattr(os, name, create_file_before(getattr(os, name)))
    with pytest.raises(HiersqlError, match="Another process created"):
        warehouse.load(ONE_ROW)
    assert warehouse.path.read_text() == "theirs"


def test_commands_without_hard_links_succeed(windows_callbacks, warehouse, monkeypatch):
    monkeypatch.setattr(os, "link", lambda *paths, **options: raise_permission_error())
    warehouse.load(ONE_ROW)
    warehouse.compact()
    assert warehouse.sql("FROM interactions").height == 1


@pytest.mark.parametrize(
    ("warehouse_mode", "old_mode", "expected"),
    [(0o600, None, 0o600), (0o664, None, 0o664), (0o600, 0o644, 0o600), (0o644, 0o640, 0o640)],
)
def test_publish_grants_no_more_than_warehouse_and_old_copy(
    loaded, tmp_path, caplog, warehouse_mode, old_mode, expected
):
    copy = tmp_path / "copy.duckdb"
    if old_mode:
        loaded.publish(copy).chmod(old_mode)
    loaded.path.chmod(warehouse_mode)
    assert get_mode(loaded.publish(copy)) == expected
    assert ("from 0644 to 0600" in caplog.text) == (old_mode == 0o644)


@needs_root
def test_publish_over_copy_assigned_to_other_group_keeps_group_access(loaded, tmp_path):
    loaded.path.chmod(0o600)
    copy = loaded.publish(tmp_path / "copy.duckdb")
    os.chown(copy, -1, OTHER_GROUP)
    copy.chmod(0o644)
    assert (get_mode(loaded.publish(copy)), copy.stat().st_gid) == (0o640, OTHER_GROUP)


@needs_root
@pytest.mark.parametrize(("may_chown", "expected"), [(True, 0o640), (False, 0o600)])
def test_publish_of_group_readable_warehouse_opens_no_other_group(
    loaded, tmp_path, monkeypatch, may_chown, expected
):
    os.chown(loaded.path, -1, OTHER_GROUP)
    loaded.path.chmod(0o640)
    if not may_chown:
        monkeypatch.setattr(os, "chown", lambda *arguments: raise_permission_error())
    copy = loaded.publish(tmp_path / "copy.duckdb")
    assert (get_mode(copy), copy.stat().st_gid == OTHER_GROUP) == (expected, may_chown)


def test_temporary_files_and_wal_of_private_warehouse_are_private(loaded, tmp_path, monkeypatch):
    loaded.path.chmod(0o600)
    modes, execute = {}, loaded.store.execute

    def record_modes(*arguments):
        modes.update({path.name: get_mode(path) for path in tmp_path.iterdir()})

    monkeypatch.setattr(loaded.store, "execute", lambda *arguments: (execute(*arguments), record_modes()))
    loaded.sql("CREATE TABLE added AS SELECT 1", write=True)
    loaded.sql("SELECT 1", write=True)
    assert list_names(tmp_path) == ["w.duckdb"]
    compaction.write_copy(loaded.store, tmp_path / "copy.duckdb", edit=record_modes)
    compaction.rewrite_in_place(loaded.store, record_modes)
    assert modes["w.duckdb.wal"] == 0o600
    assert set(modes.values()) == {0o600, 0o700}


def test_empty_wal_of_killed_writer_is_harmless(loaded, tmp_path):
    (tmp_path / "w.duckdb.wal").touch()
    loaded.sql("CREATE TABLE added AS SELECT 1", write=True)
    assert loaded.sql("FROM added").item() == 1
    assert list_names(tmp_path) == ["w.duckdb"]
