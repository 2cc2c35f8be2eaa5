"""Arguments that several commands share."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from hiersql.cli.option_groups import OptionGroup
from hiersql.utils import parallel
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.urls import get_url_scheme

if TYPE_CHECKING:
    from hiersql.warehouse import Warehouse

RecommenderName = Annotated[str, typer.Argument(metavar="RECOMMENDER", help="The recommender's name.")]
Target = Annotated[str, typer.Option(help="What to recommend: items, HIERARCHY or HIERARCHY.LEVEL.")]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The random seed.")]
Threads = Annotated[int | None, typer.Option(help="The maximum number of threads. Default: all CPUs.")]
Memory = Annotated[
    str | None, typer.Option(help="DuckDB's memory limit, such as 4GB. Beyond it, DuckDB spills to disk.")
]
DeviceOption = Annotated[
    Literal["auto", "cpu", "cuda"] | None,
    typer.Option(help="Where sasrec and LightGBM run. Default: auto, a GPU if there is one."),
]
_WarehousePath = Annotated[Path, typer.Argument(metavar="W", help="The warehouse file.")]


def apply_thread_limit(threads: int | None) -> None:
    """Call this before any heavy import, since some thread pools are sized when their library loads."""
    if threads is not None:
        parallel.set_thread_limit(threads)


def prepare_process(threads: int | None, memory: str | None) -> None:
    """Apply the thread limit, and start DuckDB while the command imports its other libraries."""
    apply_thread_limit(threads)
    from hiersql.db import prestart_instance

    prestart_instance(memory)


def _connect_with_engine(
    warehouse_path: _WarehousePath,
    threads: Threads = None,
    memory: Memory = None,
    engine: Annotated[
        Literal["local", "spark"] | None, typer.Option(help="The execution engine. Default: local.")
    ] = None,
    master: Annotated[
        str | None, typer.Option(metavar="URL", help="The Spark master URL, such as yarn.")
    ] = None,
) -> "Warehouse":  # noqa: UP037
    prepare_process(threads, memory)
    from hiersql.warehouse import connect

    return connect(warehouse_path, memory=memory, engine=engine, master=master)


def _connect_local(
    warehouse_path: _WarehousePath, threads: Threads = None, memory: Memory = None
) -> "Warehouse":  # noqa: UP037
    return _connect_with_engine(warehouse_path, threads, memory)


def _connect_for_frames(warehouse: Annotated["Warehouse", OptionGroup(_connect_local)]) -> "Warehouse":  # noqa: UP037
    """Import polars while DuckDB starts. The first query would import it later, with the file locked."""
    import_module("polars")
    return warehouse


EngineWarehouse = Annotated["Warehouse", OptionGroup(_connect_with_engine)]
LocalWarehouse = Annotated["Warehouse", OptionGroup(_connect_for_frames)]
RowsOnlyWarehouse = Annotated["Warehouse", OptionGroup(_connect_local)]


def _connect_with_device(warehouse: EngineWarehouse, device: DeviceOption = None) -> "Warehouse":  # noqa: UP037
    if device is not None:
        from hiersql.utils.device import set_device

        set_device(device)
    return warehouse


def make_repeated_option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=f"{help} May be repeated.")


def _parse_parameter_values(
    assignments: Annotated[
        list[str] | None, make_repeated_option("NAME=V", "Set a parameter, such as k=50.", "--set")
    ] = None,
) -> dict[str, str]:
    return parse_pairs("--set", assignments)


AnyWarehouse = Annotated["Warehouse", OptionGroup(_connect_with_device)]
ParameterValues = Annotated[dict[str, str], OptionGroup(_parse_parameter_values)]


def parse_pairs(option: str, pairs: list[str] | None) -> dict[str, str]:
    """Parse the `pairs` of the repeated NAME=VALUE option `option` into a dict."""
    value_by_name: dict[str, str] = {}
    for pair in pairs or []:
        name, separator, value = pair.partition("=")
        name = name.strip()
        # The = of a bare URL may be inside its password.
        if not separator or not name or get_url_scheme(name):
            raise InvalidArgumentError(f"{option} takes NAME=VALUE, not {pair!r}.")
        if name in value_by_name:
            hint = (
                " If the tables differ, qualify the role, as in items.item=NAME."
                if option == "--column"
                else ""
            )
            raise InvalidArgumentError(f"{option} names {name!r} twice. Pass it once.{hint}")
        value_by_name[name] = value
    return value_by_name
