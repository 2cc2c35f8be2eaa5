"""The public `Warehouse` class. Its methods, in one module per subject, validate their arguments and delegate.

Methods import what they call, so that a command loads only the libraries that it needs.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from hiersql.backends import create_backend
from hiersql.db import Store
from hiersql.serving.derived_state import refresh_after_upgrade
from hiersql.serving.request_methods import RequestMethods
from hiersql.utils import parallel
from hiersql.utils.device import Device, set_device
from hiersql.utils.errors import InvalidArgumentError
from hiersql.utils.forks import guard_methods_against_fork
from hiersql.warehouse.campaigns import CampaignMethods
from hiersql.warehouse.data import DataMethods
from hiersql.warehouse.evaluation import EvaluationMethods
from hiersql.warehouse.maintenance import MaintenanceMethods
from hiersql.warehouse.recommenders import RecommenderMethods
from hiersql.warehouse.reports import ReportMethods

if TYPE_CHECKING:
    import polars as pl


@guard_methods_against_fork
class Warehouse(
    DataMethods,
    EvaluationMethods,
    RecommenderMethods,
    CampaignMethods,
    ReportMethods,
    MaintenanceMethods,
    RequestMethods,
):
    """A warehouse: one DuckDB file with data, evaluation runs and recommenders. Create it with `connect`.

    The file is open only while a method reads or writes it, so there is nothing to close.

    A source is a path, a glob, a SELECT, or a polars, pandas or Arrow frame. Methods that read sources take
    `columns`, which maps a role to a column name or position, and the fields of `ReadOptions` as keywords.
    "DATABASE#TABLE" and "DATABASE#QUERY" read from a PostgreSQL URL or a SQLite file, and "-" from standard input.

    Methods raise `HiersqlError`, or one of its subclasses: `InvalidArgumentError`, `NotFoundError` for a missing
    file or an unknown name, and `WarehouseLockedError` if another process keeps the file locked for 5 seconds.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        memory: str | None = None,
        engine: Any = None,
        master: str | None = None,
    ) -> None:
        self.store = Store(path, memory, refresh_after_upgrade)
        self.backend = create_backend(self.store, engine, master)

    def __repr__(self) -> str:
        return f"Warehouse({str(self.path)!r})"

    def sql(self, query: str, /, *, write: bool = False, **values: Any) -> pl.DataFrame:
        """Run `query` on the warehouse, read-only unless `write` is set, and return the last statement's result.

        A keyword is bound to the parameter `$keyword`, and a frame becomes a table with the keyword's name.
        """
        with self.store.write() if write else self.store.read() as db:
            # The import is slow, and only a query on a delimited file needs it.
            if ".csv" in query.lower() or ".tsv" in query.lower():
                from hiersql.ingest.reader import unguard_query_files

                unguard_query_files(db, query)
            return db.run_user_query(query, **values)


def connect(
    path: str | os.PathLike[str],
    threads: int | None = None,
    memory: str | None = None,
    engine: Any = None,
    master: str | None = None,
    device: Device | None = None,
) -> Warehouse:
    """Return the warehouse at `path`. The first `load` creates the file.

    Args:
        threads: The maximum size of every thread pool of this process. Default: all CPUs.
        memory: DuckDB's memory limit, such as "4GB". Beyond it, DuckDB spills to disk.
        engine: "local" (the default), "spark" or a SparkSession. With Spark, `load`, `evaluate`, `tune`, `train`
            and `recommend` run on the cluster.
        master: The Spark master URL, such as "yarn".
        device: Where this process runs sasrec and LightGBM: "auto" (the default), "cpu" or "cuda".
    """
    if path == ":memory:":
        raise InvalidArgumentError("A warehouse is always a file. Name one, such as shop.duckdb.")
    if threads is not None:
        parallel.set_thread_limit(threads)
    if device is not None:
        set_device(device)
    return Warehouse(path, memory, engine, master)
