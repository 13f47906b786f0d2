"""Reuses a typed expansion for a node whose input types differ only in the names of their symbols.

Each layer of a decoder has its own KV cache, and so its own symbols. Renaming is valid only without a `ShapeEnv`,
because it records no guards for the new symbols.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from tenonrt._graph.expansion import FunctionBody, flatten_expansions
from tenonrt._graph.node import Node
from tenonrt._shapes.guards import is_unknown
from tenonrt._shapes.symbolic import Dim, Expr, Symbol, UnbackedSymbol, get_symbols, get_terms, substitute
from tenonrt._shapes.types import TensorType


class ExpansionTemplate(NamedTuple):
    node: Node
    """The first of the equal nodes, with its expansion."""
    input_symbols: Sequence[Symbol]
    bodies: Mapping[Node, FunctionBody]
    """The bodies of `node` and of the nested calls in its expansion."""


class SymbolRenaming:
    """A simultaneous substitution of symbols in tensor types."""

    def __init__(self, pairs: Iterable[tuple[Symbol, Symbol]]) -> None:
        self.symbols: dict[Symbol, Dim] = dict(pairs)
        self._shapes: dict[tuple[Dim, ...], tuple[Dim, ...]] = {}

    def rename_type(self, tensor: TensorType) -> TensorType:
        shape = self._shapes.get(tensor.shape)
        if shape is None:
            shape = tuple([substitute(dim, self.symbols) for dim in tensor.shape])
            self._shapes[tensor.shape] = shape
        static_value = tensor.static_value
        if static_value is not None and tensor.constant is None:
            elements = list(map(self._rename_element, static_value.flat))
            static_value = np.array(elements, object).reshape(static_value.shape)
        elif not tensor.partial_value and shape == tensor.shape:
            return tensor
        partial_value = tuple(map(self._rename_element, tensor.partial_value))
        return TensorType(tensor.dtype, shape, static_value, partial_value=partial_value)

    def _rename_element(self, element: Dim | None) -> Dim | None:
        return substitute(element, self.symbols) if isinstance(element, Expr) else element


def list_input_symbols(node: Node) -> list[Symbol]:
    """Returns the symbols in the input types of `node`, in order of first appearance."""
    dims = [dim for tensor in node.input_types if tensor for dim in _list_symbolic_dims(tensor)]
    return list(dict.fromkeys([symbol for dim in dims for symbol in sorted(dim.symbols, key=str)]))


def make_template_key(node: Node, input_symbols: Sequence[Symbol]) -> Hashable:
    """Returns `node.cache_key` with each symbol replaced by its index in `input_symbols`, or None if it has no key."""
    if not input_symbols or not all(map(_is_renamable, input_symbols)):
        return None
    renaming = SymbolRenaming((symbol, Symbol(str(index))) for index, symbol in enumerate(input_symbols))
    key = node.make_cache_key([tensor and renaming.rename_type(tensor) for tensor in node.input_types])
    return key and (key, tuple(map(type, input_symbols)), *node.scope.opsets.items())


def has_renamable_symbols(nodes: Sequence[Node], input_symbols: Sequence[Symbol]) -> bool:
    """Whether each symbol in the types of `nodes` is in `input_symbols`, or is first an unbacked dim of an output."""
    known_symbols = set(input_symbols)
    for node in flatten_expansions(nodes):
        for tensor in cast(Sequence[TensorType], node.output_types):
            known_symbols.update(dim for dim in tensor.shape if isinstance(dim, UnbackedSymbol) and _is_renamable(dim))
            if not get_symbols(*_list_symbolic_dims(tensor)) <= known_symbols:
                return False
    return True


def _list_symbolic_dims(tensor: TensorType) -> list[Expr]:
    is_symbolic = tensor.static_value is not None and tensor.constant is None
    elements = tensor.static_value.flat if tensor.static_value is not None and is_symbolic else ()
    return [dim for dim in (*tensor.shape, *tensor.partial_value, *elements) if isinstance(dim, Expr)]


def _is_renamable(symbol: Symbol) -> bool:
    """Proofs use a symbol's upper bound, and a placeholder is recognized by its name."""
    ((atom,),) = get_terms(symbol)
    return not atom.upper_bounds and not is_unknown(symbol)
