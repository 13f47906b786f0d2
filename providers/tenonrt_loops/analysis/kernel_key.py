"""A kernel's cache key, which abstracts from its buffers and names so that equal layers compile once."""

from __future__ import annotations

import dataclasses
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np

from tenonrt.dims import Dim, Expr, Symbol, UnbackedSymbol, format_dim, get_terms
from tenonrt.plugin import type_name
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, Load, RuntimeCheck, Value
from tenonrt_loops.ir.loop_transforms import rewrite_values

_LITERAL_TYPES = (int, str)
_IGNORED_FIELDS = ("source_nodes", "enclosing_loop")


class BaseOffset(Symbol):
    """A constant that a kernel takes as an argument, like a symbolic dim, so that it is not part of the cache key."""

    def __init__(self, value: int) -> None:
        super().__init__(f"start {value}")
        self.value = value


class LocalSymbol(UnbackedSymbol):
    """A dim that a kernel's own code computes, so that it is not an argument."""


def parameterize_base_offsets(kernel: Kernel, alignment: int = 1) -> Kernel:
    """Replaces the constant term of each offset with a `BaseOffset`.

    Kernels that write or read equal parts of a tensor, as in a long concatenation, then share one key. A constant that
    is a multiple of `alignment` remains provably one.
    """

    def parameterize(offset: Dim) -> Dim:
        base = get_terms(offset).get((), 0)
        if base <= 0:
            return offset
        factor = alignment if base % alignment == 0 else 1
        return offset - base + factor * BaseOffset(base // factor)

    def parameterize_load(value: Value) -> Value:
        if not isinstance(value, Load):
            return value
        offset = parameterize(value.offset)
        return value if offset is value.offset else dataclasses.replace(value, offset=offset)

    return dataclasses.replace(
        kernel, offset=parameterize(kernel.offset), value=rewrite_values(kernel.value, parameterize_load)
    )


@lru_cache(4096, typed=True)
def _list_symbols(dim: Expr) -> tuple[Symbol, ...]:
    """The symbols of `dim`, in the order in which `format_dim` visits them."""
    symbols: dict[Symbol, str] = {}
    format_dim(dim, lambda symbol: symbols.setdefault(symbol, ""))
    return tuple(symbols)


@lru_cache(4096, typed=True)
def _format_renamed_dim(dim: Expr, *names: str) -> str:
    return format_dim(dim, dict(zip(_list_symbols(dim), names)).__getitem__)


class KernelKey:
    """Serializes a kernel or a kernel schedule, which may be any tree of dataclasses, as `text`.

    Two kernels with equal `text` differ only in their arguments: `buffers`, `sizes` and `checks`, numbered in order
    of first appearance. No name from a model is in `text`.
    """

    def __init__(self, kernel: Any) -> None:
        self.buffers: dict[Buffer, int] = {}
        self.sizes: dict[Symbol, int] = {}
        self.checks: dict[RuntimeCheck, int] = {}
        self._loop_numbers: dict[Symbol, int] = {}
        self._value_numbers: dict[Value, int] = {}
        self._dim_texts: dict[Expr, str] = {}
        self._lines: list[str] = []
        self._lines.append(self._serialize(kernel))
        self.text = "\n".join(self._lines)

    def _serialize(self, node: Any) -> str:
        if node is None or isinstance(node, _LITERAL_TYPES):
            return repr(node)
        if isinstance(node, Value):
            if node not in self._value_numbers:
                self._lines.append(self._serialize_fields(node))
                self._value_numbers[node] = len(self._lines)
            return f"v{self._value_numbers[node]}"
        if isinstance(node, Expr):
            text = self._dim_texts.get(node)
            if text is None:
                text = _format_renamed_dim(node, *map(self._serialize_symbol, _list_symbols(node)))
                self._dim_texts[node] = text
            return text
        if isinstance(node, (tuple, list)):
            return f"[{','.join(map(self._serialize, node))}]"
        if isinstance(node, Buffer):
            return f"b{self.buffers.setdefault(node, len(self.buffers))}{type_name(node.dtype)}"
        if isinstance(node, np.dtype):
            return type_name(node)
        if isinstance(node, Enum):
            return node.name
        if isinstance(node, RuntimeCheck):
            return f"f{self.checks.setdefault(node, len(self.checks))}"
        if isinstance(node, np.generic):
            return node.tobytes().hex()
        return self._serialize_fields(node)

    def _serialize_fields(self, node: Any) -> str:
        fields = [
            self._serialize(getattr(node, name)) for name in node.__dataclass_fields__ if name not in _IGNORED_FIELDS
        ]
        return f"{type(node).__name__}({','.join(fields)})"

    def _serialize_symbol(self, symbol: Symbol) -> str:
        if isinstance(symbol, LocalSymbol):
            return f"l{self._loop_numbers.setdefault(symbol, len(self._loop_numbers))}"
        if symbol.extent is None:
            return f"s{self.sizes.setdefault(symbol, len(self.sizes))}"
        if symbol not in self._loop_numbers:
            self._loop_numbers[symbol] = len(self._loop_numbers)
            self._lines.append(f"i{self._loop_numbers[symbol]}<{self._serialize(symbol.extent)}")
        return f"i{self._loop_numbers[symbol]}"
