"""`hiersql serve`. A test that starts it binds to a free port of loopback."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from datetime import datetime

import httpx
import pytest
import uvicorn
from fixtures.published import copy_template, get_template, wait_until

from hiersql.server import runner


@pytest.fixture(autouse=True)
def forbid_binding_in_process(monkeypatch):
    monkeypatch.delenv("HIERSQL_TOKEN", raising=False)
    monkeypatch.setattr(uvicorn, "run", lambda *arguments, **options: pytest.fail("The server started."))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "shop.example", "127.0.0.1.example"])
def test_serve_other_address_without_token_is_refused(cli, tmp_path, host):
    assert "needs a token" in cli("serve", tmp_path / "live.duckdb", "--host", host, status=1).err


@pytest.mark.parametrize("token", ["", "short", "long but with spaces"])
def test_serve_weak_token_is_refused(cli, tmp_path, monkeypatch, token):
    monkeypatch.setenv("HIERSQL_TOKEN", token)
    assert "The token is too short or has invalid" in cli("serve", tmp_path / "live.duckdb", status=1).err


def test_serve_without_extra_names_install_command(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "find_spec", lambda name: None if name == "fastapi" else True)
    message = cli("serve", tmp_path / "live.duckdb", status=1).err
    assert message == "Error: The HTTP server needs its extra: pip install 'hiersql[server]'\n"


def test_serve_warehouse_is_refused(cli):
    assert "not a published copy" in cli("serve", get_template()[0].path, status=1).err


@contextmanager
def start_server(path, *options):
    log_path = path.with_suffix(".log")
    command = [sys.executable, "-m", "hiersql", "serve", path, "--port", "0", "--threads", "1", *options]
    environment = os.environ | {"TMPDIR": str(path.parent)}
    with log_path.open("w") as log, subprocess.Popen(command, stderr=log, env=environment) as process:
        try:
            yield process, log_path
        finally:
            process.terminate()


@pytest.mark.costly
@pytest.mark.skipif(sys.platform == "win32", reason="replaces an open file")
def test_workers_follow_publish_and_share_metrics(tmp_path):
    warehouse, path = copy_template(tmp_path)
    with start_server(path, "--workers", "2", "--recommender", "shows") as (process, log_path):
        wait_until(lambda: log_path.read_text().count("Started server process") == 2, 120)
        base_url = re.search(r"http://127\.0\.0\.1:\d+", log_path.read_text())[0]
        # Without keep-alive, requests reach both workers.
        client = httpx.Client(base_url=base_url, headers={"Connection": "close"}, trust_env=False, timeout=60)
        request_count = 0

        def get_source():
            nonlocal request_count
            request_count += 1
            return client.get("/recommenders/shows/recommend?user=u1").json()["rows"][0]["source"]

        def read_metric(pattern):
            return float(re.search(rf"^hiersql_{pattern} (.*)", client.get("/metrics").text, re.MULTILINE)[1])

        assert {get_source() for _ in range(20)} == {"item_knn"}
        warehouse.erase("u1")
        warehouse.publish(path)
        wait_until(lambda: get_source() and read_metric('reloads_total{result="success"}') == 2)
        assert {get_source() for _ in range(20)} == {"popular"}
        wait_until(lambda: read_metric('request_duration_seconds_count{.*"recommend".*}') == request_count)
        published_at = datetime.fromisoformat(client.get("/health").json()["published_at"])
        assert read_metric("published_timestamp_seconds") == published_at.timestamp()
        with pytest.raises(httpx.TransportError):
            client.get("/health", headers={"X-Padding": "x" * 2_000_000})
        path.unlink()
        wait_until(lambda: client.get("/health").json()["status"] == "outdated")
        assert get_source() == "popular"
    assert process.returncode == 0
    assert not [entry for entry in tmp_path.iterdir() if entry.is_dir()]
    assert "user=u1" not in log_path.read_text()


@pytest.mark.costly
@pytest.mark.parametrize("workers", ["1", "2"])
def test_serve_unknown_recommender_exits_with_error(tmp_path, workers):
    _, path = copy_template(tmp_path)
    with start_server(path, "--workers", workers, "--recommender", "show") as (process, log_path):
        assert process.wait(120) == 1
    assert "Did you mean 'shows'" in log_path.read_text()
    assert "Traceback" not in log_path.read_text()
