"""The child process that compiles kernels beside a command."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hiersql import kernels, precompilation
from hiersql.precompilation import jobs
from hiersql.utils import parallel


@pytest.fixture
def children(monkeypatch):
    """The processes that `precompilation` starts, with two threads allowed."""
    processes, start_process = [], subprocess.Popen

    def record_process(*arguments, **options):
        processes.append(start_process(*arguments, **options))
        return processes[-1]

    monkeypatch.setattr(subprocess, "Popen", record_process)
    monkeypatch.setattr(parallel, "_thread_limit", 2)
    return processes


def report_cache_miss():
    for callback in kernels.first_compilation_callbacks:
        callback()


def test_child_and_its_directory_end_with_failing_command(children):
    with pytest.raises(KeyboardInterrupt), precompilation.precompile_on_cache_miss("tune"):
        assert not children
        report_cache_miss()
        directory = Path(children[0].args[3])
        assert directory.is_dir()
        raise KeyboardInterrupt
    assert not psutil.pid_exists(children[0].pid)
    assert not directory.exists()
    assert not kernels.first_compilation_callbacks


@pytest.mark.parametrize(("command", "thread_limit"), [("train", 1), ("serve", 2)])
def test_one_thread_or_other_command_starts_no_child(children, monkeypatch, command, thread_limit):
    monkeypatch.setattr(parallel, "_thread_limit", thread_limit)
    with precompilation.precompile_on_cache_miss(command):
        report_cache_miss()
    assert not children


def test_command_continues_if_child_cannot_start(children, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with precompilation.precompile_on_cache_miss("train"):
        report_cache_miss()
    assert not children


@pytest.mark.costly
def test_every_job_of_a_command_runs(tmp_path):
    job_names = {name for names in precompilation.JOBS_BY_COMMAND.values() for name in names}
    assert job_names == jobs.JOBS.keys()
    jobs.run_jobs(sorted(job_names), str(tmp_path))


@pytest.mark.costly
def test_child_compiles_signatures_that_recommend_uses(children, monkeypatch, tmp_path, warehouse):
    warehouse.load("SELECT range % 7 AS user_id, range % 5 AS item_id FROM range(1, 20)")
    warehouse.train("home", "item_knn")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    # At the lowest priority, the child would not finish beside other tests.
    monkeypatch.setattr(
        precompilation, "_BOOTSTRAP", precompilation._BOOTSTRAP.replace("nice(19)", "nice(0)")
    )
    with precompilation.precompile_on_cache_miss("train"):
        report_cache_miss()
        assert children[0].wait() == 0
    code = (
        "import sys, hiersql; from hiersql.kernels.top_n import rank_product\n"
        "hiersql.connect(sys.argv[1]).recommend('home')\n"
        "print(rank_product.stats.cache_hits.total(), rank_product.stats.cache_misses.total())"
    )
    output = subprocess.check_output([sys.executable, "-c", code, warehouse.path], text=True)
    assert output.split() == ["1", "0"]
