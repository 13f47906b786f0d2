"""The softmax family, and normalizations over axes that an attribute selects."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import DataType

from tenonrt.dims import product
from tenonrt.plugin import (
    Array,
    InvalidArgument,
    Namespace,
    Operator,
    TensorType,
    axis_index,
    like_input,
    operator,
    require_broadcastable,
    require_choice,
)
from tenonrt_ops.dtypes import get_float_dtype


def infer_axiswise_shape(x: TensorType, *, axis: int) -> TensorType:
    axis_index(axis, x.ndim)
    return like_input(x)


def compute_softmax(xp: Namespace, x: Array, axes: Sequence[int]) -> Array:
    exponentials = xp.exp(x - xp.max(x, axes))
    return exponentials / xp.sum(exponentials, axes)


def compute_log_softmax(xp: Namespace, x: Array, axes: Sequence[int]) -> Array:
    shifted = x - xp.max(x, axes)
    # The maximum's term, exp(0) = 1, is left to log1p: in the sum it would absorb the small terms.
    is_max = xp.equal(shifted, 0)
    tie_count = xp.sum(xp.cast(is_max, x.dtype), axes) - 1
    return shifted - xp.map("log1p", xp.sum(xp.where(is_max, 0, xp.exp(shifted)), axes) + tie_count)


def _compute_hardmax(xp: Namespace, x: Array, axes: Sequence[int]) -> Array:
    sizes = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    indices = xp.reshape(xp.arange(product(sizes)), sizes)
    is_max = xp.equal(x, xp.max(x, axes)) | ~xp.equal(x, x)
    return xp.equal(indices, xp.min(xp.where(is_max, indices, np.iinfo(np.int64).max), axes))


def _define_softmax_versions(
    op_type: str, compute: Callable[[Namespace, Array, Sequence[int]], Array]
) -> tuple[Operator, Operator]:
    """Before opset 13 these operators normalize over `axis` and all later axes; from opset 13, over `axis` only."""

    @operator(op_type, shape=infer_axiswise_shape)
    def version_1(xp: Namespace, x: Array, *, axis: int) -> Array:
        return compute(xp, x, range(axis_index(axis, x.ndim), x.ndim))

    @operator(op_type, since=13, shape=infer_axiswise_shape)
    def version_13(xp: Namespace, x: Array, *, axis: int) -> Array:
        return compute(xp, x, [axis_index(axis, x.ndim)])

    return version_1, version_13


softmax_1, softmax_13 = _define_softmax_versions("Softmax", compute_softmax)
log_softmax_1, log_softmax_13 = _define_softmax_versions("LogSoftmax", compute_log_softmax)
hardmax_1, hardmax_13 = _define_softmax_versions("Hardmax", _compute_hardmax)


def compute_moments(xp: Namespace, x: Array, axes: Sequence[int]) -> tuple[Array, Array, Array]:
    """Returns the mean over `axes`, `x - mean`, and the variance."""
    mean = xp.mean(x, axes)
    centered = x - mean
    return mean, centered, xp.mean(centered * centered, axes)


def infer_layer_norm_shape(
    x: TensorType, *parameters: TensorType | None, axis: int, stash_type: int, output_count: int = 1
) -> list[TensorType]:
    """As in onnxruntime, `stash_type` is validated only if it is the dtype of an output."""
    axis = axis_index(axis, x.ndim)
    for parameter in filter(None, parameters):
        require_broadcastable(parameter.shape, x.shape, "its scale or bias")
    if output_count == 1:
        return [like_input(x)]
    statistic = TensorType(get_float_dtype("stash_type", stash_type), [*x.shape[:axis], *[1] * (x.ndim - axis)])
    return [like_input(x), statistic, statistic]


@operator("LayerNormalization", since=17, shape=infer_layer_norm_shape, ignores_unknown_attributes=True)
def layer_normalization(
    xp: Namespace, x: Array, scale: Array, bias: Array = None, *, axis: int, epsilon: float
) -> list[Array]:
    mean, centered, variance = compute_moments(xp, x, range(axis_index(axis, x.ndim), x.ndim))
    inv_std_dev = 1 / xp.sqrt(variance + epsilon)
    y = centered * inv_std_dev * scale
    return [y if bias is None else y + bias, mean, inv_std_dev]


def infer_rms_norm_shape(x: TensorType, scale: TensorType, *, axis: int, stash_type: int) -> TensorType:
    return TensorType(scale.dtype, infer_layer_norm_shape(x, scale, axis=axis, stash_type=stash_type)[0].shape)


@operator("RMSNormalization", since=23, shape=infer_rms_norm_shape)
def rms_normalization(xp: Namespace, x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int) -> Array:
    x = xp.cast(x, np.float64) if stash_type == DataType.DOUBLE else x
    inv_rms = 1 / xp.sqrt(xp.mean(x * x, range(axis_index(axis, x.ndim), x.ndim)) + epsilon)
    return xp.cast(x * inv_rms, scale.dtype) * scale


def compute_lp_norm(xp: Namespace, x: Array, axes: Sequence[int], p: int) -> Array:
    if p == 1:
        return xp.sum(xp.abs(x), axes)
    if p == 2:
        return xp.sqrt(xp.sum(x * x, axes))
    power_sum = xp.sum(xp.power(xp.abs(x), xp.constant(p, x.dtype)), axes)
    return xp.power(power_sum, xp.constant(1 / p, x.dtype))


def infer_lp_normalization_shape(x: TensorType, *, axis: int, p: int) -> TensorType:
    require_choice("p", p, [1, 2])
    return infer_axiswise_shape(x, axis=axis)


@operator("LpNormalization", shape=infer_lp_normalization_shape)
def lp_normalization(xp: Namespace, x: Array, *, axis: int, p: int) -> Array:
    norm = compute_lp_norm(xp, x, [axis_index(axis, x.ndim)], p)
    return xp.where(xp.equal(norm, 0), 0, x / norm)


def _resolve_moment_axes(axes: Sequence[int], ndim: int) -> list[int]:
    """Like onnxruntime, ignores repeated and out-of-range axes, so that the default [0, 2, 3] suits any rank."""
    resolved = [axis for axis in range(ndim) if not axes or axis in axes or axis - ndim in axes]
    if axes and not resolved:
        raise InvalidArgument(f"each of the axes {list(axes)} is outside a tensor of rank {ndim}")
    return resolved


def infer_mean_variance_shape(x: TensorType, *, axes: Sequence[int]) -> TensorType:
    _resolve_moment_axes(axes, x.ndim)
    return like_input(x)


@operator("MeanVarianceNormalization", since=9, shape=infer_mean_variance_shape)
def mean_variance_normalization(xp: Namespace, x: Array, *, axes: Sequence[int], epsilon: float = 1e-9) -> Array:
    _, centered, variance = compute_moments(xp, x, _resolve_moment_axes(axes, x.ndim))
    return centered / (xp.sqrt(variance) + epsilon)
