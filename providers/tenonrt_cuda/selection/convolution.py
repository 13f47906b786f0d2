"""Plans convolutions for cuDNN, which takes them unexpanded and channels-last, and applies symmetric padding itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tenonrt.dims import Dim, Symbol, minimum
from tenonrt.plugin import Array, Namespace, Node, Shape, TensorType
from tenonrt_cuda.ir.buffers import count_consumers, is_dense, replace_buffers
from tenonrt_cuda.ir.epilogue import Epilogue, match_epilogue
from tenonrt_cuda.ir.kernel_list import AnyKernel, KernelList, replace_kernels
from tenonrt_cuda.ir.values import (
    FLOAT32,
    apply_op,
    compute_dense_offset,
    convert_value,
    create_index_expr,
    load_element,
    sum_values,
)
from tenonrt_cuda.libraries.problem import LibraryOperation
from tenonrt_cuda.selection.extern_calls import LibraryCall, StridedOperand
from tenonrt_cuda.selection.operands import OperandStager, match_loaded_operand
from tenonrt_loops.ir.dtypes import FLOAT16_DTYPES
from tenonrt_loops.ir.extern import ExternParams
from tenonrt_loops.ir.indexing import compute_dense_strides, compute_offset, get_extent
from tenonrt_loops.ir.loop_ir import Buffer, Dot, ExternKernel, Kernel, Load, Value, is_extern_kernel
from tenonrt_loops.ir.ops import ElementwiseOp


@dataclass(frozen=True)
class ConvolutionParams(ExternParams):
    pads: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    group: int
    output_shape: Shape


def is_cudnn_convolution(node: Node) -> bool:
    """`node` is a Conv. A depthwise one is excluded: a generated kernel can fuse adjacent operators into it."""
    weight_type = node.input_types[1]
    if weight_type is None or weight_type.ndim > 5 or weight_type.dtype not in FLOAT16_DTYPES | {FLOAT32}:
        return False
    if any(pad < 0 for pad in node.prepared.pads or ()):
        return False
    return weight_type.shape[1] != 1 or node.prepared.group == 1


def convolve(
    xp: Namespace, x: Array, w: Array, bias: Array = None, *, prepared: Any, results: Sequence[TensorType]
) -> Array:
    """The operator function of Conv, as a channels-last extern kernel between two transposes."""
    (result,) = results
    windows = prepared.compute_windows(x.shape[2:], w.shape[2:])
    channels_last = [0, *range(2, x.ndim), 1]
    x = xp.transpose(xp.cast(x, result.dtype), channels_last)
    w = xp.transpose(xp.cast(w, result.dtype), channels_last)
    begin_pads = [window.pad_begin for window in windows]
    end_pads = [window.pad_end for window in windows]
    if begin_pads != end_pads or not all(isinstance(pad, int) for pad in begin_pads):
        x = xp.pad(x, [0, *begin_pads, 0], [0, *end_pads, 0], xp.constant(0, x.dtype))
        begin_pads = [0] * len(windows)
    shape = tuple(result.shape[axis] for axis in channels_last)
    strides = tuple(window.stride for window in windows)
    dilations = tuple(window.dilation for window in windows)
    params = ConvolutionParams(tuple(begin_pads), strides, dilations, prepared.group, shape)
    y = xp.call_extern_kernel(params, NotImplemented, TensorType(result.dtype, shape), x, w)
    y = xp.cast(y, np.float32)
    if bias is not None:
        y = y + xp.reshape(bias, shape[-1:])
    return xp.transpose(y, [0, y.ndim - 1, *range(1, y.ndim - 1)])


def plan_convolutions(kernels: KernelList, outputs: Sequence[Buffer]) -> KernelList:
    """Makes each convolution a library call, and fuses its only consumer if that is a supported epilogue."""
    consumer_counts = count_consumers(kernels) + Counter(outputs)
    convolutions = {kernel.buffer: kernel for kernel in kernels if is_extern_kernel(kernel, ConvolutionParams)}
    replacements: dict[AnyKernel, KernelList] = {
        convolution: [_plan_unfused(convolution, buffer)] for buffer, convolution in convolutions.items()
    }
    for kernel in kernels:
        if not isinstance(kernel, Kernel):
            continue
        for load in reversed(kernel.find_loads()):
            convolution = convolutions.get(load.buffer)
            if convolution is None or consumer_counts[load.buffer] != 1:
                continue
            fused = _plan_fused(convolution, kernel, load)
            if fused:
                replacements[convolution] = []
                replacements[kernel] = fused
                break
    return replace_kernels(kernels, replacements)


def _plan_unfused(convolution: ExternKernel, target: Buffer) -> ExternKernel:
    params = convolution.get_params(ConvolutionParams)
    x, w = convolution.inputs
    x_shape, w_shape = convolution.input_shapes
    operands = {
        "x": _create_dense_operand(x, x_shape),
        "w": _create_dense_operand(w, w_shape),
        "y": _create_dense_operand(target, params.output_shape),
    }
    settings: dict[str, Hashable] = {
        "pads": params.pads,
        "strides": params.strides,
        "dilations": params.dilations,
        "relu": False,
    }
    call = LibraryCall(LibraryOperation.CONVOLUTION, operands, settings, [_lower_to_loops(convolution, target)])
    return call.to_extern_kernel([convolution])


def _plan_fused(convolution: ExternKernel, consumer: Kernel, load: Load) -> KernelList | None:
    """`load` reads the output of `convolution` in `consumer`. Returns None if cuDNN cannot fuse `consumer`."""
    epilogue = match_epilogue(consumer.value, load)
    if epilogue is None or epilogue.scale != 1 or consumer.enclosing_loop is not convolution.enclosing_loop:
        return None
    if not _can_run_in_place(consumer, load):
        return None
    stager = OperandStager(consumer)
    addends = _stage_addends(epilogue, consumer, convolution.get_params(ConvolutionParams).output_shape, stager)
    if addends is None:
        return None
    unfused = _plan_unfused(convolution, consumer.buffer)
    in_place_epilogue = replace_buffers(consumer, {load.buffer: consumer.buffer})
    unfused_call = unfused.get_params(LibraryCall)
    settings = unfused_call.settings | {"relu": epilogue.relu}
    call = LibraryCall(
        LibraryOperation.CONVOLUTION, unfused_call.operands | addends, settings, [unfused, in_place_epilogue]
    )
    return [*stager.prologue_kernels, call.to_extern_kernel([convolution, consumer])]


def _can_run_in_place(kernel: Kernel, load: Load) -> bool:
    """Whether `load` is the only load of its buffer in `kernel`, and maps one to one onto the dense output."""
    has_same_type = kernel.buffer.dtype == load.dtype and kernel.buffer.size == load.buffer.size
    has_same_layout = bool(kernel.loops) and load.offset == kernel.offset and is_dense(kernel)
    return has_same_type and has_same_layout and kernel.get_read_buffers().count(load.buffer) == 1


def _stage_addends(
    epilogue: Epilogue, consumer: Kernel, shape: Shape, stager: OperandStager
) -> dict[str, StridedOperand] | None:
    """Returns the "residual" and "bias" operands, or None if cuDNN cannot fuse the addends."""
    dtype = consumer.buffer.dtype
    channel = consumer.loops[-1]
    has_channel_loop = get_extent(channel) == shape[-1]
    biases = [addend for addend in epilogue.addends if has_channel_loop and addend.free_indices <= {channel}]
    residuals = [addend for addend in epilogue.addends if addend not in biases]
    if len(residuals) > 1:
        return None
    operands = {}
    if residuals:
        residual = match_loaded_operand(residuals[0], consumer.loops, dtype)
        if residual is None or residual.strides != compute_dense_strides(residual.shape):
            return None
        operands["residual"] = _create_dense_operand(residual.buffer, shape, residual.offset)
    if biases:
        bias = stager.stage_operand(sum_values(biases), [channel], dtype)
        bias_shape = (1,) * (len(shape) - 1) + (shape[-1],)
        operands["bias"] = _create_dense_operand(bias.buffer, bias_shape, bias.offset)
    return operands


def _create_dense_operand(buffer: Buffer, shape: Shape, offset: Dim = 0) -> StridedOperand:
    return StridedOperand(buffer, offset, shape, compute_dense_strides(shape))


def _lower_to_loops(convolution: ExternKernel, target: Buffer) -> Kernel:
    """Returns the same convolution in the loop IR, as the fallback for cuDNN."""
    params = convolution.get_params(ConvolutionParams)
    x, w = convolution.inputs
    x_shape, w_shape = convolution.input_shapes
    loops = tuple(Symbol(f"y{axis}", size) for axis, size in enumerate(params.output_shape))
    reduction_loops = tuple(Symbol(f"w{axis}", size) for axis, size in enumerate(w_shape[1:]))
    image, *output_coordinates, output_channel = loops
    *taps, channel_in_group = reduction_loops
    axes = zip(output_coordinates, params.strides, taps, params.dilations, params.pads)
    input_coordinates = [coordinate * stride + tap * dilation - pad for coordinate, stride, tap, dilation, pad in axes]
    group = output_channel // (w_shape[0] // params.group)
    input_channel = group * w_shape[-1] + channel_in_group
    pixel = _load_padded(x, x_shape, [image, *input_coordinates, input_channel])
    weight = load_element(w, compute_offset([output_channel, *reduction_loops], compute_dense_strides(w_shape)))
    value = convert_value(Dot(FLOAT32, (pixel, weight), loops=reduction_loops), target.dtype)
    return Kernel(loops, target, compute_dense_offset(loops), value, convolution.source_nodes)


def _load_padded(buffer: Buffer, shape: Shape, indices: Sequence[Dim]) -> Load:
    """Loads from a channels-last tensor. A coordinate in the padding gives the indirect index -1, which loads 0."""
    offset: Value = create_index_expr(compute_offset(indices, compute_dense_strides(shape)))
    for coordinate, size in zip(indices[1:-1], shape[1:-1]):
        edge_distance = create_index_expr(minimum(coordinate, size - 1 - coordinate))
        is_padding = apply_op(ElementwiseOp.LESS, edge_distance, create_index_expr(0))
        offset = apply_op(ElementwiseOp.WHERE, is_padding, create_index_expr(-1), offset)
    element = Symbol("element", buffer.size)
    return Load(buffer.dtype, (offset,), buffer=buffer, offset=element, indirect_indices=(element,))
