"""Gather, GatherElements and GatherND."""

from collections.abc import Callable, Sequence

import numpy as np

from tenonrt.dims import product
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    TensorType,
    axis_index,
    exact_quotient,
    integers,
    operator,
    require_at_least,
    require_equal,
)
from tenonrt_ops.index_arithmetic import (
    align_to_axis,
    flatten_leading_axes,
    normalize_indices,
    ravel_multi_index,
    select_last_axis,
)
from tenonrt_ops.operands import has_equal_dims, replace_axis
from tenonrt_ops.specialized_functions import PicklableClosure, create_string_gather


def compute_element_offsets(xp: Namespace, shape: Sequence[Dim], indices: Array, axis: int) -> Array:
    """Returns flat offsets into `shape` for GatherElements: each index replaces its own coordinate on `axis`."""
    coordinates = [
        align_to_axis(xp, xp.arange(size), other_axis, indices.ndim) for other_axis, size in enumerate(indices.shape)
    ]
    coordinates[axis] = normalize_indices(xp, indices, shape[axis], axis)
    return ravel_multi_index(xp, coordinates, shape)


def compute_nd_offsets(xp: Namespace, shape: Sequence[Dim], indices: Array, batch_dims: int = 0) -> Array:
    """Returns flat offsets into the leading axes of `shape` for GatherND.

    The last axis of `indices` holds the coordinates that follow the `batch_dims` batch coordinates.
    """
    coordinates = [align_to_axis(xp, xp.arange(shape[axis]), axis, indices.ndim - 1) for axis in range(batch_dims)]
    for component, axis in enumerate(range(batch_dims, batch_dims + indices.shape[-1])):
        coordinates.append(normalize_indices(xp, select_last_axis(xp, indices, component), shape[axis], axis))
    if not coordinates:
        return xp.broadcast_to(xp.constant(0, np.int64), indices.shape[:-1])
    return ravel_multi_index(xp, coordinates, shape)


def take_along_axis(xp: Namespace, x: Array, indices: Array, axis: int) -> Array:
    return xp.take(flatten_leading_axes(xp, x, indices.ndim), compute_element_offsets(xp, x.shape, indices, axis), 0)


def infer_gather_elements_shape(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    require_equal(x.ndim, indices.ndim, "the ranks of the data and of the indices")
    axis = axis_index(axis, x.ndim)
    for other_axis, (size, count) in enumerate(zip(x.shape, indices.shape)):
        if other_axis != axis:
            require_at_least(size, count, f"to hold the indices, the data's size on axis {other_axis}")
    return TensorType(x.dtype, indices.shape)


@operator("GatherElements", since=11, shape=infer_gather_elements_shape, arithmetic=False)
def gather_elements(xp: Namespace, x: Array, indices: Array, *, axis: int) -> Array:
    return take_along_axis(xp, x, indices, axis_index(axis, x.ndim))


def infer_gather_nd_shape(x: TensorType, indices: TensorType, *, batch_dims: int = 0) -> TensorType:
    if not 0 <= batch_dims < min(x.ndim, indices.ndim):
        raise InvalidArgument(
            f"the data's rank {x.ndim} and the indices' rank {indices.ndim} must exceed batch_dims {batch_dims}, "
            "which may not be negative"
        )
    (index_depth,) = integers(indices.shape[-1:])
    require_at_least(x.ndim, batch_dims + index_depth, f"for indices of {index_depth} coordinates, the data's rank")
    if not has_equal_dims(x.shape[:batch_dims], indices.shape[:batch_dims]):
        batch_size = product(x.shape[:batch_dims])
        exact_quotient(product(indices.shape[:-1]), batch_size, "the count of index tuples", "the data's batch size")
    return TensorType(x.dtype, [*indices.shape[:-1], *x.shape[batch_dims + index_depth :]])


@operator("GatherND", since=11, shape=infer_gather_nd_shape, arithmetic=False)
def gather_nd(xp: Namespace, x: Array, indices: Array, *, batch_dims: int = 0, results: Sequence[TensorType]) -> Array:
    batch_shape = x.shape[:batch_dims]
    if not has_equal_dims(batch_shape, indices.shape[:batch_dims]):
        # As in onnxruntime, the index tuples are divided evenly among the data's batches, so a batch of 1 broadcasts.
        tuples_per_batch = product(indices.shape[:-1]) // product(batch_shape)
        indices = xp.reshape(indices, [*batch_shape, tuples_per_batch, indices.shape[-1]])
    offsets = xp.broadcast_to(compute_nd_offsets(xp, x.shape, indices, batch_dims), indices.shape[:-1])
    rows = flatten_leading_axes(xp, x, batch_dims + indices.shape[-1])
    return xp.reshape(xp.take(rows, offsets, 0), results[0].shape)


def infer_gather_shape(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    return replace_axis(x, axis_index(axis, x.ndim), *indices.shape)


def specialize_gather(x: TensorType, indices: TensorType, *, axis: int) -> Callable[..., Array] | None:
    """Selects strings, such as labels. `take` returns no array at rank 0."""
    if x.dtype != object or x.ndim + indices.ndim == 1:
        return None
    return PicklableClosure(create_string_gather, axis_index(axis, x.ndim))


@operator("Gather", shape=infer_gather_shape, arithmetic=False, specialize=specialize_gather)
def gather(xp: Namespace, x: Array, indices: Array, *, axis: int) -> Array:
    return xp.take(x, indices, axis_index(axis, x.ndim))
