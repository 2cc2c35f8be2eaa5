"""Validation of a project's models. It imports numba and scipy, which takes as long as the load of a small log."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from hiersql.backends import LocalBackend
from hiersql.project.config import Step
from hiersql.utils import parallel
from hiersql.utils.errors import HiersqlError
from hiersql.warehouse import Warehouse

# What these steps would otherwise import when they start.
_MODULES_BY_SECTION = {
    "evaluate": ("pyarrow", "hiersql.evaluation.runs"),
    "train": ("pyarrow", "hiersql.serving.training", "hiersql.serving.sql_templates"),
    "recommend": ("hiersql.serving.recommendations",),
}


def check_models(project_path: Path, steps: list[Step]) -> None:
    """Raise if a step has an unknown model or an invalid parameter."""
    for step in steps:
        if "model" in step.keywords:
            from hiersql.models.configs import create_config, expand_grid

            validate_model = create_config if step.section == "train" else expand_grid
            try:
                validate_model(step.keywords["model"], step.keywords.get("set", {}))
            except HiersqlError as error:
                raise type(error)(f"{project_path}, [{step.section}]: {error}") from None


@contextmanager
def check_models_with_first_step(
    project_path: Path, steps: list[Step], warehouse: Warehouse
) -> Iterator[None]:
    """Run `check_models` before the block, which runs the first step, can change anything.

    A load that creates the warehouse runs beside the check, and gives the file its name only after it.
    """
    if not _can_overlap(steps[0], warehouse):
        check_models(project_path, steps)
        yield
        return
    warehouse.store.creation_check = partial(_check_and_import, project_path, steps)
    try:
        yield
    finally:
        warehouse.store.creation_check = None
        # Another process may have created the file first. This also raises the error without the step's prefix.
        check_models(project_path, steps)


def _check_and_import(project_path: Path, steps: list[Step]) -> None:
    check_models(project_path, steps)
    for step in steps:
        for module in _MODULES_BY_SECTION.get(step.section, ()):
            import_module(module)


def _can_overlap(step: Step, warehouse: Warehouse) -> bool:
    """A load into an existing file may import the same modules, and a download cannot be interrupted."""
    return (
        step.section == "load"
        and parallel.get_thread_count() > 1
        and isinstance(warehouse.backend, LocalBackend)
        and not warehouse.path.exists()
        and _names_only_files([step.keywords.get(part, []) for part in ("interactions", "items", "users")])
    )


def _names_only_files(source: Any) -> bool:
    if isinstance(source, dict | list):
        return all(map(_names_only_files, source.values() if isinstance(source, dict) else source))
    return isinstance(source, str) and any(glob.iglob(source))  # noqa: PTH207
