"""Operators that select elements by value: Compress, NonZero, Unique and TopK."""

from collections.abc import Sequence
from typing import Any

from tenonrt import dims
from tenonrt.dims import product
from tenonrt.plugin import Array, Dim, Namespace, TensorType, axis_index, operator, require_at_least, unknown_dim
from tenonrt_loops.ir.extern import ArgsortParams, FirstOccurrencesParams, ScanParams, TopKParams, TrueIndicesParams
from tenonrt_loops.ir.ops import ReductionOp
from tenonrt_ops.index_arithmetic import unravel_indices
from tenonrt_ops.math.cumulative import scan_axis
from tenonrt_ops.operands import has_static_value, read_dim, replace_axis
from tenonrt_ops.tensor.gather import take_along_axis
from tenonrt_ops.tensor.scatter import scatter_into_zeros, scatter_rows


def find_true_indices(xp: Namespace, mask: Array, count_symbol: Dim) -> Array:
    """Returns the flat indices of the true elements of `mask`. The shape rule counts them as `count_symbol`."""
    length = product(mask.shape)
    mask = xp.reshape(mask, [length])
    count = xp.bind_size(xp.sum(xp.cast(mask, "int64"), [0]), length, count_symbol)
    return xp.call_extern_kernel(TrueIndicesParams(count), _list_true_indices, TensorType("int64", [count]), mask)


def _list_true_indices(xp: Namespace, params: TrueIndicesParams, mask: Array) -> Array:
    return xp.library.flatnonzero(mask)


def _infer_subset_type(x: TensorType, axis: int | None, count: Dim) -> TensorType:
    """Returns the type `x` with `count` at `axis`, or a 1-D type of that size if `axis` is None."""
    if axis is None:
        return TensorType(x.dtype, [count])
    return replace_axis(x, axis_index(axis, x.ndim), count)


def _flatten_if_no_axis(xp: Namespace, x: Array, axis: int | None) -> tuple[Array, int]:
    return (xp.reshape(x, [product(x.shape)]), 0) if axis is None else (x, axis_index(axis, x.ndim))


def infer_compress_shape(x: TensorType, condition: TensorType, *, axis: int | None) -> TensorType:
    """As in onnxruntime, `condition` is flattened, and its elements past the end of the axis are ignored."""
    return _infer_subset_type(x, axis, unknown_dim())


@operator("Compress", since=9, shape=infer_compress_shape, arithmetic=False)
def compress(xp: Namespace, x: Array, condition: Array, *, axis: int | None, results: Sequence[TensorType]) -> Array:
    x, axis = _flatten_if_no_axis(xp, x, axis)
    condition = xp.reshape(condition, [product(condition.shape)])
    condition = xp.slice(condition, 0, 0, dims.minimum(condition.shape[0], x.shape[axis]))
    return xp.take(x, find_true_indices(xp, condition, results[0].shape[axis]), axis)


def infer_non_zero_shape(x: TensorType) -> TensorType:
    return TensorType("int64", [x.ndim, unknown_dim()])


@operator("NonZero", since=9, shape=infer_non_zero_shape)
def non_zero(xp: Namespace, x: Array, *, results: Sequence[TensorType]) -> Array:
    flat_indices = find_true_indices(xp, xp.cast(x, bool), results[0].shape[1])
    row = xp.reshape(flat_indices, [1, *flat_indices.shape])
    return xp.concatenate(unravel_indices(xp, row, x.shape), 0) if x.ndim else xp.slice(row, 0, 0, 0)


def infer_unique_shape(x: TensorType, *, axis: int | None) -> list[TensorType]:
    count = x.size if axis is None else x.shape[axis_index(axis, x.ndim)]
    unique_count = unknown_dim()
    return [
        _infer_subset_type(x, axis, unique_count),
        *(TensorType("int64", [size]) for size in (unique_count, count, unique_count)),
    ]


@operator("Unique", since=11, shape=infer_unique_shape)
def unique(xp: Namespace, x: Array, *, axis: int | None, sorted: int, results: Sequence[TensorType]) -> list[Array]:
    x, axis = _flatten_if_no_axis(xp, x, axis)
    keys = _to_slice_keys(xp, x, axis)
    group_keys = _group_by_sorting if sorted == 1 else _group_by_first_occurrence
    first_indices, inverse, counts = group_keys(xp, keys, results[0].shape[axis])
    return [xp.take(x, first_indices, axis), first_indices, inverse, counts]


def _group_by_sorting(xp: Namespace, keys: Array, count_symbol: Dim) -> tuple[Array, Array, Array]:
    """Returns the first index of each group of equal keys, the group of each key, and the size of each group."""
    (length,) = keys.shape
    order = _argsort(xp, keys)
    sorted_keys = xp.take(keys, order, 0)
    previous_keys = xp.take(sorted_keys, xp.arange(length) - 1, 0)
    is_run_start = xp.equal(xp.arange(length), 0) | ~xp.equal(sorted_keys, previous_keys)
    run_starts = find_true_indices(xp, is_run_start, count_symbol)
    (run_count,) = run_starts.shape
    run_stops = xp.slice(xp.concatenate([run_starts, xp.constant([length], "int64")], 0), 0, 1, run_count)
    inverse = _undo_permutation(xp, _number_true_elements(xp, is_run_start), order)
    return xp.take(order, run_starts, 0), inverse, run_stops - run_starts


def _group_by_first_occurrence(xp: Namespace, keys: Array, count_symbol: Dim) -> tuple[Array, Array, Array]:
    """`_group_by_sorting`, with the groups in order of their first index."""
    (length,) = keys.shape
    occurrences = xp.call_extern_kernel(
        FirstOccurrencesParams(), _find_first_occurrences_eagerly, TensorType("int64", [length]), keys
    )
    is_first = xp.equal(occurrences, xp.arange(length))
    first_indices = find_true_indices(xp, is_first, count_symbol)
    inverse = xp.take(_number_true_elements(xp, is_first), occurrences, 0)
    ones = xp.broadcast_to(xp.constant(1, "int64"), [length])
    return first_indices, inverse, scatter_into_zeros(xp, first_indices.shape[0], inverse, ones, "add")


def _find_first_occurrences_eagerly(xp: Namespace, params: FirstOccurrencesParams, keys: Array) -> Array:
    _, first_indices, inverse = xp.library.unique(keys, return_index=True, return_inverse=True)
    return first_indices[inverse]


def _number_true_elements(xp: Namespace, mask: Array) -> Array:
    """Returns, for each index, the ordinal of the last true element of `mask` up to it."""
    return scan_axis(xp, xp.cast(mask, "int64"), 0, ScanParams(ReductionOp.SUM, False, False)) - 1


def _to_slice_keys(xp: Namespace, x: Array, axis: int) -> Array:
    """Returns an int64 for each slice of `x` along `axis`, which sorts as that slice does."""
    if x.ndim == 1 and x.dtype == "uint64":
        return xp.bitcast(x, "int64") ^ -(1 << 63)
    if x.ndim == 1 and x.dtype.kind in "biuf":
        return xp.cast(to_sort_keys(xp, x), "int64")
    np = xp.library
    # NumPy cannot compare slices that hold strings or NaN, so each element is replaced by its rank.
    slices = np.moveaxis(x, axis, 0)
    ranks = np.unique(slices, return_inverse=True)[1]
    if x.ndim > 1:
        ranks = np.unique(ranks.reshape(len(slices), product(slices.shape[1:])), return_inverse=True, axis=0)[1]
    return ranks.reshape(-1)


def _argsort(xp: Namespace, keys: Array) -> Array:
    return xp.call_extern_kernel(ArgsortParams(), _argsort_eagerly, TensorType("int64", keys.shape), keys)


def _argsort_eagerly(xp: Namespace, params: ArgsortParams, keys: Array) -> Array:
    return xp.library.argsort(keys, kind="stable")


def _undo_permutation(xp: Namespace, permuted: Array, order: Array) -> Array:
    """Returns the vector `x` for which `x[order]` is `permuted`."""
    return xp.reshape(scatter_rows(xp, permuted, order, permuted, "none"), permuted.shape)


def infer_top_k_shape(x: TensorType, k: Any, *, axis: int) -> list[TensorType]:
    axis = axis_index(axis, x.ndim)
    count = read_dim(k, "K") if isinstance(k, TensorType) else k
    require_at_least(count, 0, "its k")
    require_at_least(x.shape[axis], count, f"for that k, the size of axis {axis}")
    values = replace_axis(x, axis, count)
    return [values, TensorType("int64", values.shape)]


@operator("TopK", shape=infer_top_k_shape)
def top_k(
    xp: Namespace, x: Array, k: Any, *, axis: int, largest: int = 1, sorted: int = 1, results: Sequence[TensorType]
) -> list[Array]:
    """The result is always sorted, since its order is undefined if `sorted` is 0."""
    axis = axis_index(axis, x.ndim)
    count = results[0].shape[axis]
    if not has_static_value(k):
        message = f"its k is {{0}}, but must be from 0 to {{1}}, the size of axis {axis}"
        count = xp.bind_size(xp.check_range(k, x.shape[axis], message), x.shape[axis], count)
    perm = list(range(x.ndim))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    keys = xp.transpose(to_sort_keys(xp, x), perm)
    rows = xp.reshape(~keys if largest == 1 else keys, [product(keys.shape[:-1]), keys.shape[-1]])
    indices_type = TensorType("int64", [rows.shape[0], count])
    indices = xp.call_extern_kernel(TopKParams(count), _find_smallest_k, indices_type, rows)
    indices = xp.transpose(xp.reshape(indices, [*keys.shape[:-1], count]), perm)
    return [take_along_axis(xp, x, indices, axis), indices]


def to_sort_keys(xp: Namespace, x: Array) -> Array:
    """Returns integers that sort as `x` does, with -0 equal to +0 and NaN greater than every other value."""
    if x.dtype.kind != "f":
        return x
    magnitudes = xp.bitcast(xp.abs(x), f"i{x.dtype.itemsize}")
    max_key = (1 << (8 * x.dtype.itemsize - 1)) - 1
    return xp.where(xp.equal(x, x), xp.where(x < 0, -magnitudes, magnitudes), max_key)


def _find_smallest_k(xp: Namespace, params: TopKParams, keys: Array) -> Array:
    """The fallback for the TopK kernel. It partitions each row, and stably sorts only the `k` smallest keys."""
    np = xp.library
    k: Any = params.k
    shape = (*keys.shape[:-1], k)
    if not k:
        return np.zeros(shape, np.int64)
    kth_key = np.partition(keys, k - 1)[..., k - 1 : k]
    is_smaller = keys < kth_key
    is_tied = keys == kth_key
    ties_needed = k - is_smaller.sum(-1, keepdims=True)
    is_selected = is_smaller | (is_tied & (is_tied.cumsum(-1) <= ties_needed))
    order = np.argsort(keys[is_selected].reshape(shape), kind="stable")
    return np.take_along_axis(np.nonzero(is_selected)[-1].reshape(shape), order, -1)
