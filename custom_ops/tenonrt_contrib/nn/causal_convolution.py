"""Depthwise causal convolutions that carry their last inputs from one run to the next."""

from typing import Literal

from onnx_ir import Value

from tenonrt import errors
from tenonrt.plugin import Builder, require_at_least, require_choice
from tenonrt_contrib.primitives import (
    add_optional,
    emit_dim,
    emit_float,
    emit_ints,
    require_input_shape,
    unsqueeze,
    upcast,
)
from tenonrt_contrib.ragged_batch import RaggedBatch, validate_capture_count
from tenonrt_contrib.schema import Int32, NarrowFloat, OptionalInt32, OptionalNarrowFloat, expansion

type Activation = Literal["none", "silu", "swish"]
_SWAP_LAST_AXES = [0, 2, 1]


@expansion("CausalConvWithState", outputs=2, opset=29)
def causal_conv_with_state(
    op: Builder,
    x: NarrowFloat,
    weight: NarrowFloat,
    bias: OptionalNarrowFloat,
    past_state: OptionalNarrowFloat,
    *,
    activation: Activation = "none",
    dilation: int = 1,
    channels_last: int = 0,
    ndim: int = 1,
    state_window: int = 0,
    state_length: int = 0,
    state_channels_last: int = -1,
    state_update_capacity: int = 0,
    input_channels: int = 0,
    input_channel_offset: int = 0,
) -> list[Value]:
    gpu_attributes = {
        "ndim": ndim != 1,
        "state_window": state_window,
        "state_length": state_length,
        "state_channels_last": state_channels_last != -1,
        "state_update_capacity": state_update_capacity,
        "input_channels": input_channels,
        "input_channel_offset": input_channel_offset,
    }
    for name, is_set in gpu_attributes.items():
        if is_set:
            raise errors.NotImplemented(f"its attribute {name!r} is for GPU kernels, and must have its default value")
    require_choice("its attribute 'channels_last'", channels_last, [0, 1])
    if not channels_last:
        return list(
            op.CausalConvWithState(x, weight, bias, past_state, activation=activation, dilation=dilation, outputs=2)
        )

    shape = op.type_of(x).shape
    require_at_least(len(shape), 3, "the rank of its first input")
    require_input_shape(op, past_state, [shape[0], None, *shape[2:]], "past_state")

    def to_channels_first(value: Value) -> Value:
        merged_shape = op.Concat(op.Shape(value, end=2), op.ReduceProd(op.Shape(value, start=2)), axis=0)
        return op.Transpose(op.Reshape(value, merged_shape, allowzero=1), perm=_SWAP_LAST_AXES)

    def to_channels_last(value: Value) -> Value:
        transposed = op.Transpose(value, perm=_SWAP_LAST_AXES)
        return op.Reshape(transposed, op.Concat(op.Shape(transposed, end=2), op.Shape(x, start=2), axis=0), allowzero=1)

    state = past_state and to_channels_first(past_state)
    outputs = op.CausalConvWithState(
        to_channels_first(x), weight, bias, state, activation=activation, dilation=dilation, outputs=2
    )
    return [to_channels_last(output) for output in outputs]


@expansion("VarlenCausalConvWithState", outputs=3)
def varlen_causal_conv_with_state(
    op: Builder,
    x: NarrowFloat,
    weight: NarrowFloat,
    cumulative_sequence_length: Int32,
    bias: OptionalNarrowFloat,
    initial_state: NarrowFloat,
    capture_count: OptionalInt32,
    kernel_delta: OptionalNarrowFloat,
    previous_mask: OptionalNarrowFloat,
    *,
    activation: Activation = "none",
    dilation: int = 1,
    state_update_capacity: int = 0,
    group_size: int = 1,
    delta_offset: int = 0,
) -> list[Value]:
    if kernel_delta is not None or previous_mask is not None:
        raise errors.NotImplemented("its inputs 'kernel_delta' and 'previous_mask' are for GPU kernels")
    _, channel_count = require_input_shape(op, x, [None, None], "input")
    kernel_size = require_input_shape(op, weight, [channel_count, 1, None], "weight")[2]
    require_at_least(kernel_size, 1, "the kernel's size")
    require_at_least(dilation, 1, "dilation")
    require_input_shape(op, bias, [channel_count], "bias")
    batch = RaggedBatch.from_offsets(op, cumulative_sequence_length, x, "cumulative_sequence_length")
    state_shape = [batch.batch_size, channel_count, (kernel_size - 1) * dilation]
    require_input_shape(op, initial_state, state_shape, "initial_state")
    validate_capture_count(op, capture_count, state_update_capacity, batch.batch_size)

    tokens = upcast(op, x)
    history = op.Transpose(upcast(op, initial_state), perm=_SWAP_LAST_AXES)
    taps = op.Range(op.Sub(emit_ints(op, 1), emit_dim(op, weight, 2)), emit_ints(op, 1), emit_ints(op, 1))
    windows = batch.gather_windows(tokens, history, op.Mul(taps, emit_ints(op, dilation)))
    products = op.Mul(windows, op.Transpose(upcast(op, weight), perm=[1, 2, 0]))
    y = add_optional(op, op.ReduceSum(products, emit_ints(op, [1]), keepdims=0), bias and upcast(op, bias))
    if activation != "none":
        y = op.Swish(y)
    final_state = op.Transpose(batch.advance_history(tokens, history), perm=_SWAP_LAST_AXES)
    sequences = unsqueeze(op, batch.emit_sequence_indices(), 1)
    leading_tokens = batch.gather_tokens(tokens, sequences, emit_ints(op, range(state_update_capacity)))
    is_captured = batch.emit_capture_mask(capture_count, state_update_capacity)
    state_update = op.Where(is_captured, leading_tokens, emit_float(op, 0, like=tokens))
    return [op.CastLike(output, x) for output in (y, final_state, state_update)]
