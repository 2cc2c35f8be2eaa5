"""The installed package: start-up imports and both demos."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from fixtures.paths import REPOSITORY_ROOT

import hiersql
from hiersql.demo import retail


def test_help_and_info_import_no_numeric_library(full_warehouse):
    for arguments in (["--help"], ["info", full_warehouse.path]):
        command = [sys.executable, "-X", "importtime", "-m", "hiersql", *arguments]
        imports = subprocess.run(command, check=True, capture_output=True, text=True).stderr
        assert "hiersql.cli" in imports
        assert not re.findall(r"\| +(numba|numpy|scipy|polars|pandas|pyarrow|altair)$", imports, re.MULTILINE)


@pytest.mark.slow
def test_demo_from_wheel_suggests_queries_that_return_rows(tmp_path):
    source = shutil.copytree(
        REPOSITORY_ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "*.duckdb", "build")
    )
    install = ["install", "--quiet", "--no-deps", "--target", tmp_path / "site", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def run_python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert str(tmp_path) in run_python("-c", "from hiersql.db.queries import ROOT; print(ROOT)")
    stdout = run_python("-m", "hiersql", "demo")
    assert "over demographic" in stdout
    assert (tmp_path / "reports" / "demo-streaming.html").exists()
    suggested = re.findall(r"^  (hiersql sql .*)", stdout, re.MULTILINE)
    assert len(suggested) == 5
    for command in suggested:
        assert len(run_python("-m", *shlex.split(command)).splitlines()) > 2


@pytest.mark.slow
def test_retail_demo_gives_reference_metrics(tmp_path, cli):
    assert "selector" in cli("demo", "retail", "--folder", tmp_path).out
    warehouse = hiersql.connect(tmp_path / "warehouse" / "demo-retail" / "demo.duckdb")
    sizes = dict(warehouse.sql("SELECT target, segments FROM targets").rows())
    assert (sizes["products.department"], sizes["products.category"]) == (32, 343)
    assert warehouse.sql("SELECT bool_and(low < 0 AND high > 0) FROM campaign_effects").item()
    # The reference values count every row as a purchase, also one of quantity 0.
    warehouse = hiersql.connect(tmp_path / "reference.duckdb")
    warehouse.load(*retail.load_complete_journey())
    warehouse.evaluate("popular,repeat", "items", cutoff="2017-12-04", top_n=20, set={"recommend_seen": True})
    leaderboard = warehouse.sql("SELECT model, ndcg, map FROM leaderboard")
    # The reference values count 17 ids that are not in the catalog, and that hiersql does not offer.
    assert leaderboard.filter(model="popular").row(0)[1:] == pytest.approx((0.138, 0.053), abs=0.0012)
    assert leaderboard.filter(model="repeat").row(0)[1:] == pytest.approx((0.349, 0.216), abs=0.0005)
