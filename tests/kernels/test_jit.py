"""The kernel decorators: the disk cache, and the undocumented numba features of `numba_adapter`."""

import importlib
import os
import subprocess
import sys
from types import SimpleNamespace

import numba
import numpy as np
import pytest

from hiersql.kernels import cache, jit, numba_adapter

IMPORTS = "from hiersql.kernels.jit import jit_kernel, jit_internal, jit_no_refcount\n"
INCREMENT = "@jit_kernel\ndef increment(value): return value + 1\n"


@pytest.fixture
def import_kernels(tmp_path, monkeypatch):
    """Return a function that writes modules and imports the last one, as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module_names = set()

    def unload_modules():
        for name in module_names:
            sys.modules.pop(name, None)
            cache._hash_by_module.pop(name, None)

    def write_and_import(**sources):
        unload_modules()
        module_names.update(sources)
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(IMPORTS + source)
        importlib.invalidate_caches()
        return importlib.import_module(list(sources)[-1])

    yield write_and_import
    unload_modules()


def run_python(code, directory, **environment):
    """Run `code` in a new process, and return what it prints."""
    command = [sys.executable, "-B", "-c", code]
    return subprocess.check_output(command, cwd=directory, env=os.environ | environment, text=True).strip()


def list_cache_files(dispatcher):
    return sorted(path.name for path in numba_adapter.get_cache_directory(dispatcher).glob("*.nb[ic]"))


def test_cache_with_unchanged_source_is_reused(import_kernels):
    assert import_kernels(sample=INCREMENT).increment(1) == 2
    increment = import_kernels(sample=INCREMENT).increment
    assert increment(1) == 2
    assert increment.stats.cache_hits and not increment.stats.cache_misses


def test_cache_after_change_of_indirect_callee_is_invalidated(import_kernels):
    callers = {
        "middle": "import callee\n@jit_kernel\ndef forward(value): return callee.increment(value)",
        "caller": "from middle import forward\n@jit_kernel\ndef compute(value): return forward(value)",
    }
    assert import_kernels(callee=INCREMENT, **callers).compute(1) == 2
    assert import_kernels(callee=INCREMENT.replace("+ 1", "+ 20"), **callers).compute(1) == 21


def test_cache_after_removal_of_argument_type_is_not_unpickled(import_kernels):
    source = (
        "from collections import namedtuple\nOld = namedtuple('Old', 'value')\n"
        "@jit_kernel\ndef get_value(record): return record.value\nresult = get_value(Old(1))"
    )
    assert import_kernels(sample=source).result == 1
    assert import_kernels(sample=source.replace("Old", "New")).result == 1


def test_cache_after_source_change_deletes_only_outdated_files(import_kernels):
    other = import_kernels(sample_other=INCREMENT).increment
    other(1)
    other_files = list_cache_files(other)
    for source in INCREMENT, "\n" + INCREMENT.replace("+ 1", "+ 2"):
        increment = import_kernels(sample=source).increment
        increment(1)
        assert len(list_cache_files(increment)) == 2 * len(other_files) > 0
    assert set(other_files) < set(list_cache_files(increment))


@pytest.mark.costly
@pytest.mark.parametrize("writable", ["source", "home", "numba_cache_dir", None])
def test_cache_uses_writable_directory_and_shares_it_with_user_code(tmp_path, writable):
    for name in "source", "home", "numba_cache_dir":
        (tmp_path / name).mkdir()
    # A file in the place of a directory makes it unwritable, even for root.
    if writable != "source":
        (tmp_path / "source" / "__pycache__").touch()
    if writable is None:
        (tmp_path / "home" / "numba").touch()
    user_code = "import numba\n@numba.njit(cache=True)\ndef negate(value): return -value\nnegate(1)\n"
    (tmp_path / "source" / "user_code.py").write_text(user_code if writable else "")
    (tmp_path / "source" / "sample.py").write_text(IMPORTS + INCREMENT)
    output = run_python(
        "import sample, user_code; print(sample.increment(1))",
        tmp_path / "source",
        XDG_CACHE_HOME=str(tmp_path / "home"),
        NUMBA_CACHE_DIR=str(tmp_path / writable) if writable == "numba_cache_dir" else "",
    )
    assert output == "2"
    index_files = list(tmp_path.rglob("*.nbi"))
    assert [path.relative_to(tmp_path).parts[0] for path in index_files] == (
        [writable] * 2 if writable else []
    )
    assert len({path.parent for path in index_files}) <= 1


def test_adapter_cache_hit_does_not_import_compiler(import_kernels, tmp_path):
    import_kernels(sample=INCREMENT).increment(1)
    code = "import sys, sample; print(sample.increment(1), 'scipy.linalg' in sys.modules)"
    assert run_python(code, tmp_path) == "2 False"


@pytest.mark.costly
def test_adapter_cache_hit_of_allocating_kernel_does_not_import_numpy_support(import_kernels, tmp_path):
    source = "import numpy as np\n@jit_kernel\ndef sum_ones(size): return np.ones(size).sum()"
    assert import_kernels(sample=source).sum_ones(3) == 3
    code = "import sys, sample; print(sample.sum_ones(4), 'numba.np.arraymath' in sys.modules)"
    assert run_python(code, tmp_path) == "4.0 False"


def test_adapter_callee_gets_no_machine_code_and_links_from_cache(import_kernels):
    callee = "@jit_internal\ndef multiply(left, right): return left * right\n"
    caller = (
        "from callee import multiply\n@jit_kernel\ndef compute(value): return multiply(value, value) + {}"
    )
    module = import_kernels(callee=callee, caller=caller.format(1))
    assert module.compute(3) == 10
    assert "available_externally" in module.multiply.inspect_llvm(module.multiply.signatures[0])
    module = import_kernels(callee=callee, caller=caller.format(20))
    assert module.compute(3) == 29
    assert module.multiply.stats.cache_hits and module.compute.stats.cache_misses


@pytest.mark.costly
def test_adapter_leaves_compilation_of_user_code_unchanged(import_kernels):
    source = "import numpy as np\n@jit_kernel\ndef sum_ones(size): return np.ones(size).sum()"
    kernel = import_kernels(sample=source).sum_ones
    assert kernel(3) == 3
    function = numba.njit(lambda size: np.ones(size).sum())
    assert function(5) == 5
    assert "optnone" in kernel.inspect_llvm(kernel.signatures[0])
    assert "optnone" not in function.inspect_llvm(function.signatures[0])


def test_adapter_two_processes_never_choose_same_data_file(import_kernels):
    """The second import stands for a process that read the index before the first one wrote it."""
    increment = import_kernels(sample=INCREMENT).increment
    increment(1)
    next(numba_adapter.get_cache_directory(increment).glob("*.nbi")).unlink()
    assert import_kernels(sample=INCREMENT).increment(1.5) == 2.5
    assert sum(name.endswith(".nbc") for name in list_cache_files(increment)) == 2


def test_first_compilation_calls_callbacks_once(import_kernels, monkeypatch):
    calls = []
    monkeypatch.setattr(jit, "first_compilation_callbacks", [lambda: calls.append("called")])
    monkeypatch.setattr(jit._compilation_listener, "has_logged", False)
    increment = import_kernels(sample=INCREMENT).increment
    assert (increment(1), increment(1.5), calls) == (2, 2.5, ["called"])


def test_adapter_options_are_supported_by_installed_numba(import_kernels):
    assert numba_adapter.get_compiler_options(count_references=False, is_python_callable=False) == {
        "_nrt": False,
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
    }
    source = "import numpy as np\n@jit_no_refcount\ndef allocate(size): return np.empty(size).size"
    with pytest.raises(numba.TypingError):
        import_kernels(sample=source).allocate(1)


def test_adapter_without_undocumented_features_still_compiles_and_caches(import_kernels, monkeypatch):
    monkeypatch.setattr(numba_adapter, "_target_options", numba_adapter._resolve_name("numba:removed"))
    monkeypatch.setattr(numba_adapter, "_runtime", numba_adapter._resolve_name("numba.removed:rtsys"))
    monkeypatch.setattr(numba_adapter, "_supports_kernel_library", lambda codegen: False)
    source = (
        "@jit_internal\ndef get_first(array): return array[0]\n"
        "@jit_no_refcount\ndef double_first(array): return 2 * get_first(array)"
    )
    for is_cached in False, True:
        double_first = import_kernels(sample=source).double_first
        assert double_first(np.array([3])) == 6
        assert "_nrt" not in double_first.targetoptions
        assert bool(double_first.stats.cache_hits) == is_cached


def test_adapter_ignores_dispatcher_without_cache_attributes():
    dispatcher = SimpleNamespace()
    numba_adapter.enable_fast_cache_loading(dispatcher)
    numba_adapter.make_cache_files_unique(dispatcher)
    assert numba_adapter.get_cache_directory(dispatcher) is None
