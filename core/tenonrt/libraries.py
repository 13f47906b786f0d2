"""The operator libraries of a `SessionOptions`, in a form that can be pickled.

Stored pickles name `tenonrt.libraries._reloaded`, so that name is part of the format.
"""

from __future__ import annotations

import pickle
import pkgutil
from types import ModuleType
from typing import Any

from tenonrt._ops.libraries import Library, LoadedLibrary
from tenonrt._ops.operator import Operator
from tenonrt._plugins import registry


class RegisteredLibrary(LoadedLibrary):
    """A pickle holds only the library's import name or path, and unpickling loads it again."""

    def __deepcopy__(self, memo: object) -> RegisteredLibrary:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self.source, Operator):
            return _reloaded, (self.label, isinstance(self.source, ModuleType))
        function = self.source.function
        name = f"{function.__module__}:{function.__qualname__}"
        if "<" in name or pkgutil.resolve_name(name) is not self.source:
            raise pickle.PicklingError(f"To pickle {self.label}, define it at the top level of a module.")
        return _reloaded, (name, True)


def register_library(library: Library) -> RegisteredLibrary:
    loaded = registry.get_registry().load_library(library)
    return RegisteredLibrary(loaded.source, loaded.operators)


def _reloaded(name: str, is_import_name: bool) -> RegisteredLibrary:
    return register_library(pkgutil.resolve_name(name) if is_import_name else name)
