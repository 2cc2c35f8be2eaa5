"""Engine selection. Only the tests marked `spark` need Java and the extra `spark`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import hiersql
from hiersql import HiersqlError
from hiersql.backends.spark.errors import translate_error
from hiersql.utils.errors import NotFoundError


def test_spark_engine_without_pyspark_names_the_extra(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspark", None)
    stderr = cli("evaluate", tmp_path / "w.duckdb", "--model", "popular", "--engine", "spark", status=1).err
    assert "pip install 'hiersql[spark]'" in stderr
    assert "Java 17" in stderr


def test_spark_engine_without_java_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("hiersql.backends.spark.session.find_spec", lambda name: object())
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(HiersqlError, match="The engine spark needs Java 17"):
        hiersql.connect(tmp_path / "w.duckdb", master="local")


@pytest.mark.parametrize(
    ("engine", "master", "message"),
    [("sprak", None, "Did you mean 'spark'"), ("local", "local", "belongs to"), (3, None, "SparkSession")],
)
def test_connect_invalid_engine_raises(tmp_path, engine, master, message):
    with pytest.raises(HiersqlError, match=message):
        hiersql.connect(tmp_path / "w.duckdb", engine=engine, master=master)


def test_recommend_output_dir_on_local_engine_raises(cli, warehouse):
    warehouse.load(pl.DataFrame({"user": ["a"], "item": ["b"]}))
    assert "--engine spark" in cli("recommend", warehouse.path, "hits", "--output-dir", "lists", status=1).err
    assert (
        "--output-dir" in cli("recommend", warehouse.path, "hits", "--output", "file:///a.csv", status=1).err
    )


@pytest.mark.costly
def test_local_engine_does_not_import_pyspark(tmp_path):
    script = (
        "import sys, hiersql, hiersql.cli; warehouse = hiersql.connect(sys.argv[1]);"
        "warehouse.load(\"SELECT 'a' AS user, 'b' AS item\");"
        "warehouse.train('hits', 'popular'); warehouse.recommend('hits');"
        "sys.exit('pyspark' in sys.modules or 'py4j' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "w.duckdb"]).returncode == 0


def test_private_pyspark_api_is_used_only_by_the_adapter():
    private_attribute = re.compile(r"\b(_j(vm|sc|df|rdd|conf|sparkSession)|_gateway|_sc|pythonExec)\b")
    paths = (Path(hiersql.__file__).parent / "backends").rglob("*.py")
    assert [path.name for path in paths if private_attribute.search(path.read_text("utf-8"))] == [
        "private_api.py"
    ]


@pytest.mark.parametrize(
    ("last_line", "expected_class", "expected_message"),
    [
        ("hiersql.utils.errors.NotFoundError: Unknown segment.", NotFoundError, "^Unknown segment.$"),
        ("hiersql.ingest.staging.Ambiguous: Two date orders.", HiersqlError, "^Two date orders.$"),
        ("ModuleNotFoundError: No module named 'x'", HiersqlError, "^An executor failed: .*PYSPARK_PYTHON"),
    ],
)
def test_translate_error_returns_executor_exception(last_line, expected_class, expected_message):
    traceback = (
        f"Job aborted: Traceback (most recent call last):\n  File x\n{last_line}\n\n\tat org.apache.Spark"
    )
    error = translate_error(RuntimeError(traceback))
    assert type(error) is expected_class
    assert re.search(expected_message, str(error))


@pytest.mark.spark
@pytest.mark.parametrize("master_options", [(), ("--master", "local[1]")], ids=["default", "local"])
def test_spark_engine_outside_activated_environment_trains(warehouse, tmp_path, master_options):
    warehouse.load(pl.DataFrame({"user": ["a", "a", "b"], "item": ["x", "y", "x"]}))
    # The `python3` on the PATH fails, whichever packages this machine's own has.
    foreign_python = tmp_path / "python3"
    foreign_python.write_text("#!/bin/sh\nexit 1\n")
    foreign_python.chmod(0o755)
    (tmp_path / "spark-defaults.conf").write_text("spark.ui.enabled false\n")
    environment = {name: value for name, value in os.environ.items() if "SPARK" not in name} | {
        "PATH": os.pathsep.join([str(tmp_path), os.defpath, str(Path(shutil.which("java") or "").parent)]),
        "SPARK_CONF_DIR": str(tmp_path),
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    command = ["train", warehouse.path, "hits", "--model", "popular", "--engine", "spark", *master_options]
    result = subprocess.run(
        [sys.executable, "-m", "hiersql", *command], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert warehouse.recommend("hits", ["b"])["id"].to_list() == ["y"]
