"""Standard input as a source."""

import shutil
import sys
import weakref
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from hiersql.utils.atomic_write import create_temporary_directory
from hiersql.utils.errors import InvalidArgumentError

_GZIP_MAGIC = b"\x1f\x8b"


class StandardInput:
    name = "standard input"

    @cached_property
    def path(self) -> Path:
        """A copy of the input that lives as long as this object, since a source may be opened twice."""
        if sys.stdin is None or sys.stdin.closed:
            raise InvalidArgumentError(
                "Standard input is closed or was read already. Pass - for one source at most."
            )
        if sys.stdin.isatty():
            raise InvalidArgumentError(
                "- reads standard input, which is a terminal. Pipe or redirect a file into it."
            )
        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close)
        directory = cleanup.enter_context(create_temporary_directory())
        # Closing marks the input as read. The file descriptor stays open.
        with sys.stdin.buffer as stream:
            magic = stream.read(len(_GZIP_MAGIC))
            if not magic:
                raise InvalidArgumentError("Standard input is empty. Check the command that writes to it.")
            path = directory / ("input.gz" if magic == _GZIP_MAGIC else "input")
            with path.open("wb") as output:
                output.write(magic)
                shutil.copyfileobj(stream, output)
        return path
