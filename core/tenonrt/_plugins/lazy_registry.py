"""Access to the registry for modules that `import tenonrt` loads. Importing `registry` imports onnx."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tenonrt._support.deferred_sympy import import_onnx_ir

if TYPE_CHECKING:
    from tenonrt._plugins.registry import Registry


def load_registry() -> Registry:
    """The first call imports the installed plugins."""
    import_onnx_ir()
    from tenonrt._plugins import registry

    return registry.get_registry()
