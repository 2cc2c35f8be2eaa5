"""The only module that uses private attributes of PySpark. Each use says why it has no public substitute."""

from typing import Any


def set_executor_python(context: Any, executable: str) -> None:
    """Set the interpreter of the Python workers of a running SparkContext.

    The public PYSPARK_PYTHON is read when the context is created. The master may come from Spark's own
    configuration, so whether the executors are on this machine is known only afterwards.
    """
    context.pythonExec = executable


class HadoopFileSystem:
    """The file system of `url`, with Spark's Hadoop configuration. All paths are URLs.

    PySpark has no public API to list, rename or delete files. `pyarrow.fs` lacks Spark's credentials and
    connectors, and needs libhdfs for HDFS.
    """

    def __init__(self, context: Any, url: str) -> None:
        self._to_path = context._jvm.org.apache.hadoop.fs.Path
        self._file_system = self._to_path(url).getFileSystem(context._jsc.hadoopConfiguration())

    def exists(self, url: str) -> bool:
        return self._file_system.exists(self._to_path(url))

    def count_entries(self, url: str) -> int:
        """Return the number of entries of a directory, or 1 for a file."""
        return len(self._file_system.listStatus(self._to_path(url)))

    def create_empty_file(self, url: str) -> None:
        self._file_system.create(self._to_path(url)).close()

    def rename(self, source_url: str, destination_url: str) -> bool:
        """Return whether the rename succeeded."""
        return self._file_system.rename(self._to_path(source_url), self._to_path(destination_url))

    def delete_recursively(self, url: str) -> None:
        """Delete `url` if it exists."""
        self._file_system.delete(self._to_path(url), True)
