"""Loads the operator libraries of one session. Only `register_custom_ops_library` loads one, and never a model."""

from __future__ import annotations

import importlib.util
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from tenonrt._ops.operator import Operator
from tenonrt.errors import Fail

type Library = str | os.PathLike[str] | ModuleType | Operator


@dataclass(frozen=True)
class LibraryFormat:
    """The contract of a loader for operators that are not written in Python."""

    name: str
    load: Callable[[Path], Sequence[Operator] | None]
    """Takes the absolute path of a file. Returns None if the file is not of this format."""


@dataclass(frozen=True)
class LoadedLibrary:
    source: Library
    operators: Sequence[Operator]

    @property
    def label(self) -> str:
        """The library's name in errors. A later library with the same label replaces this one."""
        return _get_label(self.source)


def load_library(
    library: Library, formats: Iterable[LibraryFormat], get_module_operators: Callable[[ModuleType], Sequence[Operator]]
) -> LoadedLibrary:
    if isinstance(library, Operator):
        return LoadedLibrary(library, [library])
    if not isinstance(library, str | os.PathLike | ModuleType):
        raise TypeError(f"A library of operators is a path, a module or an operator, not {type(library).__name__}.")
    source = library if isinstance(library, ModuleType) else os.path.abspath(os.fsdecode(library))
    description = f"The library {_get_label(source)!r}"
    try:
        operators = _load_with_formats(source, formats)
        if operators is None:
            module = source if isinstance(source, ModuleType) else _import_file(Path(source))
            operators = get_module_operators(module)
    except Exception as error:
        raise Fail(f"{description} was not loaded: {type(error).__name__}: {error}") from error
    if not operators:
        raise Fail(f"{description} has no operators. Define them at its top level with tenonrt.plugin.operator.")
    return LoadedLibrary(source, operators)


def _get_label(library: Library) -> str:
    if isinstance(library, Operator):
        return f"{library.domain}::{library.op_type}-{library.since}"
    return library.__name__ if isinstance(library, ModuleType) else os.fsdecode(library)


def _load_with_formats(source: str | ModuleType, formats: Iterable[LibraryFormat]) -> Sequence[Operator] | None:
    """Returns None if `source` is Python code, or if no format accepts it."""
    file_name = getattr(source, "__file__", None) if isinstance(source, ModuleType) else source
    if file_name is None or file_name.endswith((".py", ".pyc")):
        return None
    path = Path(file_name).resolve(strict=True)
    for library_format in formats:
        operators = library_format.load(path)
        if operators is not None:
            return operators
    return None


def _import_file(path: Path) -> ModuleType:
    """Executes `path` as a new module, even if it was imported before."""
    # The prefix keeps it from shadowing another module. An extension module needs its own name as the last component.
    module_name = f"tenonrt_library_{zlib.crc32(os.fsencode(path)):08x}.{path.name.partition('.')[0]}"
    spec = importlib.util.spec_from_file_location(module_name, path)
    if spec is None or spec.loader is None:
        raise ValueError("it is neither a Python module nor a shared library with the symbol RegisterCustomOps")
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    if path.suffix == ".py":  # Cached bytecode would miss an edit that was made within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    else:
        spec.loader.exec_module(module)
    return module
