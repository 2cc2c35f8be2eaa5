"""The project steps that write a method's rows to `output`."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any

import polars as pl

from hiersql.databases.output import write_output
from hiersql.utils.table_output import OutputFile
from hiersql.warehouse import Warehouse


def add_output(method: Callable[..., pl.DataFrame], is_required: bool) -> Callable[..., None]:
    """Return a step function with the keywords of `method`, and `output` and `exact_text`."""

    def run_step(
        warehouse: Warehouse, *, output: str | None = None, exact_text: bool = False, **keywords: Any
    ) -> None:
        rows = method(warehouse, **keywords)
        if output is not None:
            write_output(rows, OutputFile(output, exact_text=exact_text))

    added_parameters = [
        Parameter("output", Parameter.KEYWORD_ONLY, default=Parameter.empty if is_required else None),
        Parameter("exact_text", Parameter.KEYWORD_ONLY, default=False),
    ]
    parameters = [*signature(method).parameters.values(), *added_parameters]
    run_step.__signature__ = signature(method).replace(  # type: ignore[attr-defined]
        parameters=sorted(parameters, key=lambda parameter: parameter.kind)
    )
    return run_step


def run_query(warehouse: Warehouse, query: str, write: bool = False) -> pl.DataFrame:
    return warehouse.sql(query, write=write)
