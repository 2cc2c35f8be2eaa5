"""Execution of a project's steps."""

import os
from contextlib import chdir
from pathlib import Path

from hiersql.project import config
from hiersql.project.model_checks import check_models_with_first_step
from hiersql.utils.device import Device
from hiersql.utils.errors import HiersqlError
from hiersql.utils.interface import set_interface
from hiersql.utils.logging import logger
from hiersql.warehouse import Warehouse, connect


def run(
    project: str | os.PathLike[str],
    threads: int | None = None,
    memory: str | None = None,
    device: Device | None = None,
) -> Warehouse:
    """Run the steps of the TOML file `project`, and return its warehouse.

    Paths in the file, including those in its queries, are relative to its directory. `threads`, `memory` and
    `device` override the file's settings; see `connect`.
    """
    path = Path(project).expanduser()
    # A project file's keys are the Python keywords, so messages name those even on the command line.
    with set_interface(is_command_line=False):
        settings, steps = config.read_project(path)
        with chdir(path.parent):
            warehouse = connect(
                settings.warehouse or path.with_suffix(".duckdb").name,
                threads or settings.threads,
                memory or settings.memory,
                settings.engine,
                settings.master,
                device or settings.device,
            )
            with check_models_with_first_step(path, steps, warehouse):
                _run_step(path, steps, 0, warehouse)
            for index in range(1, len(steps)):
                _run_step(path, steps, index, warehouse)
    return warehouse


def _run_step(project_path: Path, steps: list[config.Step], index: int, warehouse: Warehouse) -> None:
    step = steps[index]
    logger.info(f"[{index + 1}/{len(steps)}] {step}")
    try:
        step.apply(warehouse)
    except HiersqlError as error:
        raise type(error)(f"{project_path}, {step}: {error}") from error
