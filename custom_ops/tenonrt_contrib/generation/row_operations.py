"""Gathers, scatters, scans and sorts along axis 1. Each extern kernel has a fallback on NumPy."""

import math

import numpy as np

from tenonrt.plugin import Array, Dim, Namespace, TensorType
from tenonrt_loops.ir.extern import ArgsortParams, ScanParams, ScatterParams, TopKParams
from tenonrt_loops.ir.ops import ReductionOp

_MAX_SORTED_KEYS = 512
"""On NumPy, sorting this many costs less than the calls that select candidates."""


def make_row_indices(xp: Namespace, row_count: Dim) -> Array:
    """Returns the shape `[row_count, 1]`."""
    return xp.reshape(xp.arange(row_count), [row_count, 1])


def repeat_rows(xp: Namespace, x: Array, repeat_count: Dim) -> Array:
    """The copies of a row are adjacent."""
    row_count, *row_shape = x.shape
    repeated = xp.broadcast_to(xp.reshape(x, [row_count, 1, *row_shape]), [row_count, repeat_count, *row_shape])
    return xp.reshape(repeated, [row_count * repeat_count, *row_shape])


def take_from_rows(xp: Namespace, x: Array, indices: Array) -> Array:
    """Returns `x[row, indices[row, column]]` for each row and column."""
    row_count, width, *element_shape = x.shape
    flat_indices = make_row_indices(xp, row_count) * width + indices
    return xp.take(xp.reshape(x, [row_count * width, *element_shape]), flat_indices, 0)


def count_true(xp: Namespace, flags: Array, axis: int = 1) -> Array:
    """Returns int64 counts, and keeps `axis`."""
    return xp.sum(xp.cast(flags, np.int64), [axis])


def mark_columns(xp: Namespace, columns: Array, is_selected: Array, width: Dim) -> Array:
    """Returns `[rows, width]` flags that are true at each selected one of `columns`, unless it is out of range."""
    row_count = columns.shape[0]
    flag_count = row_count * width
    columns = xp.cast(columns, np.int64)
    is_marked = is_selected & (columns >= 0) & (columns < width)
    indices = xp.where(is_marked, make_row_indices(xp, row_count) * width + columns, xp.constant(flag_count, np.int64))
    index_count = row_count * columns.shape[1]
    table = xp.broadcast_to(xp.constant(0, np.uint8), [flag_count + 1, 1])  # The last row takes the unmarked columns.
    updates = xp.broadcast_to(xp.constant(1, np.uint8), [index_count, 1])
    operands = (table, xp.reshape(indices, [index_count]), updates)
    flags = xp.call_extern_kernel(ScatterParams(None), _scatter_eagerly, TensorType(np.uint8, table.shape), *operands)
    return xp.reshape(xp.slice(flags, 0, 0, flag_count), [row_count, width]) > 0


def _scatter_eagerly(xp: Namespace, params: ScatterParams, table: Array, indices: Array, updates: Array) -> Array:
    result = xp.library.array(table)
    result[indices] = updates
    return result


def compute_cumulative_sums(xp: Namespace, x: Array) -> Array:
    operand = xp.reshape(x, [*x.shape, 1])
    params = ScanParams(ReductionOp.SUM, exclusive=False, reverse=False)
    sums = xp.call_extern_kernel(params, _scan_eagerly, TensorType(x.dtype, operand.shape), operand)
    return xp.reshape(sums, x.shape)


def _scan_eagerly(xp: Namespace, params: ScanParams, x: Array) -> Array:
    return xp.library.cumsum(x, 1, np.float64 if x.dtype.kind == "f" else x.dtype).astype(x.dtype)


def argsort_rows(xp: Namespace, keys: Array) -> Array:
    """Returns the indices that sort each row of the int32 `keys`. The lower index wins a tie."""
    row_count, width = keys.shape
    row_indices = make_row_indices(xp, row_count)
    flat_keys = xp.reshape((row_indices << 32) + xp.cast(keys, np.int64), [row_count * width])
    order = xp.call_extern_kernel(ArgsortParams(), _argsort_eagerly, TensorType(np.int64, flat_keys.shape), flat_keys)
    return xp.reshape(order, keys.shape) - row_indices * width


def _argsort_eagerly(xp: Namespace, params: ArgsortParams, keys: Array) -> Array:
    return xp.library.argsort(keys, kind="stable")


def find_smallest_keys(xp: Namespace, keys: Array, k: Dim) -> Array:
    """Returns the indices of the `k` smallest int32 `keys` of each row, in order. The lower index wins a tie."""
    return xp.call_extern_kernel(TopKParams(k), _find_smallest_eagerly, TensorType(np.int64, [keys.shape[0], k]), keys)


def _find_smallest_eagerly(xp: Namespace, params: TopKParams, keys: Array) -> Array:
    library = xp.library
    k = params.k
    assert isinstance(k, int)
    if keys.size <= _MAX_SORTED_KEYS:
        return keys.argsort(axis=1, kind="stable")[:, :k]
    width = keys.shape[1]
    block_size = min(math.isqrt(width), width // k)
    block_minima = library.minimum.reduceat(keys, library.arange(0, width, block_size), axis=1)
    # At least `k` keys are at most the k-th smallest block minimum, so only those need sorting.
    upper_bounds = library.sort(block_minima, axis=1)[:, k - 1]
    indices = library.empty([len(keys), k], np.int64)
    for row, row_keys in enumerate(keys):
        candidates = (row_keys <= upper_bounds[row]).nonzero()[0]
        indices[row] = candidates[row_keys[candidates].argsort(kind="stable")[:k]]
    return indices
