import pytest
from hypothesis import HealthCheck, settings

import hiersql
from hiersql.cli import main

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def warehouse(tmp_path):
    """A warehouse whose file does not exist yet."""
    return hiersql.connect(tmp_path / "w.duckdb")


@pytest.fixture
def cli(capsys):
    """A function that runs a command in this process, asserts its exit `status`, and returns `.out` and `.err`."""

    def run_command(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert (exit_info.value.code or 0) == status, captured.err
        return captured

    return run_command


@pytest.fixture(scope="session")
def full_warehouse(tmp_path_factory):
    """A small warehouse with every kind of content. Tests must modify only copies of it."""
    from fixtures.full_warehouse import build_full_warehouse

    return build_full_warehouse(tmp_path_factory.mktemp("full") / "w.duckdb")
