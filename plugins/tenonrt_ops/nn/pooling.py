"""Pooling and unpooling."""

from collections.abc import Sequence

import numpy as np

from tenonrt.dims import product
from tenonrt.plugin import (
    Array,
    Namespace,
    Node,
    TensorType,
    elements,
    operator,
    reduction_identity,
    require_at_least,
    require_shape,
    unknown_dim,
)
from tenonrt_ops.nn.normalization import compute_lp_norm
from tenonrt_ops.nn.windows import Window, WindowAttributes, extract_pooling_windows
from tenonrt_ops.tensor.scatter import scatter_into_zeros


def infer_pool_shape(x: TensorType, *, prepared: WindowAttributes, p: int = 1) -> list[TensorType]:
    require_at_least(p, 1, "p")
    windows = prepared.compute_windows(x.shape[2:])
    shape = [*x.shape[:2], *(window.output_size for window in windows)]
    return [TensorType(x.dtype, shape), TensorType(np.int64, shape)]


@operator("MaxPool", shape=infer_pool_shape, prepare=WindowAttributes.from_attributes)
def max_pool(
    xp: Namespace, x: Array, *, prepared: WindowAttributes, storage_order: int = 0, results: Sequence[TensorType]
) -> list[Array]:
    windows = prepared.compute_windows(x.shape[2:])
    patches = extract_pooling_windows(xp, x, windows, reduction_identity("max", x.dtype))
    maxima = xp.max(patches, range(x.ndim, patches.ndim))
    outputs = (
        [maxima] if len(results) == 1 else [maxima, _find_max_indices(xp, x, windows, patches, maxima, storage_order)]
    )
    return [xp.reshape(output, results[0].shape) for output in outputs]


def _find_max_indices(
    xp: Namespace, x: Array, windows: Sequence[Window], patches: Array, maxima: Array, column_major: int
) -> Array:
    """Returns the flat index in `x` of each window's first maximum."""
    no_index = np.iinfo(np.int64).max
    flat_indices = extract_pooling_windows(xp, xp.reshape(xp.arange(product(x.shape)), x.shape), windows, no_index)
    is_max = xp.equal(patches, maxima) | ~xp.equal(patches, patches)
    first_indices = xp.min(xp.where(is_max, flat_indices, no_index), range(x.ndim, patches.ndim))
    if not column_major:
        return first_indices
    reversed_axes = [0, 1, *range(x.ndim - 1, 1, -1)]
    column_major_indices = xp.transpose(
        xp.reshape(xp.arange(product(x.shape)), [x.shape[axis] for axis in reversed_axes]), reversed_axes
    )
    return xp.take(xp.reshape(column_major_indices, [product(x.shape)]), first_indices, 0)


@operator("AveragePool", shape=infer_pool_shape, prepare=WindowAttributes.from_attributes)
def average_pool(
    xp: Namespace,
    x: Array,
    *,
    prepared: WindowAttributes,
    count_include_pad: int = 0,
    node: Node,
    results: Sequence[TensorType],
) -> Array:
    windows = prepared.compute_windows(x.shape[2:])
    patches = extract_pooling_windows(xp, x, windows, 0)
    sums = xp.reshape(xp.sum(patches, range(x.ndim, patches.ndim)), results[0].shape)
    element_counts = xp.constant(1, x.dtype)
    # In ceil mode the overhang is never counted, as in PyTorch and onnxruntime.
    # Before version 19, onnxruntime counts the overhang of an input that is shorter than a window.
    include_overhang = node.version < 19 and prepared.ceil_mode != 1
    for axis, window in enumerate(windows, 2):
        # The range of the padded axis whose elements are counted.
        begin = window.pad_begin
        end = window.pad_begin + x.shape[axis]
        if count_include_pad:
            begin = 0
            end += window.pad_end + window.overhang if include_overhang else window.pad_end
        starts = xp.reshape(xp.arange(window.output_size), [window.output_size, 1]) * window.stride
        indices = starts + xp.arange(window.kernel_size) * window.dilation
        is_counted = (indices >= xp.constant(begin, np.int64)) & (indices < xp.constant(end, np.int64))
        axis_counts = xp.sum(xp.cast(is_counted, x.dtype), [1])
        element_counts = element_counts * xp.reshape(axis_counts, [window.output_size, *[1] * (x.ndim - 1 - axis)])
    return sums / element_counts


@operator("LpPool", since=2, shape=infer_pool_shape, prepare=WindowAttributes.from_attributes)
def lp_pool(xp: Namespace, x: Array, *, prepared: WindowAttributes, p: int, results: Sequence[TensorType]) -> Array:
    patches = extract_pooling_windows(xp, x, prepared.compute_windows(x.shape[2:]), 0)
    return xp.reshape(compute_lp_norm(xp, patches, range(x.ndim, patches.ndim), p), results[0].shape)


def infer_global_pool_shape(x: TensorType, *, p: int = 1) -> TensorType:
    require_at_least(p, 1, "p")
    require_at_least(x.ndim, 2, "the input's rank")
    return TensorType(x.dtype, [*x.shape[:2], *[1] * (x.ndim - 2)])


@operator("GlobalAveragePool", shape=infer_global_pool_shape)
def global_average_pool(xp: Namespace, x: Array) -> Array:
    return xp.mean(x, range(2, x.ndim))


@operator("GlobalMaxPool", shape=infer_global_pool_shape)
def global_max_pool(xp: Namespace, x: Array) -> Array:
    return xp.max(x, range(2, x.ndim))


@operator("GlobalLpPool", since=2, shape=infer_global_pool_shape)
def global_lp_pool(xp: Namespace, x: Array, *, p: int) -> Array:
    return compute_lp_norm(xp, x, range(2, x.ndim), p)


def infer_unpool_shape(
    x: TensorType, indices: TensorType, output_shape: TensorType | None = None, *, prepared: WindowAttributes
) -> TensorType:
    require_shape(indices, x.shape, "the indices")
    require_shape(output_shape, [x.ndim], "output_shape")
    axes = prepared.split_by_axis(len(x.shape[2:]), prepared.kernel_shape)
    if output_shape is None:
        shape = list(x.shape[:2])
        for input_size, axis in zip(x.shape[2:], axes):
            shape.append((input_size - 1) * axis.stride + axis.kernel_size - axis.pad_begin - axis.pad_end)
    elif output_shape.static_value is None:
        return TensorType(x.dtype, [unknown_dim() for _ in x.shape])
    else:
        shape = elements(output_shape)
    for size in shape:
        require_at_least(size, 0, "each size of the output")
    return TensorType(x.dtype, shape)


@operator("MaxUnpool", since=9, shape=infer_unpool_shape, prepare=WindowAttributes.from_attributes, arithmetic=False)
def max_unpool(xp: Namespace, x: Array, indices: Array, *operands: Array, results: Sequence[TensorType]) -> Array:
    size = results[0].size
    error_message = "index {0} is outside the output, which ends at {1}. Does it need output_shape?"
    y = scatter_into_zeros(xp, size, xp.check_range(indices, size - 1, error_message), x, "none")
    return xp.reshape(y, results[0].shape)
