"""Memory guards and thread pools follow a container's limits."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hiersql import HiersqlError
from hiersql.db import open_in_memory_session
from hiersql.utils import memory, parallel

MACHINE_BYTES = 10_000


def make_v2_files(directory, limit):
    statistics = "anon 400\nfile 350\nshmem 50\nactive_file 100\ninactive_file 200\n"
    return {
        f"{directory}/memory.max": limit,
        f"{directory}/memory.current": 750,
        f"{directory}/memory.stat": statistics,
    }


def make_v1_files(directory, limit):
    return {
        f"memory/{directory}/memory.limit_in_bytes": limit,
        f"memory/{directory}/memory.usage_in_bytes": 750,
        f"memory/{directory}/memory.stat": "inactive_file 1\ntotal_active_file 100\ntotal_inactive_file 200\n",
    }


CGROUPS = {
    "v2 namespace": ("0::/", make_v2_files(".", 1000), 550),
    "v2 limit on ancestor": (
        "0::/pod/job",
        make_v2_files("pod", 1000) | make_v2_files("pod/job", "max"),
        550,
    ),
    "v2 smallest limit": ("0::/pod/job", make_v2_files("pod", 1000) | make_v2_files("pod/job", 500), 50),
    "v2 over limit": ("0::/", make_v2_files(".", 100), 0),
    "v2 no limit": ("0::/", make_v2_files(".", "max"), MACHINE_BYTES),
    "v1 mounted as root": ("5:cpu,cpuacct:/\n4:memory:/docker/id\n0::/", make_v1_files(".", 1000), 550),
    "v1 nested": ("4:memory:/job", make_v1_files("job", 1000) | make_v1_files("other", 1), 550),
    "v1 no limit": ("4:memory:/", make_v1_files(".", 2**63 - 4096), MACHINE_BYTES),
    "no cgroups": (None, {}, MACHINE_BYTES),
}


@pytest.mark.parametrize(("membership", "files", "expected"), CGROUPS.values(), ids=CGROUPS)
def test_available_memory_in_cgroup_is_limit_minus_usage(tmp_path, monkeypatch, membership, files, expected):
    for name, value in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}".rstrip() + "\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=MACHINE_BYTES))
    assert memory.get_available_memory() == expected
    with pytest.raises(HiersqlError, match="are free"):
        memory.check_available_memory(expected + 1, "A fit", "")


@pytest.mark.parametrize(("default_limit", "expected"), [("1GiB", "1.0 GiB"), ("100GiB", "4.6 GiB")])
def test_load_memory_bound_never_exceeds_duckdb_default(default_limit, expected):
    with open_in_memory_session() as db:
        db.run_user_query(f"SET memory_limit = '{default_limit}'")
        db.execute("loads/limit_memory")
        assert db.run_user_query("SELECT current_setting('memory_limit')").item() == expected


@pytest.mark.costly
def test_pools_under_cpu_quota_use_that_many_threads():
    """The mock is a machine of 8 CPUs, on which DuckDB has found a quota of 1."""
    code = """
import os, duckdb, numpy, threadpoolctl
connect, os.process_cpu_count = duckdb.connect, lambda: 8
duckdb.connect = lambda config: connect(config={"threads": 1} | config)
threadpoolctl.threadpool_limits(8)
from hiersql.utils import parallel
from hiersql.db import open_in_memory_session
for _ in range(2):
    with open_in_memory_session() as db:
        print(db.run_user_query("SELECT current_setting('threads')").item())
import polars, pyarrow, scipy.linalg
from hiersql.models.ensembles.boosting import build_lightgbm_params
print(parallel.get_thread_count(), polars.thread_pool_size(), pyarrow.cpu_count(), os.environ["OMP_NUM_THREADS"])
print(build_lightgbm_params({}, 0, 10**9)["num_threads"])
print(*(pool["num_threads"] for pool in threadpoolctl.threadpool_info()))
"""
    sizes = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert len(sizes) > 7 and set(sizes) == {"1"}


def test_cpu_quota_keeps_smaller_pool_settings(monkeypatch):
    sizes = []
    pools = [SimpleNamespace(num_threads=count, set_num_threads=sizes.append) for count in (1, 64)]
    monkeypatch.setattr(parallel, "_get_pool_controller", lambda _: SimpleNamespace(lib_controllers=pools))
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "64"})
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(parallel, "_thread_limit", None)
    monkeypatch.setattr(parallel, "_cpu_quota", None)
    parallel.apply_cpu_quota(4)
    assert (os.environ["OMP_NUM_THREADS"], os.environ["MKL_NUM_THREADS"], sizes) == ("1", "4", [1, 4])
    assert parallel.get_thread_count() == 4
