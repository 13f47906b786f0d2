"""A stable merge sort of indices, which keeps only the smallest keys of each row, and a search in its result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol
from tenonrt_cuda.codegen.element_schedule import ElementSchedule
from tenonrt_cuda.codegen.scope import CodegenScope
from tenonrt_cuda.codegen.writer import KernelWriter
from tenonrt_cuda.ir.values import INT64
from tenonrt_loops.ir.loop_ir import Buffer

PASS_INDEX = Symbol("merge pass")
PASS_COUNT = Symbol("merge pass count")


def count_merge_passes(length: int) -> int:
    return max((length - 1).bit_length(), 1)


@dataclass
class MergePass(ElementSchedule):
    """Merges pairs of sorted runs of `2 ** pass_index` indices. A thread ranks its element in the sibling run.

    A run keeps its first `k` elements. Passes alternate between the halves of `scratch`, and the last one writes the
    `[row, k]` result.
    """

    keys: Buffer
    scratch: Buffer
    length: Dim
    k: Dim
    pass_index: Symbol = PASS_INDEX
    pass_count: Symbol = PASS_COUNT

    def emit_element(self, scope: CodegenScope, element: str) -> None:
        writer = scope.writer
        length = scope.emit_dim(self.length)
        k = scope.emit_dim(self.k)
        pass_index = scope.emit_dim(self.pass_index)
        half_size = scope.emit_dim(self.element_count)
        position = writer.declare_variable(INT64, f"(u64){element} % (u64){length}")
        row_start = writer.declare_variable(INT64, f"{element} - {position}")
        width = writer.declare_variable(INT64, f"1LL << {pass_index}")
        rank = writer.declare_variable(INT64, f"{position} & ({width} - 1)")

        def load_index(run_position: str) -> str:
            source = f"{writer.buffers[self.scratch]}[{pass_index} % 2 * {half_size} + {row_start} + {run_position}]"
            return f"({pass_index} ? {source} : {run_position})"

        def load_key(index: str) -> str:
            return f"{writer.buffers[self.keys]}[{row_start} + {index}]"

        with writer.emit_block(f"if ({rank} < {k})"):
            index = writer.declare_variable(INT64, load_index(position))
            key = writer.declare_variable(self.keys.dtype, load_key(index))
            sibling_start = writer.declare_variable(INT64, f"({position} - {rank}) ^ {width}")
            kept_count = writer.declare_variable(INT64, f"{width} < {k} ? {width} : {k}")
            remaining_count = f"{length} - {sibling_start}"
            sibling_count = f"{remaining_count} < {kept_count} ? {remaining_count} : {kept_count}"

            def is_before(middle: str) -> str:
                other = writer.declare_variable(self.keys.dtype, load_key(load_index(f"({sibling_start} + {middle})")))
                return f"{other} < {key} || ({other} == {key} && {sibling_start} < {position})"

            writer.emit_line(f"{rank} += {_emit_partition_point(writer, sibling_count, is_before)};")
            with writer.emit_block(f"if ({rank} < {k})"):
                merged_start = f"{row_start} + ({position} & -2 * {width})"
                target = (
                    f"{writer.buffers[self.scratch]}[({pass_index} + 1) % 2 * {half_size} + {merged_start} + {rank}]"
                )
                with writer.emit_block(f"if ({pass_index} + 1 < {scope.emit_dim(self.pass_count)})"):
                    writer.emit_line(f"{target} = {index};")
                with writer.emit_block("else"):
                    writer.emit_line(
                        f"{writer.buffers[self.kernel.buffer]}[{row_start} / {length} * {k} + {rank}] = {index};"
                    )


@dataclass
class FirstOccurrences(ElementSchedule):
    """Finds the lowest index of each key by a binary search. `order` is the stable sort of `keys`."""

    keys: Buffer
    order: Buffer

    def emit_element(self, scope: CodegenScope, element: str) -> None:
        writer = scope.writer
        keys = writer.buffers[self.keys]
        order = writer.buffers[self.order]
        key = writer.declare_variable(self.keys.dtype, f"{keys}[{element}]")
        position = _emit_partition_point(
            writer, scope.emit_dim(self.element_count), lambda middle: f"{keys}[{order}[{middle}]] < {key}"
        )
        writer.emit_line(f"{writer.buffers[self.kernel.buffer]}[{element}] = {order}[{position}];")


def _emit_partition_point(writer: KernelWriter, count: str, is_before: Callable[[str], str]) -> str:
    """Emits a binary search for the number of leading positions, of `count`, at which `is_before` holds."""
    low = writer.declare_variable(INT64, "0")
    high = writer.declare_variable(INT64, count)
    with writer.emit_block(f"while ({low} < {high})"):
        middle = writer.declare_variable(INT64, f"({low} + {high}) >> 1")
        writer.emit_line(f"if ({is_before(middle)}) {low} = {middle} + 1; else {high} = {middle};")
    return low
