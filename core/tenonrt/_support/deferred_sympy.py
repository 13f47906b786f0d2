"""Imports onnx-ir without sympy, whose 470 modules are a third of all that a load would import.

onnx-ir needs sympy only for arithmetic on its `SymbolicDim`, which tenonrt never does. It gets sympy at the first such
use. `sys.modules` never holds a stand-in, so no other importer of sympy is affected, on any thread.
"""

from __future__ import annotations

import builtins
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import LazyLoader
from types import ModuleType
from typing import Any

_CORE_MODULE = "onnx_ir._core"
"""It uses sympy only inside functions."""
_PARSER_MODULE = "onnx_ir._symbolic_shapes"
"""It uses sympy as it is executed, but is itself used only inside functions."""


def import_onnx_ir() -> None:
    with defer_sympy_import():
        importlib.import_module("onnx_ir")


@contextmanager
def defer_sympy_import() -> Iterator[None]:
    """An import of onnx-ir inside the block does not import sympy.

    If a release of onnx-ir has other modules, or uses these differently, sympy is merely imported at once.
    """
    if "onnx_ir" in sys.modules or "sympy" in sys.modules:
        yield
        return
    finder = _DeferringFinder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _DeferringFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in (_CORE_MODULE, _PARSER_MODULE):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader:  # Such as in a zip file or a frozen application.
            return None
        spec.loader = _CoreLoader(name, spec.loader.path) if name == _CORE_MODULE else LazyLoader(spec.loader)
        return spec


class _CoreLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """An import statement calls the `__import__` of its module's builtins."""
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_deferring_sympy}
        super().exec_module(module)


def _import_deferring_sympy(name: str, *arguments: Any, **keywords: Any) -> Any:
    return _SympyProxy() if name == "sympy" else __import__(name, *arguments, **keywords)


class _SympyProxy:
    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("sympy"), name)
