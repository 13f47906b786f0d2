"""Describes a library call with concrete sizes, and the algorithms that a library offers for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from enum import StrEnum
from typing import NamedTuple

from tenonrt.plugin import DType

MAX_SCRATCH_BYTES = 32 << 20
MAX_CANDIDATES = 8


class LibraryOperation(StrEnum):
    GEMM = "gemm"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"


class TensorLayout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    alignment: int
    """The greatest power of two, up to 256, that divides the address."""


class Precision(NamedTuple):
    tf32: bool = False
    deterministic: bool = False


class Problem(NamedTuple):
    """The key of the algorithm cache. `layouts` and `settings` are the items of dictionaries."""

    operation: LibraryOperation
    layouts: tuple[tuple[str, TensorLayout], ...]
    precision: Precision
    settings: tuple[tuple[str, Hashable], ...]


class Algorithm(NamedTuple):
    scratch_bytes: int
    execute: Callable[[Mapping[str, int], int, int], None]
    """Enqueues the call. It takes the operand addresses by role, the scratch address and the stream handle."""


class AlgorithmCandidates(NamedTuple):
    """A library's algorithms for one problem, in the order of its heuristics."""

    library_version: str
    builders: list[Callable[[], Algorithm | None]]
    """A builder may compile a kernel, and returns None if its algorithm is unsupported."""
