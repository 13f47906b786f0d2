"""Matches loads and stores as strided operands, and stages those that do not match through dense temporaries."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from tenonrt.dims import Dim, Symbol, get_coefficient, is_nonnegative, substitute, total
from tenonrt.plugin import DType
from tenonrt_cuda.ir.kernel_list import KernelList
from tenonrt_cuda.ir.values import convert_value, is_direct_load, load_element, strip_widening_cast
from tenonrt_cuda.selection.extern_calls import StridedOperand
from tenonrt_loops.ir.indexing import compute_dense_strides, find_loop_indices, get_extent, get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, Load, Value
from tenonrt_loops.ir.loop_transforms import coalesce_loops, replace_value, split_divided_loops


def match_strided_operand(buffer: Buffer, offset: Dim, loops: Sequence[Symbol]) -> StridedOperand | None:
    """Returns None unless `offset` is affine in `loops` with nonnegative strides, and depends on no other loop."""
    strides: list[Dim] = []
    dense_stride: Dim = 1
    for loop in reversed(loops):
        stride = dense_stride if get_extent(loop) == 1 else get_coefficient(offset, loop)
        if stride is None or find_loop_indices(stride) or not is_nonnegative(stride):
            return None
        strides.insert(0, stride)
        dense_stride = stride * get_extent(loop)
    base_offset = substitute(offset, dict.fromkeys(loops, 0))
    if find_loop_indices(base_offset):
        return None
    return StridedOperand(buffer, base_offset, tuple(map(get_extent, loops)), tuple(strides))


def is_row_major(operand: StridedOperand) -> bool:
    """Whether the last axis of `operand` is contiguous, and its rows do not overlap."""
    if operand.strides[-1] != 1:
        return False
    return len(operand.strides) == 1 or is_nonnegative(operand.strides[-2] - operand.shape[-1])


def match_loaded_operand(value: Value, loops: Sequence[Symbol], dtype: DType) -> StridedOperand | None:
    """Returns the view that `value` loads, if it is a strided load from a buffer of `dtype`."""
    load = strip_widening_cast(value)
    if is_direct_load(load) and load.dtype == dtype:
        return match_strided_operand(load.buffer, load.offset, loops)
    return None


class OperandStager:
    """Collects the copies before and after one call. Those that read only weights are constant-folded later."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.prologue_kernels: KernelList = []
        self.epilogue_kernels: KernelList = []

    def stage_operand(
        self,
        value: Value,
        loops: Sequence[Symbol],
        dtype: DType,
        is_supported: Callable[[StridedOperand], bool] = is_row_major,
    ) -> StridedOperand:
        """Returns the view that `value` loads if it `is_supported`, and otherwise a dense copy."""
        operand = match_loaded_operand(value, loops, dtype)
        if operand is None or not is_supported(operand):
            operand, _ = self._copy_to_temporary(value, loops, dtype)
        return operand

    def copy_operand(self, value: Value, loops: Sequence[Symbol], dtype: DType) -> Load:
        """Stores `value` in a dense temporary, and returns the load from it."""
        operand, offset = self._copy_to_temporary(value, loops, dtype)
        return load_element(operand.buffer, offset)

    def stage_result(self, accumulator: Value, loops: Sequence[Symbol], dtype: DType) -> tuple[StridedOperand, Kernel]:
        """Returns a temporary for `accumulator` and a kernel that computes it. An epilogue kernel reads it."""
        operand, offset = _create_temporary(loops, loops, dtype)
        load = convert_value(load_element(operand.buffer, offset), accumulator.dtype)
        self.epilogue_kernels.append(self._canonicalize_kernel(replace_value(self._kernel, accumulator, load)))
        producer = Kernel(tuple(loops), operand.buffer, offset, convert_value(accumulator, dtype))
        return operand, self._canonicalize_kernel(producer)

    def _copy_to_temporary(self, value: Value, loops: Sequence[Symbol], dtype: DType) -> tuple[StridedOperand, Dim]:
        stored_loops = [loop for loop in loops if loop in value.free_indices or loop in loops[-2:]]
        operand, offset = _create_temporary(loops, stored_loops, dtype)
        copy_kernel = Kernel(tuple(stored_loops), operand.buffer, offset, convert_value(value, dtype))
        self.prologue_kernels.append(self._canonicalize_kernel(copy_kernel))
        return operand, offset

    def _canonicalize_kernel(self, kernel: Kernel) -> Kernel:
        offset_loops = find_loop_indices(kernel.offset)
        loops = tuple(loop for loop in kernel.loops if loop in offset_loops or get_extent(loop) != 1)
        kernel = dataclasses.replace(
            kernel, loops=loops, source_nodes=self._kernel.source_nodes, enclosing_loop=self._kernel.enclosing_loop
        )
        return coalesce_loops(split_divided_loops(kernel)[0])


def _create_temporary(
    loops: Sequence[Symbol], stored_loops: Sequence[Symbol], dtype: DType
) -> tuple[StridedOperand, Dim]:
    """Returns an operand that is dense along `stored_loops` and broadcast along other `loops`, and its offset."""
    strides = dict(zip(stored_loops, compute_dense_strides([get_extent(loop) for loop in stored_loops])))
    buffer = Buffer(dtype, get_trip_count(stored_loops))
    operand = StridedOperand(buffer, 0, tuple(map(get_extent, loops)), tuple(strides.get(loop, 0) for loop in loops))
    return operand, total(loop * stride for loop, stride in strides.items() if get_extent(loop) != 1)
