"""Distributes a kernel's rows over thread groups, and reduces a value across the threads of one group."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tenonrt.plugin import DType
from tenonrt_cuda.codegen.expressions import format_function
from tenonrt_cuda.codegen.writer import BLOCK_SIZE, WARP_SIZE, Grid, KernelWriter
from tenonrt_cuda.ir.values import BOOL, INT64
from tenonrt_loops.ir.ops import ElementwiseOp

SATURATING_THREAD_COUNT = 1 << 16
"""The approximate number of threads that saturates a large GPU."""
_MAX_BLOCK_COUNT = 1 << 14


def compute_grid(row_count: int, group_size: int = 1) -> Grid:
    """`group_size` is rounded down to a power of two that fits in a block."""
    group_size = min(1 << (max(group_size, 1).bit_length() - 1), BLOCK_SIZE)
    return Grid(min(-(-row_count * group_size // BLOCK_SIZE), _MAX_BLOCK_COUNT), group_size)


class RowPosition(NamedTuple):
    row_index: str
    rank: str
    """This thread's index in its group."""
    in_bounds: str


@contextmanager
def iterate_rows(writer: KernelWriter, row_count: str, group_size: int | None) -> Iterator[RowPosition]:
    """Emits the loop over rows. A `group_size` of None is chosen at launch.

    A group past the last row recomputes that row and stores nothing, so that every thread reaches every barrier.
    """
    writer.emit_line(f"const unsigned group_size = {group_size or 'launch_group_size'};")
    rank = writer.declare_variable(INT64, "threadIdx.x & (group_size - 1)")
    writer.emit_line("wait_for_previous_kernel();")
    with writer.emit_grid_stride_loop(row_count, f"{BLOCK_SIZE} / group_size") as first:
        index = writer.declare_variable(INT64, f"{first} + threadIdx.x / group_size")
        in_bounds = writer.declare_variable(BOOL, f"{index} < {row_count}")
        yield RowPosition(writer.declare_variable(INT64, f"{in_bounds} ? {index} : {row_count} - 1"), rank, in_bounds)


def reduce_group(writer: KernelWriter, op: ElementwiseOp, dtype: DType, accumulator: str) -> None:
    """All-reduces `accumulator` over the thread group: with shuffles within each warp, then through shared memory."""
    first_mask = f"(group_size < {WARP_SIZE} ? group_size : {WARP_SIZE}) / 2"
    with writer.emit_block(f"for (int lane_mask = {first_mask}; lane_mask; lane_mask /= 2)"):
        other = writer.declare_variable(dtype, f"__shfl_xor_sync(0xffffffff, +{accumulator}, lane_mask)")
        writer.emit_line(f"{accumulator} = {format_function(op, dtype, accumulator, other)};")
    with writer.emit_block(f"if (group_size > {WARP_SIZE})"):
        partials = writer.declare_array(dtype, BLOCK_SIZE // WARP_SIZE, shared=True)
        writer.emit_line("__syncthreads();")  # Threads may still be reading the previous row's partials.
        writer.emit_line(f"if (threadIdx.x % {WARP_SIZE} == 0) {partials}[threadIdx.x / {WARP_SIZE}] = {accumulator};")
        writer.emit_line("__syncthreads();")
        first_warp = writer.declare_variable(INT64, f"(threadIdx.x & -group_size) / {WARP_SIZE}")
        writer.emit_line(f"{accumulator} = {partials}[{first_warp}];")
        with writer.emit_loop(1, f"group_size / {WARP_SIZE}") as warp:
            other = f"{partials}[{first_warp} + {warp}]"
            writer.emit_line(f"{accumulator} = {format_function(op, dtype, accumulator, other)};")
