"""Exports that are imported at their first use, so that a warm start imports only what it runs."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from tenonrt._support.fork_safety import defer_fork


def add_lazy_exports(module_name: str, exports: Mapping[str, str]) -> None:
    """Gives a module its `__getattr__` and `__dir__`. `exports` maps a source module to space-separated names.

    The module imports the same names under `TYPE_CHECKING`. A name may be that of a submodule of its source.
    """
    namespace = vars(sys.modules[module_name])
    sources = {name: source for source, names in exports.items() for name in names.split()}

    def import_export(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        with defer_fork(in_run=True):  # A child could never acquire the import lock of another thread.
            if sources[name] == module_name:
                return importlib.import_module(f"{module_name}.{name}")
            namespace[name] = getattr(importlib.import_module(sources[name]), name)
        return namespace[name]

    namespace["__getattr__"] = import_export
    namespace["__dir__"] = lambda: sorted({*namespace, *sources})
