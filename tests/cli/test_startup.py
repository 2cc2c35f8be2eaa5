"""A command imports, builds and compiles only what it needs."""

import subprocess
import sys

import jinja2
import pytest
import typer

from hiersql.db import instances, prestart_instance, queries
from hiersql.serving import sql_templates


@pytest.mark.costly
def test_project_and_load_modules_import_no_model_library():
    code = "import sys, hiersql.project, hiersql.backends.load_job; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "hiersql.ingest.loader" in modules
    assert not {"numba", "scipy", "jinja2"} & set(modules)


def test_main_builds_only_requested_command(cli, monkeypatch):
    names, build_command = [], typer.main.get_command_from_info

    def record_command(command_info, **options):
        names.append(command_info.name)
        return build_command(command_info, **options)

    monkeypatch.setattr(typer.main, "get_command_from_info", record_command)
    assert "Usage: hiersql sql" in cli("sql", "--help").out
    assert names == ["sql"]


def test_connect_uses_prestarted_instance(monkeypatch):
    with instances.connect():
        instances._idle_instances.clear()
    prestart_instance("1GiB")
    monkeypatch.delattr("duckdb.connect")
    with instances.connect("1GiB") as connection:
        assert connection.execute("SELECT current_setting('memory_limit')").fetchall() == [("1.0 GiB",)]


def test_template_is_compiled_again_only_after_change(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(queries, "ROOT", tmp_path)
    (tmp_path / "templates").mkdir()
    sources, compile_source = [], jinja2.Environment.compile

    def record_source(environment, source, *arguments):
        sources.append(source)
        return compile_source(environment, source, *arguments)

    def render_in_new_process(source):
        (tmp_path / "templates" / "sample.sql.j2").write_text(source)
        sql_templates._get_environment.cache_clear()
        return sql_templates.render_template("sample", name="it's")

    monkeypatch.setattr(jinja2.Environment, "compile", record_source)
    results = [render_in_new_process(source) for source in ("{{ name }}", "{{ name }}", "{{ name }}, 1")]
    assert results == ["'it''s'", "'it''s'", "'it''s', 1"]
    assert sources == ["{{ name }}", "{{ name }}, 1"]
