"""The API functions for `OrtKernelContext`, which represents one call of a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_size_t
from typing import Any

from numpy.typing import NDArray

from tenonrt import errors
from tenonrt.plugin import DType
from tenonrt_native.ffi import HandleOwner, api_function, call_native
from tenonrt_native.tensors import Tensor, read_shape


class KernelContext(HandleOwner):
    def __init__(self, inputs: Sequence[NDArray[Any] | None], output_dtypes: Sequence[DType]) -> None:
        super().__init__()
        self.inputs = [None if x is None else Tensor(x) for x in inputs]
        self.output_dtypes = output_dtypes
        self.outputs: dict[int, Tensor] = {}


@api_function("KernelContext_GetInputCount", out_type=c_size_t)
def _get_input_count(context: KernelContext) -> int:
    return len(context.inputs)


@api_function("KernelContext_GetOutputCount", out_type=c_size_t)
def _get_output_count(context: KernelContext) -> int:
    return len(context.output_dtypes)


@api_function("KernelContext_GetInput", out_type=c_size_t)
def _get_input(context: KernelContext, index: int) -> int:
    """Returns null for an omitted input."""
    tensor = context.inputs[index] if index < len(context.inputs) else None
    return 0 if tensor is None else context.get_child_handle(index, lambda: tensor)


@api_function("KernelContext_GetOutput", out_type=c_size_t)
def _get_output(context: KernelContext, index: int, dims_address: int, rank: int) -> int:
    if index >= len(context.output_dtypes):
        return 0
    shape = read_shape(dims_address, rank)
    if index not in context.outputs:
        context.outputs[index] = Tensor.allocate(context.output_dtypes[index], shape)
    previous_shape = list(context.outputs[index].array.shape)
    if previous_shape != shape:
        raise errors.InvalidArgument(f"output {index} was requested with shape {previous_shape}, and now with {shape}")
    # Inputs take the non-negative keys.
    return context.get_child_handle(~index, lambda: context.outputs[index])


@api_function("KernelContext_GetGPUComputeStream", out_type=c_size_t)
def _get_compute_stream(context: KernelContext) -> int:
    return 0


@api_function("KernelContext_ParallelFor")
def _parallel_for(
    context: KernelContext, function: int, iteration_count: int, batch_count: int, user_data: int
) -> None:
    """Runs sequentially, on the caller's thread."""
    for index in range(iteration_count):
        call_native(function, user_data, index)
