"""Building blocks of the tensor-core kernels. `intrinsics` documents the fragment layout of the MMA instruction.

A dot product is invariant under a permutation of k, so a thread loads consecutive elements directly from global memory
into both fragments, and no tile is staged in shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tenonrt.plugin import DType
from tenonrt_cuda.codegen.writer import BLOCK_SIZE, WARP_SIZE, KernelWriter
from tenonrt_cuda.ir.values import INT64

TILE_ROWS = 16
TILE_COLUMNS = 8

"""The instruction's result is `TILE_ROWS` by `TILE_COLUMNS`, and its k is 16."""
FRAGMENT_ROW_OFFSETS = (0, 8)
"""A thread holds the rows `quad` and `quad + 8` of a tile."""
WARPS_PER_BLOCK = BLOCK_SIZE // WARP_SIZE


class ThreadPosition(NamedTuple):
    warp: str
    quad: str
    """The group of four lanes, from 0 to 7. It holds one row of `a` and of the result, and one column of `b`."""
    quad_lane: str
    """The lane's index in its quad."""


def emit_thread_position(writer: KernelWriter) -> ThreadPosition:
    expressions = f"threadIdx.x / {WARP_SIZE}", f"threadIdx.x % {WARP_SIZE} / 4", "threadIdx.x % 4"
    return ThreadPosition(*(writer.declare_variable(INT64, expression) for expression in expressions))


def emit_clamp(writer: KernelWriter, index: str, count: str) -> str:
    """Clamps `index` to `count - 1`, so that every load is in bounds."""
    return writer.declare_variable(INT64, f"{index} < {count} ? {index} : {count} - 1")


def emit_fragment_rows(writer: KernelWriter, thread: ThreadPosition, first_row: str, row_count: str) -> list[str]:
    """Returns the clamped indices of the thread's two rows of the tile that starts at `first_row`."""
    return [emit_clamp(writer, f"{first_row} + {thread.quad} + {offset}", row_count) for offset in FRAGMENT_ROW_OFFSETS]


def load_vector(
    writer: KernelWriter, element_type: str, count: int, address: str, condition: str = "true"
) -> list[str]:
    """Returns the expressions of the `count` elements, which are zero unless `condition` holds."""
    vector = writer.emit_vector_load(element_type, count, address, condition)
    return [f"{vector}.elements[{index}]" for index in range(count)]


def emit_mma(
    writer: KernelWriter, dtype: DType, accumulator: str, top: Sequence[str], bottom: Sequence[str], b: Sequence[str]
) -> None:
    """`top` and `bottom` are the thread's registers of its two rows of `a`. Each register is a pair of elements."""
    for index in range(0, len(b), 2):
        registers = top[index], bottom[index], top[index + 1], bottom[index + 1], b[index], b[index + 1]
        writer.emit_line(f"mma_{dtype.name}({accumulator}, {', '.join(registers)});")
