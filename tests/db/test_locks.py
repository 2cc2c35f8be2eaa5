"""Threads and processes that use one warehouse file at the same time."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Barrier, Event

import duckdb
import pytest

import hiersql
from hiersql import HiersqlError
from hiersql.db import compaction, locks, markers, open_in_memory_session
from hiersql.utils import atomic_write, parallel
from hiersql.utils.logging import logger, suppress_logging

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="probes POSIX locks")

ONE_ROW = "SELECT 'a' AS user, 'x' AS item"
# Only a failing test waits this long.
TIMEOUT = 60


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    warehouse = hiersql.connect(tmp_path_factory.mktemp("template") / "w.duckdb")
    warehouse.load(ONE_ROW)
    warehouse.sql("CREATE TABLE numbers AS SELECT 1 AS number", write=True)
    return warehouse


@pytest.fixture
def loaded(template, warehouse):
    shutil.copy(template.path, warehouse.path)
    return warehouse


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as executor:
        yield executor


def can_other_process_lock(path, lock_type):
    """Request the lock that DuckDB requests: "LOCK_SH" to read, "LOCK_EX" to write."""
    code = f"import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+b'), fcntl.{lock_type} | fcntl.LOCK_NB)"
    result = subprocess.run([sys.executable, "-S", "-c", code, path], capture_output=True, text=True)
    assert result.returncode == 0 or "BlockingIOError" in result.stderr, result.stderr
    return result.returncode == 0


def wait_until(is_done):
    deadline = time.monotonic() + TIMEOUT
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def wait_for_queued_locks(count):
    wait_until(lambda: sum(not lock.is_granted for lock in list(locks._queue)) == count)


def insert_number(warehouse):
    return warehouse.sql("INSERT INTO numbers VALUES (2)", write=True)


def count_numbers(warehouse):
    return warehouse.sql("SELECT count(*) FROM numbers").item()


@contextmanager
def hold_in_thread(pool, block):
    """Keep `block` entered in another thread, and yield its value."""
    values, is_entered, may_exit = [], Event(), Event()

    def hold_block():
        with block as value:
            values.append(value)
            is_entered.set()
            assert may_exit.wait(TIMEOUT)

    future = pool.submit(hold_block)
    wait_until(lambda: is_entered.is_set() or future.done())
    try:
        yield values[0]
    finally:
        may_exit.set()
        future.result()


def connect_by_link(warehouse, create_link):
    create_link(warehouse.path, warehouse.path.with_name("link"))
    return hiersql.connect(warehouse.path.with_name("link"))


def check_replaceable(warehouse):
    with pytest.raises(HiersqlError, match="DuckDB file"):
        atomic_write.check_replaceable(warehouse.path)


ALIASES = {
    "same object": lambda warehouse: warehouse,
    "other object": lambda warehouse: hiersql.connect(warehouse.path, memory="1GB"),
    "symbolic link": lambda warehouse: connect_by_link(warehouse, os.symlink),
    "hard link": lambda warehouse: connect_by_link(warehouse, os.link),
}


@pytest.mark.parametrize("alias", ALIASES)
def test_read_after_other_threads_read_finishes_keeps_file_locked(loaded, pool, alias):
    other = ALIASES[alias](loaded)
    with loaded.store.read():
        assert pool.submit(count_numbers, other).result(TIMEOUT) == 1
        assert not can_other_process_lock(loaded.path, "LOCK_EX")
        assert can_other_process_lock(loaded.path, "LOCK_SH")
    assert can_other_process_lock(loaded.path, "LOCK_EX")


def test_read_after_first_reader_finishes_keeps_file_locked(loaded, pool):
    first_read = loaded.store.read()
    first_read.__enter__()
    with hold_in_thread(pool, hiersql.connect(loaded.path).store.attach(is_writable=False)):
        first_read.__exit__(None, None, None)
        assert not can_other_process_lock(loaded.path, "LOCK_EX")


@pytest.mark.parametrize(("block", "blocked_lock"), [("read", "LOCK_EX"), ("write", "LOCK_SH")])
def test_block_after_plain_close_keeps_file_locked(loaded, tmp_path, block, blocked_lock):
    with getattr(loaded.store, block)():
        check_replaceable(loaded)
        shutil.copyfile(loaded.path, tmp_path / "backup")
        assert not can_other_process_lock(loaded.path, blocked_lock)
    assert can_other_process_lock(loaded.path, "LOCK_EX")


def test_read_after_plain_close_blocks_duckdb_writer(loaded):
    code = "import duckdb, sys; duckdb.connect(sys.argv[1]).execute('DROP TABLE numbers')"
    with loaded.store.read() as db:
        loaded.path.read_bytes()
        writer = subprocess.run([sys.executable, "-c", code, loaded.path], capture_output=True, text=True)
        assert "Could not set lock" in writer.stderr
        assert db.run_user_query("FROM numbers").item() == 1


def test_write_refused_by_own_connection_keeps_its_lock(loaded, monkeypatch):
    monkeypatch.setattr("hiersql.db.locks.LOCK_TIMEOUT_SECONDS", 0)
    with duckdb.connect(loaded.path):
        with pytest.raises(HiersqlError, match="Close that connection"):
            insert_number(loaded)
        assert not can_other_process_lock(loaded.path, "LOCK_SH")


def test_failed_block_with_live_traceback_releases_file(loaded):
    for write in (False, True):
        with pytest.raises(HiersqlError, match="stop") as error_info:
            loaded.sql("SELECT now(), error('stop') FROM numbers", write=write)
        assert can_other_process_lock(loaded.path, "LOCK_EX"), error_info
    insert_number(loaded)


@pytest.mark.parametrize(
    ("alias", "block"), [("same object", "write"), ("symbolic link", "read"), ("hard link", "read")]
)
def test_write_behind_own_thread_waits_without_timeout(loaded, pool, monkeypatch, alias, block):
    monkeypatch.setattr("hiersql.db.locks.LOCK_TIMEOUT_SECONDS", 0)
    with getattr(loaded.store, block)():
        write = pool.submit(insert_number, ALIASES[alias](loaded))
        wait_for_queued_locks(1)
    write.result(TIMEOUT)
    assert count_numbers(loaded) == 2


def test_read_behind_waiting_writer_sees_its_write(loaded, pool, monkeypatch):
    monkeypatch.setattr(locks, "INITIAL_DRAIN_SECONDS", TIMEOUT)
    with loaded.store.read():
        pool.submit(insert_number, loaded)
        wait_for_queued_locks(1)
        read_future = pool.submit(count_numbers, loaded)
        wait_for_queued_locks(2)
    assert read_future.result(TIMEOUT) == 2


@contextmanager
def stream_reads(pool, warehouse, is_writer_waiting):
    """Three threads whose reads overlap: one ends only once a later one has begun, or is blocked."""
    begun_reads, is_stopped = [], Event()

    def read_repeatedly():
        while not is_stopped.is_set():
            with warehouse.store.read() as db:
                begun_reads.append(db.run_user_query("FROM numbers").height)
                read_count = len(begun_reads)
                wait_until(
                    lambda count=read_count: (
                        len(begun_reads) > count or is_stopped.is_set() or is_writer_waiting()
                    )
                )

    readers = [pool.submit(read_repeatedly) for _ in range(3)]
    try:
        wait_until(lambda: len(begun_reads) > 3)
        yield begun_reads
    finally:
        is_stopped.set()
        for reader in readers:
            reader.result(TIMEOUT)


def test_write_under_stream_of_readers_succeeds(loaded, pool, monkeypatch):
    monkeypatch.setattr("hiersql.db.locks.LOCK_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(locks, "INITIAL_DRAIN_SECONDS", 0.001)

    def has_blocked_readers():
        return sum(not lock.is_granted for lock in list(locks._queue)) > 1

    with stream_reads(pool, loaded, has_blocked_readers) as row_counts:
        insert_number(loaded)
        loaded.compact()
        wait_until(lambda: 2 in row_counts)
    assert row_counts == sorted(row_counts)


def test_other_process_write_under_stream_of_readers_succeeds(loaded, pool, monkeypatch):
    monkeypatch.setattr("hiersql.db.locks.LOCK_TIMEOUT_SECONDS", TIMEOUT)
    monkeypatch.setattr(markers, "WRITER_WAITING", markers.Marker("waiting", TIMEOUT))
    code = (
        f"import sys; from hiersql.db import Store, locks; locks.LOCK_TIMEOUT_SECONDS = {TIMEOUT}\n"
        "with Store(sys.argv[1]).open_connection(True) as connection: "
        "connection.execute('INSERT INTO numbers VALUES (2)')"
    )
    with stream_reads(pool, loaded, lambda: markers.WRITER_WAITING.is_active(loaded.path)):
        subprocess.run([sys.executable, "-c", code, loaded.path], check=True)
    assert count_numbers(loaded) == 2
    assert list(loaded.path.parent.iterdir()) == [loaded.path]


def test_marker_of_killed_process_expires(loaded):
    for suffix in ("waiting", "replacing"):
        marker = loaded.path.with_name(f".w.duckdb.{suffix}")
        marker.touch()
        os.utime(marker, (0, 0))
    assert count_numbers(loaded) == 1
    assert list(loaded.path.parent.iterdir()) == [loaded.path]


def test_nested_reads_behind_waiting_writer_do_not_wait(loaded, pool, monkeypatch):
    monkeypatch.setattr(locks, "INITIAL_DRAIN_SECONDS", 2 * TIMEOUT)
    monkeypatch.setattr(parallel, "_thread_limit", 2)
    barrier = Barrier(2, timeout=TIMEOUT)

    def read_rows():
        with loaded.store.read() as db:
            barrier.wait()
            return db, db.run_user_query("FROM numbers").height

    with loaded.store.read():
        write = pool.submit(insert_number, loaded)
        wait_for_queued_locks(1)
        sessions, row_counts = zip(*parallel.run_parallel(read_rows, read_rows), strict=True)
    write.result(TIMEOUT)
    assert row_counts == (1, 1)
    assert sessions[0] is not sessions[1]


def test_read_in_foreign_pool_behind_waiting_writers_does_not_deadlock(loaded, pool, monkeypatch):
    monkeypatch.setattr(locks, "INITIAL_DRAIN_SECONDS", 0.01)
    with loaded.store.read():
        writes = [pool.submit(insert_number, loaded) for _ in range(2)]
        wait_for_queued_locks(2)
        assert pool.submit(count_numbers, loaded).result(TIMEOUT) == 1
    for write in writes:
        write.result(TIMEOUT)
    assert count_numbers(loaded) == 3


@pytest.mark.parametrize(("outer", "inner"), [("read", "write"), ("write", "read"), ("write", "write")])
def test_nested_block_with_write_raises(loaded, outer, inner):
    with (
        getattr(loaded.store, outer)(),
        pytest.raises(HiersqlError, match="only reads can be nested"),
        getattr(loaded.store, inner)(),
    ):
        pass


def test_concurrent_reads_do_not_share_settings(loaded, pool, monkeypatch):
    monkeypatch.setattr(parallel, "_thread_limit", 2)
    query = (
        "SELECT current_setting('threads') AS threads, current_setting('temp_directory') AS spill, "
        "(SELECT count(*) FROM duckdb_databases() WHERE database_name = 'other') AS attached"
    )
    with loaded.store.read() as db:
        db.run_user_query("SET threads = 1; ATTACH ':memory:' AS other")
        changed, unchanged = (
            db.run_user_query(query).row(0),
            pool.submit(loaded.sql, query).result(TIMEOUT).row(0),
        )
    assert (changed[::2], unchanged[::2]) == ((1, 1), (2, 0))
    assert changed[1] != unchanged[1]


def test_in_memory_session_spills_to_private_directory():
    with open_in_memory_session() as db:
        spill = Path(db.run_user_query("SELECT current_setting('temp_directory')").item())
        assert spill.stat().st_mode & 0o777 == 0o700


def test_read_of_replaced_copy_sees_new_copy_while_old_is_read(loaded, pool, tmp_path):
    copy = hiersql.connect(tmp_path / "copy.duckdb")
    compaction.write_copy(loaded.store, copy.path)
    with hold_in_thread(pool, copy.store.read()) as old_session:
        insert_number(loaded)
        compaction.write_copy(loaded.store, copy.path)
        assert count_numbers(copy) == 2
        assert old_session.run_user_query("FROM numbers").height == 1
    assert not locks._descriptors


def test_first_load_in_two_threads_keeps_both(warehouse, pool):
    with warehouse.store.write(create=True) as db:
        load = pool.submit(warehouse.load, ONE_ROW)
        wait_for_queued_locks(1)
        db.run_user_query("CREATE TABLE numbers AS SELECT 1")
    load.result(TIMEOUT)
    assert (count_numbers(warehouse), warehouse.sql("FROM interactions").height) == (1, 1)


def test_suppress_logging_in_other_thread_keeps_this_threads_warnings(pool, caplog):
    with hold_in_thread(pool, suppress_logging()):
        logger.warning("kept")
    with suppress_logging():
        logger.warning("dropped")
    assert caplog.messages == ["kept"]
