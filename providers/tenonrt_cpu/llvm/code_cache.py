"""Caches machine code in the process and on disk. It holds no weights, and a lost entry is only compiled again."""

from __future__ import annotations

import hashlib
import inspect
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite

import tenonrt.dims
import tenonrt_loops
from tenonrt.platform import count_usable_cpus
from tenonrt.plugin import InterruptibleLock
from tenonrt_cpu.cache_sizes import get_target_cache_sizes
from tenonrt_cpu.llvm.loaded_functions import LoadedFunctions, ObjectCode
from tenonrt_cpu.llvm.machine import LLVM_LOCK, get_host_machine, link_object
from tenonrt_cpu.llvm.parallel_compiler import ModuleBuilder, compile_modules
from tenonrt_loops.disk_cache import load_or_build, read_entry, write_entry

MAX_UNUSED_LIBRARIES = 128
"""How many libraries stay loaded although no session uses them."""
_LOADS_PER_EVICTION = 32
_PROVIDER_DIRECTORY = Path(__file__).parent.parent


# In LRU order. Unloading takes `LLVM_LOCK`, so `load_functions` does it, and no finalizer.
_libraries: dict[str, tuple[Any, ObjectCode]] = {}
_in_use: weakref.WeakValueDictionary[str, LoadedFunctions] = weakref.WeakValueDictionary()
_cache_lock = InterruptibleLock()  # It is acquired after `LLVM_LOCK`, so a cache hit never waits for a compile.


class ModuleRequest(NamedTuple):
    """The arguments of `load_functions`."""

    description: str
    build_module: ModuleBuilder
    symbols: tuple[str, ...]


def load_functions(description: str, build_module: ModuleBuilder, *symbols: str) -> LoadedFunctions:
    """The addresses of `symbols` in the module that `build_module` returns. `description` must determine it."""
    key = _compute_key(description)
    functions = _find_loaded_functions(key)
    if functions is not None:
        return functions
    machine = get_host_machine()
    object_code = load_or_build(key, lambda: machine.compile(build_module(machine)))
    return link_functions(key, ObjectCode(object_code, symbols))


def preload_functions(
    requests: Iterable[ModuleRequest], overlapped_work: Callable[[], None], *, reserved_thread_count: int = 0
) -> list[LoadedFunctions]:
    """Compiles modules in parallel, so that `load_functions` finds them while the result is alive.

    It uses a thread for each uncached module, plus `reserved_thread_count` for `overlapped_work`, up to the CPU count.
    If that is one thread, it leaves the modules to `load_functions`, and does not call `overlapped_work`.
    """
    loaded: list[LoadedFunctions] = []
    uncached: dict[str, ModuleRequest] = {}
    for request in requests:
        key = _compute_key(request.description)
        functions = _find_loaded_functions(key) or _load_from_disk(key, request.symbols)
        if functions is None:
            uncached[key] = request
        else:
            loaded.append(functions)

    def store_object(key: str, object_code: bytes) -> None:
        write_entry(key, object_code)
        loaded.append(link_functions(key, ObjectCode(object_code, uncached[key].symbols)))

    thread_count = min(len(uncached) + reserved_thread_count, count_usable_cpus()) if uncached else 0
    if thread_count > 1:
        builders = {key: request.build_module for key, request in uncached.items()}
        compile_modules(get_host_machine(), builders, thread_count, store_object, overlapped_work)
    return loaded


def link_functions(key: str, source: ObjectCode) -> LoadedFunctions:
    """Links `source`, unless it is still loaded under `key`."""
    with LLVM_LOCK.hold():
        functions = _find_loaded_functions(key)  # Another thread may have linked it meanwhile.
        if functions is not None:
            return functions
        _evict_unused_libraries()
        library = link_object(source.code, *source.symbols)
        with _cache_lock.hold():
            _libraries[key] = library, source
            return _mark_in_use(key)


def _compute_key(description: str) -> str:
    return hashlib.sha256(f"{_get_toolchain_key()} {get_target_cache_sizes()}\n{description}".encode()).hexdigest()


def _load_from_disk(key: str, symbols: tuple[str, ...]) -> LoadedFunctions | None:
    object_code = read_entry(key)
    return None if object_code is None else link_functions(key, ObjectCode(object_code, symbols))


def _find_loaded_functions(key: str) -> LoadedFunctions | None:
    with _cache_lock.hold():
        if key not in _libraries:
            return None
        _libraries[key] = _libraries.pop(key)  # It is now the most recently used.
        return _mark_in_use(key)


def _mark_in_use(key: str) -> LoadedFunctions:
    library, source = _libraries[key]
    return _in_use.setdefault(key, LoadedFunctions(source, map(library.__getitem__, source.symbols), library))


def _evict_unused_libraries() -> None:
    with _cache_lock.hold():
        if len(_libraries) % _LOADS_PER_EVICTION == 0:
            unused_keys = [key for key in _libraries if key not in _in_use]
            for key in unused_keys[:-MAX_UNUSED_LIBRARIES]:
                del _libraries[key]


def _list_generator_sources() -> list[Path]:
    """The source files that determine the generated code."""
    directories = [_PROVIDER_DIRECTORY, Path(tenonrt_loops.__file__).parent]
    paths = [path for directory in directories for path in sorted(directory.rglob("*.py"))]
    return [*paths, Path(inspect.getfile(tenonrt.dims.Expr))]


@cache
def _get_toolchain_key() -> str:
    """Everything that the machine code depends on, other than a module's description."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in _list_generator_sources())).hexdigest()
    return f"{digest} {tenonrt.__version__} {llvmlite.__version__} {get_host_machine()}"
