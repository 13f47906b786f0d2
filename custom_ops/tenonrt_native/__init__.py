"""The host for shared libraries that were built against onnxruntime's C API."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tenonrt.plugin import hookimpl

if TYPE_CHECKING:
    from tenonrt.plugin import LibraryFormat, Operator

TENONRT_CONTRACT = 1


def _load_operators(path: Path) -> Sequence[Operator] | None:
    from tenonrt_native.loader import load_operators

    return load_operators(path)


@hookimpl
def tenonrt_libraries() -> list[LibraryFormat]:
    from tenonrt.plugin import LibraryFormat

    return [LibraryFormat("onnxruntime's C API", _load_operators)]
