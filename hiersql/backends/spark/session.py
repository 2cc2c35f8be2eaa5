"""The requirements of the Spark engine, and its lazily started session."""

import atexit
import os
import shutil
import sys
import warnings
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hiersql.backends.spark.private_api import set_executor_python
from hiersql.utils.errors import HiersqlError, InvalidArgumentError
from hiersql.utils.interface import format_option

_EXTRA_REQUIREMENT = "the extra (pip install 'hiersql[spark]')"
_JAVA_REQUIREMENT = "Java 17 or 21 (such as the package openjdk-17-jre-headless) on the PATH or at JAVA_HOME"
_DEFAULT_SETTINGS = {"spark.app.name": "hiersql", "spark.log.level": "ERROR"}
# A local master listens on the loopback interface only.
_LOCAL_MASTER_SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
}
_MAX_CAUSE_LENGTH = 400


class SparkEngine:
    """The caller's SparkSession, or one for `master` that starts on first use and stops at process exit."""

    def __init__(self, master: str | None = None, session: Any = None) -> None:
        self._master = master
        self._caller_session = session
        # The latest result of `parquet.shuffle_by_user`, by its inputs. Spark keeps a shuffle while its RDD exists.
        self.shuffled_logs: dict[tuple[Any, ...], Any] = {}

    @cached_property
    def session(self) -> Any:
        if self._caller_session is not None:
            return self._caller_session
        from py4j.protocol import Py4JError
        from pyspark.errors import PySparkException
        from pyspark.sql import SparkSession

        # No job uses pandas.
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        settings = _DEFAULT_SETTINGS | {"spark.ui.showConsoleProgress": str(sys.stderr.isatty()).lower()}
        if self._master is not None:
            settings["spark.master"] = self._master
        if (self._master or "").startswith("local"):
            settings |= _LOCAL_MASTER_SETTINGS
            os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        _set_spark_home()
        try:
            if (session := SparkSession.getActiveSession()) is None:
                session = SparkSession.builder.config(map=settings).getOrCreate()
                # The JVM's own shutdown hook would log pages of errors.
                atexit.register(_stop_session, session)
                _set_local_executor_python(session.sparkContext)
        except (Py4JError, PySparkException) as error:
            raise HiersqlError(
                f"Spark did not start: {get_root_cause(error)} Check {format_option('master')}. "
                f"It needs {_JAVA_REQUIREMENT}."
            ) from error
        active_master = session.sparkContext.master
        if self._master not in (None, active_master):
            raise InvalidArgumentError(
                f"This process already runs Spark on {active_master}. "
                f"Stop that session, or omit {format_option('master')} to use it."
            )
        return session


def create_engine(session: Any, master: str | None) -> SparkEngine:
    """Check that Spark can run here, and return its engine. `session` is a SparkSession or None."""
    if session is not None:
        # A Spark Connect session has no SparkContext.
        if master is not None or not hasattr(session, "sparkContext"):
            raise InvalidArgumentError(
                "engine must be 'local', 'spark', or a classic SparkSession without master."
            )
        return SparkEngine(session=session)
    if find_spec("pyspark") is None:
        raise HiersqlError(f"The engine spark needs {_EXTRA_REQUIREMENT}, and {_JAVA_REQUIREMENT}.")
    java_home = os.environ.get("JAVA_HOME")
    if not shutil.which(Path(java_home, "bin", "java") if java_home else "java"):
        raise HiersqlError(f"The engine spark needs {_JAVA_REQUIREMENT}.")
    if (master or "").startswith("sc://"):
        raise InvalidArgumentError(
            f"Spark Connect is not supported. Set {format_option('master')} to a URL such as yarn or spark://HOST:7077."
        )
    return SparkEngine(master)


def get_root_cause(error: Exception) -> str:
    """Return the first line of a Spark error, or of the Java exception that it wraps, as a sentence."""
    java_exception = getattr(error, "java_exception", None)
    message = str(error) if java_exception is None else java_exception.toString()
    first_line = message.strip().partition("\n")[0]
    return first_line[:_MAX_CAUSE_LENGTH].rstrip(".") + "."


def _stop_session(session: Any) -> None:
    from py4j.protocol import Py4JError

    with suppress(Py4JError, OSError):
        session.stop()


def _set_spark_home() -> None:
    """Without SPARK_HOME, the launch scripts of a pip installation ask the `python3` on the PATH where Spark is."""
    import pyspark

    package_directory = Path(pyspark.__file__).parent
    if (package_directory / "bin" / "spark-submit").exists():
        os.environ.setdefault("SPARK_HOME", str(package_directory))
        os.environ.setdefault("SPARK_SCALA_VERSION", "2.13")


def _set_local_executor_python(context: Any) -> None:
    """Make the executors of a local master run the driver's Python instead of the `python3` on the PATH."""
    if context.master.startswith("local") and "PYSPARK_PYTHON" not in os.environ:
        set_executor_python(context, sys.executable)
