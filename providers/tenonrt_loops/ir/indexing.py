"""Arithmetic on loop indices, strides and tensor indices."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache

from tenonrt.dims import Dim, Symbol, get_symbols, product, substitute, total
from tenonrt.plugin import Shape

type Index = tuple[Dim, ...]
"""The coordinates of one element of a tensor."""

_SYMBOL_SIZE_HINT = 64


def get_extent(loop: Symbol) -> Dim:
    assert loop.extent is not None
    return loop.extent


def get_trip_count(loops: Iterable[Symbol]) -> Dim:
    """The number of iterations of the whole nest."""
    return product(map(get_extent, loops))


def find_loop_indices(*dims: Dim) -> frozenset[Symbol]:
    return frozenset([symbol for symbol in get_symbols(*dims) if symbol.extent is not None])


@lru_cache(maxsize=1024)
def create_loop_indices(shape: Shape) -> Index:
    """The index of an arbitrary element, for analyses. Axes of equal position and size get equal symbols."""
    return tuple(0 if size == 1 else Symbol(f"axis{axis}", size) for axis, size in enumerate(shape))


def map_broadcast_index(index: Index, shape: Shape) -> Index:
    """The index in an operand of `shape`, whose axes of size 1 broadcast."""
    return tuple(0 if size == 1 else coordinate for coordinate, size in zip(index, shape))


@lru_cache(maxsize=4096)
def get_size_hint(dim: Dim) -> int:
    """An estimate of `dim`, for decisions that affect only speed."""
    value = substitute(dim, dict.fromkeys(get_symbols(dim), _SYMBOL_SIZE_HINT))
    assert isinstance(value, int)
    return value


def get_lower_bound(dim: Dim) -> int:
    """The value of `dim` when every symbol is 1. It is a heuristic bound, as a symbol may also be 0."""
    return get_size_hint(substitute(dim, dict.fromkeys(get_symbols(dim), 1)))


def compute_dense_strides(shape: Sequence[Dim], order: Sequence[int] | None = None) -> Index:
    """The strides of a dense layout whose axes are in `order`, outermost first. The default is row-major."""
    strides: list[Dim] = [0] * len(shape)
    stride: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def compute_offset(index: Sequence[Dim], strides: Sequence[Dim]) -> Dim:
    return total(map(operator.mul, index, strides))


def unravel_index(flat_index: Dim, shape: Sequence[Dim]) -> Index:
    """The coordinates of `flat_index` in row-major order. Raveling cancels their divisions, so reshapes are free."""
    if not shape:
        return ()
    inner_coordinates = []
    for size in reversed(shape[1:]):
        quotient = flat_index // size
        inner_coordinates.append(flat_index - quotient * size)
        flat_index = quotient
    return (flat_index, *reversed(inner_coordinates))


def map_reshape_index(index: Index, old_shape: Shape, new_shape: Shape) -> Index:
    """The index in `old_shape` of the element at `index` in `new_shape`."""
    old_index: list[Dim] = [0] * len(old_shape)
    for old_axes, new_axes in _group_reshaped_axes(old_shape, new_shape):
        flat_index = index[new_axes[0]] if new_axes else 0
        for axis in new_axes[1:]:
            flat_index = flat_index * new_shape[axis] + index[axis]
        coordinates = unravel_index(flat_index, [old_shape[axis] for axis in old_axes])
        for axis, coordinate in zip(old_axes, coordinates):
            old_index[axis] = coordinate
    return tuple(old_index)


@lru_cache(maxsize=1024)
def _group_reshaped_axes(old_shape: Shape, new_shape: Shape) -> tuple[tuple[list[int], list[int]], ...]:
    """Pairs the shortest runs of old and new axes that hold the same elements. Axes of size 1 are in no run."""
    old_axes = [axis for axis, size in enumerate(old_shape) if size != 1]
    new_axes = [axis for axis, size in enumerate(new_shape) if size != 1]
    groups = []
    while old_axes or new_axes:
        old_count, new_count = _match_prefixes(
            [old_shape[axis] for axis in old_axes], [new_shape[axis] for axis in new_axes]
        )
        groups.append((old_axes[:old_count], new_axes[:new_count]))
        old_axes = old_axes[old_count:]
        new_axes = new_axes[new_count:]
    return tuple(groups)


def _match_prefixes(old_sizes: Sequence[Dim], new_sizes: Sequence[Dim]) -> tuple[int, int]:
    """The lengths of the shortest non-empty prefixes with equal products, or the full lengths if there are none."""
    new_counts = {product(new_sizes[:count]): count for count in range(len(new_sizes), 0, -1)}
    for old_count in range(1, len(old_sizes) + 1):
        element_count = product(old_sizes[:old_count])
        if element_count in new_counts:
            return old_count, new_counts[element_count]
    return len(old_sizes), len(new_sizes)
