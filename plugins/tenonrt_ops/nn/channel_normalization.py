"""Normalizations of tensors whose axis 1 is the channel axis."""

from collections.abc import Sequence

from tenonrt.dims import product
from tenonrt.plugin import (
    Array,
    InvalidArgument,
    Namespace,
    TensorType,
    exact_quotient,
    like_input,
    operator,
    require_at_least,
    require_broadcastable,
    require_shape,
)
from tenonrt_ops.dtypes import get_float_dtype
from tenonrt_ops.index_arithmetic import align_to_axis
from tenonrt_ops.nn.normalization import compute_moments


def infer_batch_norm_shape(
    x: TensorType, *parameters: TensorType, output_count: int, training_mode: int | None = None, spatial: int = 1
) -> list[TensorType]:
    if training_mode == 0 and output_count > 1:
        raise InvalidArgument(f"it has {output_count} outputs, but gives only one unless training_mode is set")
    require_at_least(x.ndim, 1, "the input's rank")
    shape = (x.shape[1:2] if spatial == 1 else x.shape[1:]) or (1,)
    for name, parameter in zip(("the scale", "the bias", "the mean", "the variance"), parameters):
        require_shape(parameter, shape, name)
    return [like_input(x), *[TensorType(parameters[2].dtype, shape)] * 4]


@operator("BatchNormalization", since=7, shape=infer_batch_norm_shape)
def batch_normalization(
    xp: Namespace,
    x: Array,
    *parameters: Array,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
    results: Sequence[TensorType],
) -> list[Array]:
    input_mean, input_var = parameters[2:]
    scale, bias, mean, var = (align_to_axis(xp, xp.cast(parameter, x.dtype), 0, x.ndim - 1) for parameter in parameters)
    training_outputs = []
    # Before opset 14, requesting the statistics as outputs selects training mode.
    if training_mode or len(results) > 1:
        mean, _, var = compute_moments(xp, x, [0, *range(2, x.ndim)] if spatial == 1 else [0])
        current_mean = xp.cast(xp.reshape(mean, input_mean.shape), input_mean.dtype)
        current_var = xp.cast(xp.reshape(var, input_mean.shape), input_mean.dtype)
        running_mean = input_mean * momentum + current_mean * (1 - momentum)
        running_var = input_var * momentum + current_var * (1 - momentum)
        training_outputs = [running_mean, running_var, current_mean, current_var]
    y = (x - mean) * (scale / xp.sqrt(var + epsilon)) + bias
    return [y, *training_outputs]


def _scale_and_shift(xp: Namespace, x: Array, scale: Array, bias: Array) -> Array:
    scale, bias = (xp.reshape(vector, [product(vector.shape), *[1] * (x.ndim - 2)]) for vector in (scale, bias))
    return x * scale + bias


def _standardize(xp: Namespace, x: Array, epsilon: float) -> Array:
    _, centered, variance = compute_moments(xp, x, range(2, x.ndim))
    return centered * (1 / xp.sqrt(variance + epsilon))


def _group_channels(xp: Namespace, x: Array, group_count: int) -> Array:
    return xp.reshape(x, [x.shape[0], group_count, x.shape[1] // group_count * product(x.shape[2:])])


def infer_instance_norm_shape(x: TensorType, scale: TensorType, bias: TensorType) -> TensorType:
    require_at_least(x.ndim, 2, "the input's rank")
    require_shape(scale, x.shape[1:2], "the scale")
    require_shape(bias, x.shape[1:2], "the bias")
    return like_input(x)


@operator("InstanceNormalization", since=6, shape=infer_instance_norm_shape)
def instance_normalization(xp: Namespace, x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    return _scale_and_shift(xp, _standardize(xp, x, epsilon), scale, bias)


def infer_group_norm_shape(
    x: TensorType, *parameters: TensorType, num_groups: int, stash_type: int | None = None
) -> TensorType:
    """Opset 21 added `stash_type`, and changed the scale and bias from per-group to per-channel."""
    require_at_least(x.ndim, 2, "the input's rank")
    exact_quotient(x.shape[1], num_groups, "the channel count", "num_groups")
    if stash_type is not None:
        get_float_dtype("stash_type", stash_type)
    for parameter in parameters:
        require_broadcastable([parameter.size], [num_groups if stash_type is None else x.shape[1]], "the scale or bias")
    return like_input(x)


@operator("GroupNormalization", since=18, shape=infer_group_norm_shape)
def group_normalization_18(
    xp: Namespace, x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float
) -> Array:
    normalized = _standardize(xp, _group_channels(xp, x, num_groups), epsilon)
    return xp.reshape(_scale_and_shift(xp, normalized, scale, bias), x.shape)


@operator("GroupNormalization", since=21, shape=infer_group_norm_shape)
def group_normalization_21(
    xp: Namespace, x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float
) -> Array:
    normalized = _standardize(xp, _group_channels(xp, x, num_groups), epsilon)
    return _scale_and_shift(xp, xp.reshape(normalized, x.shape), scale, bias)


def infer_lrn_shape(x: TensorType, *, size: int) -> TensorType:
    require_at_least(x.ndim, 2, "the input's rank")
    require_at_least(size, 1, "size")
    return like_input(x)


@operator("LRN", shape=infer_lrn_shape)
def lrn(xp: Namespace, x: Array, *, size: int, alpha: float, beta: float, bias: float) -> Array:
    spatial_pads = [0] * (x.ndim - 2)
    squares = xp.pad(x * x, [0, (size - 1) // 2, *spatial_pads], [0, size // 2, *spatial_pads], xp.constant(0, x.dtype))
    square_sum = xp.reshape(xp.sum(xp.windows(squares, 1, x.shape[1], size, 1, 1), [x.ndim]), x.shape)
    return x / xp.power(bias + alpha / size * square_sum, xp.constant(beta, x.dtype))
