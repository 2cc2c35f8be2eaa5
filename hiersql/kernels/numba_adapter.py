"""The only module that uses undocumented parts of numba. Each has no documented substitute of equal speed.

| part | benefit | behaviour if numba removes it |
| --- | --- | --- |
| the option `_nrt` | no reference counting, which costs as much as a short row | reference counting |
| the options `no_cpython_wrapper`, `no_cfunc_wrapper` | shorter compilation | unused wrappers are compiled |
| `JITCodeLibrary`, `_library_class` | a callee is optimized in its Python-callable callers only | longer compilation |
| `Dispatcher._cache`, `rtsys` | a cache hit imports neither the compiler nor scipy.linalg | a slower start |
| `_cache_file._data_name` | processes never share a data file | concurrent compilations can mix up signatures |
| `Dispatcher.stats` | locates outdated cache files | they are not deleted |

tests/kernels/test_jit.py checks that each is in effect, and that kernels run without.
"""

import pkgutil
import secrets
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding
from numba.core.compiler import Compiler


def _resolve_name(name: str) -> Any:
    """Return the object `module:attribute`, or None if it does not exist."""
    try:
        return pkgutil.resolve_name(name)
    except ImportError, AttributeError:
        return None


_target_options = _resolve_name("numba.core.cpu:CPUTargetOptions")
_runtime = _resolve_name("numba.core.runtime:rtsys")
_BaseLibrary: Any = _resolve_name("numba.core.codegen:JITCodeLibrary") or object
_WRAPPER_PREFIX = "_ZN7cpython"  # of the mangled name of a function that unboxes Python arguments
_EXPORTED_LINKAGES = (binding.Linkage.external, binding.Linkage.common)


def get_compiler_options(*, count_references: bool, is_python_callable: bool) -> dict[str, bool]:
    """Return those undocumented options of `numba.njit` that the installed numba supports."""
    options = {
        # Always explicit, since a callee would otherwise inherit `_nrt=False` from its caller.
        "_nrt": count_references,
        "no_cpython_wrapper": not is_python_callable,
        "no_cfunc_wrapper": True,
    }
    return {name: value for name, value in options.items() if hasattr(_target_options, name)}


class _KernelLibrary(_BaseLibrary):
    """The LLVM module of one function, which is optimized and compiled to machine code only if Python can call it.

    numba links a copy of each callee into its caller, so by default it repeats both steps at every level of calls.
    """

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        """Like numba's method, but it builds no pipeline for a declaration, and only a short one for a wrapper."""
        module.data_layout = self._final_module.data_layout
        for function in module.functions:
            if function.is_declaration:
                continue
            builder = self.codegen._pass_builder()
            if function.name.startswith(_WRAPPER_PREFIX):
                manager = binding.create_new_function_pass_manager()
                manager.add_sroa_pass()
                manager.add_instruction_combine_pass()
                manager.add_simplify_cfg_pass()
            else:
                manager = builder.getFunctionPassManager()
            manager.add_refprune_pass()
            manager.run(function, builder)

    def _optimize_final_module(self) -> None:
        definitions = [function for function in self._final_module.functions if not function.is_declaration]
        wrappers = [function for function in definitions if function.name.startswith(_WRAPPER_PREFIX)]
        for wrapper in wrappers:
            # A wrapper is often longer than its kernel, and spends its time in calls to CPython.
            wrapper.add_function_attribute("noinline")
            wrapper.add_function_attribute("optnone")
        if wrappers:
            super()._optimize_final_module()
            return
        self._shared_module = self._final_module.clone()  # the copy that callers link
        # A caller then drops what it does not use. A remaining variable that holds a callee's environment would
        # import the callee's module on every cache hit, which for numpy's functions means scipy.linalg.
        for value in [*self._shared_module.functions, *self._shared_module.global_variables]:
            if not value.is_declaration and value.linkage in _EXPORTED_LINKAGES:
                value.linkage = binding.Linkage.linkonce_odr
        for function in definitions:
            function.linkage = binding.Linkage.available_externally  # LLVM emits no machine code for it


class KernelCompiler(Compiler):
    """numba's compiler, with `_KernelLibrary` for a kernel and for the parts of numpy that it is the first to call."""

    def compile_extra(self, function: Any) -> Any:
        codegen = self.state.targetctx.codegen()
        if not _supports_kernel_library(codegen):
            return super().compile_extra(function)
        # numba's compiler lock is held, so no other thread compiles with this class.
        previous_class, codegen._library_class = codegen._library_class, _KernelLibrary
        try:
            return super().compile_extra(function)
        finally:
            codegen._library_class = previous_class


@cache
def _supports_kernel_library(codegen: Any) -> bool:
    return (
        getattr(codegen, "_library_class", None) is _BaseLibrary
        and hasattr(codegen, "_pass_builder")
        and {"_final_module", "_shared_module"} <= vars(codegen.create_library("probe")).keys()
    )


def enable_fast_cache_loading(dispatcher: Any) -> None:
    """Make `dispatcher` initialize only numba's runtime before it loads cached code, and not the whole compiler."""
    try:
        disk_cache = dispatcher._cache
        load_with_compiler = disk_cache.load_overload
    except AttributeError:
        return

    def load_overload(*arguments: Any, **keywords: Any) -> Any:
        try:
            signature, target_context = arguments
            _runtime.initialize(target_context)
            return disk_cache._load_overload(signature, target_context, **keywords)
        except Exception:
            # numba's own method raises the error again, unless a change of the private API caused it.
            return load_with_compiler(*arguments, **keywords)

    with suppress(AttributeError):
        disk_cache.load_overload = load_overload


def make_cache_files_unique(dispatcher: Any) -> None:
    """Give each data file of `dispatcher` a random name.

    numba takes the first unused number without a lock, so two processes can store two signatures in the same file.
    """
    with suppress(AttributeError):
        cache_file = dispatcher._cache._cache_file
        get_numbered_name = cache_file._data_name
        cache_file._data_name = lambda _: get_numbered_name(secrets.randbits(48))


def get_cache_directory(dispatcher: Any) -> Path | None:
    """Return the directory of the cache files of `dispatcher`, or None if it has none or numba does not report it."""
    directory = getattr(getattr(dispatcher, "stats", None), "cache_path", None)
    return Path(directory) if directory else None
