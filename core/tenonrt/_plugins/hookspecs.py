"""The hooks that a plugin may implement. They only register definitions, and none is called during a run.

A plugin is a module named by an entry point in the group "tenonrt". It sets `TENONRT_CONTRACT` to the contract version
that it was written for, marks its hooks with `@hookimpl`, and imports heavy modules only when they are used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from collections.abc import Iterable

    from tenonrt._formats.format import ModelFormat
    from tenonrt._ops.libraries import LibraryFormat
    from tenonrt._ops.operator import Operator
    from tenonrt._plugins.pass_manager import Pass
    from tenonrt._plugins.provider_factory import ProviderFactory

CONTRACT_VERSION = 1
hookspec = pluggy.HookspecMarker("tenonrt")


@hookspec
def tenonrt_providers() -> Iterable[ProviderFactory]:  # type: ignore[empty-body]
    """Execution providers, which sessions choose by name."""


@hookspec
def tenonrt_passes() -> Iterable[Pass]:  # type: ignore[empty-body]
    """Graph rewrites, which every session runs at their optimization level."""


@hookspec
def tenonrt_operators() -> Iterable[Operator]:  # type: ignore[empty-body]
    """Operator definitions, which every provider can use."""


@hookspec
def tenonrt_formats() -> Iterable[ModelFormat]:  # type: ignore[empty-body]
    """Readers of model files. A file that none of them recognises is read as ONNX."""


@hookspec
def tenonrt_libraries() -> Iterable[LibraryFormat]:  # type: ignore[empty-body]
    """Loaders of operator libraries that are not Python. Only `register_custom_ops_library` uses them."""
