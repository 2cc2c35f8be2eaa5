"""The backends that run the jobs that read interactions: in this process, or on a Spark cluster."""

from typing import Any

from hiersql.backends.base import Backend
from hiersql.backends.local import LocalBackend
from hiersql.db import Store
from hiersql.utils.errors import InvalidArgumentError, make_unknown_name_error
from hiersql.utils.interface import format_option

_ENGINES = ("local", "spark")


def create_backend(store: Store, engine: Any, master: str | None) -> Backend:
    """Return the backend for `engine`: None, a name in `_ENGINES` or a SparkSession. `master` alone implies Spark."""
    if isinstance(engine, str) and engine not in _ENGINES:
        raise make_unknown_name_error("engine", engine, _ENGINES)
    if engine == "local" and master is not None:
        raise InvalidArgumentError(
            f"{format_option('master')} belongs to {format_option('engine', 'spark')}. "
            f"Omit it or {format_option('engine', 'local')}."
        )
    if engine in (None, "local") and master is None:
        return LocalBackend(store)
    from hiersql.backends.spark.session import create_engine

    spark_engine = create_engine(None if isinstance(engine, str) else engine, master)
    # This import needs pyspark, whose presence `create_engine` has checked.
    from hiersql.backends.spark.backend import SparkBackend

    return SparkBackend(store, spark_engine)
