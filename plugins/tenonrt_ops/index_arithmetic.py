"""Indexing and index arithmetic, written so that it can be traced."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tenonrt import dims
from tenonrt.dims import product
from tenonrt.plugin import INDEX_FAULT, NUMPY, Array, Dim, InvalidArgument, Namespace


def align_to_axis(xp: Namespace, x: Array, axis: int, ndim: int) -> Array:
    """Reshapes `x` so that it broadcasts against rank `ndim`, with its first axis at `axis`."""
    return xp.reshape(x, [*[1] * axis, *x.shape, *[1] * (ndim - axis - x.ndim)])


def select_last_axis(xp: Namespace, x: Array, index: int) -> Array:
    """Returns `x[..., index]`."""
    return xp.reshape(xp.slice(x, x.ndim - 1, index, 1), x.shape[:-1])


def select_first_axis(xp: Namespace, x: Array, index: Dim) -> Array:
    """Returns `x[index]`."""
    return xp.reshape(xp.slice(x, 0, index, 1), x.shape[1:])


def flip(xp: Namespace, x: Array, axis: int) -> Array:
    return xp.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def flatten_leading_axes(xp: Namespace, x: Array, axis_count: int) -> Array:
    return xp.reshape(x, [product(x.shape[:axis_count]), *x.shape[axis_count:]])


def normalize_indices(xp: Namespace, indices: Array, size: Dim, axis: int) -> Array:
    """Returns `indices` as non-negative int64. An index outside `range(-size, size)` fails a runtime check."""
    identity = align_to_axis(xp, xp.arange(size), axis, axis + 1)
    return xp.reshape(xp.take(identity, indices, axis), indices.shape)


def require_in_bounds(indices: Array, size: int, axis: int) -> None:
    """Checks `0 <= indices < size`. It reads the elements, so it cannot be traced."""
    invalid = indices[~((indices >= 0) & (indices < size))]
    if invalid.size:
        raise InvalidArgument(INDEX_FAULT.format(invalid[0], size, axis=axis))


def ravel_multi_index(xp: Namespace, coordinates: Sequence[Array], shape: Sequence[Dim]) -> Array:
    """Converts one array of `coordinates` per axis to row-major flat indices into `shape`."""
    flat_index = coordinates[0]
    for coordinate, size in zip(coordinates[1:], shape[1:]):
        flat_index = flat_index * xp.constant(size, np.int64) + coordinate
    return flat_index


def unravel_indices(xp: Namespace, flat_indices: Array, shape: Sequence[Dim]) -> list[Array]:
    """The inverse of `ravel_multi_index`, for a `shape` that has at least one axis."""
    inner_coordinates = []
    for size in reversed(shape[1:]):
        divisor = xp.constant(dims.maximum(size, 1), np.int64)
        quotients = xp.divide(flat_indices, divisor)
        inner_coordinates.append(flat_indices - quotients * divisor)
        flat_indices = quotients
    return [flat_indices, *reversed(inner_coordinates)]


def apply_boundary_mode(xp: Namespace, indices: Array, size: Dim, mode: str) -> Array:
    """Maps int64 `indices` into `range(size)`, as `numpy.pad` does in mode edge, wrap, reflect or symmetric."""
    if mode == "edge":
        return xp.clip(indices, xp.constant(0, np.int64), xp.constant(size - 1, np.int64))
    length = {"wrap": size, "reflect": 2 * size - 2, "symmetric": 2 * size}[mode]
    period = xp.constant(dims.maximum(length, 1), np.int64)
    phase = xp.fmod(indices, period)
    phase = xp.where(phase < 0, phase + period, phase)
    if mode == "wrap":
        return phase
    return xp.minimum(phase, (period if mode == "reflect" else period - 1) - phase)


def fold_if_static(
    xp: Namespace, sizes: Iterable[Dim], compute: Callable[[Namespace], Sequence[Array]]
) -> Sequence[Array]:
    """Calls `compute`, whose results depend only on `sizes`. Static `sizes` make them compile-time constants."""
    if dims.get_symbols(*sizes):
        return compute(xp)
    return [xp.constant(table, table.dtype) for table in compute(NUMPY)]


def repeat_axes(xp: Namespace, x: Array, repeats: Sequence[Dim], *, tile: bool) -> Array:
    """Repeats each axis by broadcasting a new axis next to it: as `numpy.tile` if `tile`, else as `numpy.repeat`."""
    source_shape: list[Dim] = []
    broadcast_shape: list[Dim] = []
    for size, count in zip(x.shape, repeats):
        if count == 1:
            source_shape.append(size)
            broadcast_shape.append(size)
        else:
            source_shape += [1, size] if tile else [size, 1]
            broadcast_shape += [count, size] if tile else [size, count]
    copies = xp.broadcast_to(xp.reshape(x, source_shape), broadcast_shape)
    return xp.reshape(copies, [size * count for size, count in zip(x.shape, repeats)])
