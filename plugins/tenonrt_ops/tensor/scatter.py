"""Operators that return a copy of a tensor with some elements or slices updated."""

from typing import Any

from tenonrt.dims import product
from tenonrt.plugin import (
    Array,
    Dim,
    Namespace,
    TensorType,
    axis_index,
    like_input,
    operator,
    require_at_least,
    require_choice,
    require_equal,
    require_shape,
    type_name,
)
from tenonrt_loops.ir.extern import ScatterIntoZerosParams, ScatterParams
from tenonrt_loops.ir.ops import ReductionOp
from tenonrt_ops.index_arithmetic import align_to_axis, apply_boundary_mode, flatten_leading_axes
from tenonrt_ops.tensor.gather import (
    compute_element_offsets,
    compute_nd_offsets,
    infer_gather_elements_shape,
    infer_gather_nd_shape,
)

_UFUNC_NAMES = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_REDUCTION_OPS = {
    "none": None,
    "add": ReductionOp.SUM,
    "mul": ReductionOp.PROD,
    "max": ReductionOp.MAX,
    "min": ReductionOp.MIN,
}
_REDUCTIONS_BY_DTYPE_KIND = {"O": ["none"], "c": ["none", "add", "mul"], "b": ["none", *_UFUNC_NAMES]}


def _infer_output_type(x: TensorType, gathered: TensorType, updates: TensorType, reduction: str) -> TensorType:
    allowed = _REDUCTIONS_BY_DTYPE_KIND.get(x.dtype.kind, ["none", *_UFUNC_NAMES, "mean"])
    require_choice(f"reduction of {type_name(x.dtype)}", reduction, allowed)
    require_shape(updates, gathered.shape, "updates")
    return like_input(x)


def _scatter_eagerly(
    np: Any, table: Array, row_indices: Array, updates: Array, reduction: str, in_place: bool = False
) -> Array:
    if reduction == "mean":
        return _scatter_mean(np, table, row_indices, updates)
    table = table if in_place else table.copy()
    if reduction == "none":
        table[row_indices.reshape(-1)] = updates.reshape(row_indices.size, *table.shape[1:])
    else:
        getattr(np, _UFUNC_NAMES[reduction]).at(table, row_indices, updates)
    return table


def scatter_rows(
    xp: Namespace, table: Array, row_indices: Array, updates: Array, reduction: str, in_place: bool = False
) -> Array:
    """Applies `updates` to `table` at `row_indices`, which are already checked. Of duplicates, the last is kept."""
    update_count = product(row_indices.shape)
    column_count = product(table.shape[1:])
    table = xp.reshape(table, [table.shape[0], column_count])
    row_indices = xp.reshape(row_indices, [update_count])
    updates = xp.reshape(updates, [update_count, column_count])
    if reduction == "mean" or (table.dtype.kind == "b" and reduction != "none"):
        return _scatter_eagerly(xp.library, table, row_indices, updates, reduction, in_place)

    def run_fallback(xp: Namespace, params: ScatterParams, table: Array, row_indices: Array, updates: Array) -> Array:
        return _scatter_eagerly(xp.library, table, row_indices, updates, reduction, in_place)

    params = ScatterParams(_REDUCTION_OPS[reduction])
    return xp.call_extern_kernel(
        params, run_fallback, TensorType(table.dtype, table.shape), table, row_indices, updates
    )


def scatter_into_zeros(xp: Namespace, size: Dim, indices: Array, updates: Array, reduction: str) -> Array:
    """`scatter_rows` for a vector of `size` zeros, which a kernel can write without reading them."""
    update_count = product(indices.shape)

    def run_fallback(xp: Namespace, params: ScatterIntoZerosParams, indices: Array, updates: Array) -> Array:
        zeros = xp.broadcast_to(xp.constant(0, updates.dtype), [size])
        return scatter_rows(xp, zeros, indices, updates, reduction)

    params = ScatterIntoZerosParams(_REDUCTION_OPS[reduction], size)
    operands = xp.reshape(indices, [update_count]), xp.reshape(updates, [update_count, 1])
    table = xp.call_extern_kernel(params, run_fallback, TensorType(updates.dtype, [size, 1]), *operands)
    return xp.reshape(table, [size])


def _scatter_mean(np: Any, table: Array, row_indices: Array, updates: Array) -> Array:
    """Divides each term before adding it, so that no sum overflows."""
    compute_dtype = np.dtype(f"{table.dtype.kind}8")
    term_counts = np.bincount(row_indices.reshape(-1), minlength=len(table)) + 1
    term_counts = term_counts.reshape(-1, *[1] * (table.ndim - 1)).astype(compute_dtype)

    def sum_terms(divide: Any) -> Array:
        divided_updates = divide(updates, term_counts[row_indices])
        return _scatter_eagerly(np, divide(table, term_counts), row_indices, divided_updates, "add")

    if compute_dtype.kind == "f":
        return sum_terms(np.divide)
    return sum_terms(np.floor_divide) + sum_terms(np.remainder) // term_counts


def infer_scatter_elements_shape(
    x: TensorType, indices: TensorType, updates: TensorType, *, axis: int, reduction: str = "none"
) -> TensorType:
    return _infer_output_type(x, infer_gather_elements_shape(x, indices, axis=axis), updates, reduction)


def _scatter_elements(
    xp: Namespace, x: Array, indices: Array, updates: Array, *, axis: int, reduction: str = "none"
) -> Array:
    row_indices = xp.broadcast_to(
        compute_element_offsets(xp, x.shape, indices, axis_index(axis, x.ndim)), indices.shape
    )
    return xp.reshape(scatter_rows(xp, flatten_leading_axes(xp, x, x.ndim), row_indices, updates, reduction), x.shape)


scatter = operator("Scatter", since=9, shape=infer_scatter_elements_shape)(_scatter_elements)
scatter_elements = operator("ScatterElements", since=11, shape=infer_scatter_elements_shape)(_scatter_elements)


def infer_scatter_nd_shape(
    x: TensorType, indices: TensorType, updates: TensorType, *, reduction: str = "none"
) -> TensorType:
    require_at_least(min(x.ndim, indices.ndim), 1, "the rank of the data and of the indices")
    return _infer_output_type(x, infer_gather_nd_shape(x, indices), updates, reduction)


@operator("ScatterND", since=11, shape=infer_scatter_nd_shape)
def scatter_nd(xp: Namespace, x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    row_indices = compute_nd_offsets(xp, x.shape, indices)
    return xp.reshape(
        scatter_rows(xp, flatten_leading_axes(xp, x, indices.shape[-1]), row_indices, updates, reduction), x.shape
    )


def infer_tensor_scatter_shape(
    cache: TensorType, update: TensorType, write_indices: TensorType | None = None, *, axis: int, mode: str
) -> TensorType:
    require_choice("mode", mode, ("linear", "circular"))
    axis = axis_index(axis, cache.ndim)
    require_at_least(axis, 1, "since the batch comes first, its axis")
    require_equal(cache.ndim, update.ndim, "the ranks of the cache and of the update")
    require_shape(update, [*cache.shape[:axis], update.shape[axis], *cache.shape[axis + 1 :]], "update")
    require_at_least(cache.shape[axis], update.shape[axis], "to hold the update, the cache's length")
    require_shape(write_indices, cache.shape[:1], "write_indices")
    return like_input(cache)


@operator("TensorScatter", since=24, shape=infer_tensor_scatter_shape, arithmetic=False)
def tensor_scatter(
    xp: Namespace,
    cache: Array,
    update: Array,
    write_indices: Array = None,
    *,
    axis: int,
    mode: str,
    in_place: bool = False,
) -> Array:
    axis = axis_index(axis, cache.ndim)
    max_length = cache.shape[axis]
    leading_dims = cache.shape[:axis]
    positions = xp.arange(update.shape[axis])
    positions = positions + (0 if write_indices is None else align_to_axis(xp, write_indices, 0, axis + 1))
    if mode == "circular":
        positions = apply_boundary_mode(xp, positions, max_length, "wrap")
    error_message = f"index {{0}} is outside axis {axis} of the cache, which ends at {{1}}"
    positions = xp.check_range(positions, max_length - 1, error_message)
    sequence_indices = xp.reshape(xp.arange(product(leading_dims)), [*leading_dims, 1])
    row_indices = sequence_indices * xp.constant(max_length, "int64") + positions
    present_cache = scatter_rows(xp, flatten_leading_axes(xp, cache, axis + 1), row_indices, update, "none", in_place)
    return cache if in_place else xp.reshape(present_cache, cache.shape)
