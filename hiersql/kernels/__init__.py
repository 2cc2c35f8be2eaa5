"""The numba kernels that several packages share."""

from collections.abc import Callable

# Called when this process first compiles a kernel that it can cache. They are set without importing numba.
first_compilation_callbacks: list[Callable[[], None]] = []
