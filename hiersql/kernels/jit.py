"""The decorators of all numba kernels. Kernels release the GIL, so `parallel.parallel_for` can run them in threads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, event

from hiersql.kernels import cache, first_compilation_callbacks, numba_adapter
from hiersql.utils.logging import logger

# In a kernel this cast returns a machine integer, which mypy should accept as an `int`.
int64: Any = np.int64

_DEFAULT_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "pipeline_class": numba_adapter.KernelCompiler,
    # Unless these are set, a callee inherits them from whichever caller is compiled first.
    "fastmath": False,
    "forceinline": False,
}


def jit_kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    count_references: bool = True,
    is_python_callable: bool = True,
    **options: Any,
) -> Any:
    """Compile `function` on first use and cache it on disk. `options` are those of `numba.njit`."""
    if function is None:
        return partial(
            jit_kernel, count_references=count_references, is_python_callable=is_python_callable, **options
        )
    options |= numba_adapter.get_compiler_options(
        count_references=count_references, is_python_callable=is_python_callable
    )
    decorate = partial(numba.njit, **_DEFAULT_OPTIONS | options)
    cache.append_source_hash(function)
    try:
        dispatcher = decorate(cache=True)(function)
    except RuntimeError:  # no cache directory is writable
        _compilation_listener.is_cache_writable = False
        return decorate()(function)
    numba_adapter.enable_fast_cache_loading(dispatcher)
    numba_adapter.make_cache_files_unique(dispatcher)
    return dispatcher


# For a kernel that neither allocates nor returns an array. Reference counting costs as much as a short row.
jit_no_refcount = partial(jit_kernel, count_references=False)
# For such a kernel that only other kernels call. It compiles faster, but a call from Python would crash.
jit_internal = partial(jit_no_refcount, is_python_callable=False)
# For a short internal kernel. LLVM inlines it, whereas numba's `inline="always"` compiles it again at every call site.
jit_inline = partial(jit_internal, forceinline=True)


def _define_prefetch(typing_context: Any, array_type: Any, index_type: Any) -> Any:
    """In a kernel, `prefetch(array, index)` loads that element into the CPU cache. `index` may be out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = cgutils.create_struct_proxy(array_type)(context, builder, value=arguments[0])
        address = builder.bitcast(builder.gep(array.data, [arguments[1]]), ir.IntType(8).as_pointer())
        flag_type = ir.IntType(32)
        flags = [flag_type(0), flag_type(3), flag_type(1)]  # read access, maximum locality, data cache
        function_type = ir.FunctionType(ir.VoidType(), [address.type, flag_type, flag_type, flag_type])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        builder.call(function, [address, *flags])

    return numba.void(array_type, numba.int64), generate_code


def _define_count_trailing_zeros(typing_context: Any, bits_type: Any) -> Any:
    """In a kernel, `count_trailing_zeros(bits)` is the index of the lowest set bit. `bits` must not be 0."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return numba.uint64(numba.uint64), generate_code


prefetch: Any = extending.intrinsic(_define_prefetch)
count_trailing_zeros: Any = extending.intrinsic(_define_count_trailing_zeros)


class _CompilationListener(event.Listener):
    """On a cache miss, announces once that kernels are compiled, and deletes the module's outdated cache files."""

    has_logged = False
    is_cache_writable = True

    def on_start(self, compile_event: event.Event) -> None:
        dispatcher = compile_event.data["dispatcher"]
        if not cache.has_source_hash(dispatcher.py_func):
            return
        if not self.has_logged:
            self.has_logged = True
            detail = (
                "later runs reuse them"
                if self.is_cache_writable
                else "set NUMBA_CACHE_DIR to a writable directory to reuse them in later runs"
            )
            logger.info(f"Compiling kernels for this machine; {detail}.")
            for callback in first_compilation_callbacks if self.is_cache_writable else ():
                callback()
        if cache_directory := numba_adapter.get_cache_directory(dispatcher):
            cache.delete_outdated_files(dispatcher.py_func, cache_directory)

    def on_end(self, compile_event: event.Event) -> None:
        pass


_compilation_listener = _CompilationListener()
event.register("numba:compile", _compilation_listener)
