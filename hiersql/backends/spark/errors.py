"""Translating Spark's errors, which hold an executor's exception only as the text of its traceback."""

import re

from hiersql.backends.spark.session import get_root_cause
from hiersql.utils import errors
from hiersql.utils.errors import HiersqlError

# An exception's class and message, which ends before a blank line or the Java stack trace.
_EXCEPTION_PATTERN = re.compile(
    r"^(hiersql\.[\w.]+|[\w.]+(?:Error|Exception)): (.*?)$(?=\n\s*\n|\n\s+at |\s*\Z)", re.M | re.S
)


def translate_error(error: Exception) -> HiersqlError:
    """Return hiersql's own error if an executor raised one, and otherwise a one-line summary of `error`."""
    traceback = str(error).partition("Traceback (most recent call last):")[2]
    exceptions = _EXCEPTION_PATTERN.findall(traceback)
    if not exceptions:
        return HiersqlError(f"Spark failed: {get_root_cause(error)}")
    for class_name, message in exceptions:
        if class_name.startswith("hiersql."):
            error_class = getattr(errors, class_name.rpartition(".")[2], HiersqlError)
            return error_class(message)
    class_name, message = exceptions[0]
    first_line = message.partition("\n")[0].rstrip(".")
    summary = f"An executor failed: {class_name}: {first_line}."
    if class_name == "ModuleNotFoundError":
        summary += " Install it in every executor's Python, which PYSPARK_PYTHON names."
    return HiersqlError(summary)
