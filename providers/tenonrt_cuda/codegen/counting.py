"""Prefix sums and histograms."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, ceil_div
from tenonrt.plugin import DType
from tenonrt_cuda.codegen.element_schedule import ElementSchedule
from tenonrt_cuda.codegen.expressions import format_cast, format_function
from tenonrt_cuda.codegen.scope import CodegenScope
from tenonrt_cuda.ir.values import INT64
from tenonrt_loops.ir.loop_ir import Buffer
from tenonrt_loops.ir.ops import ElementwiseOp


@dataclass
class ChunkSums(ElementSchedule):
    """A thread sums one chunk of the middle axis of `source`, which is `[outer, length, inner_size]`.

    It stores each running sum, or with `stores_totals` only the last, in `[outer, chunk, inner_size]`. The sum starts
    from the chunk's element of `offsets`, which has that shape too. With `reverse`, chunks count from the end.
    """

    source: Buffer
    offsets: Buffer | None
    length: Dim
    inner_size: Dim
    chunk_length: Dim
    accumulator_dtype: DType
    stores_totals: bool
    exclusive: bool
    reverse: bool

    def emit_element(self, scope: CodegenScope, element: str) -> None:
        writer = scope.writer
        dtype = self.accumulator_dtype
        length = scope.emit_dim(self.length)
        inner_size = scope.emit_dim(self.inner_size)
        chunk_length = scope.emit_dim(self.chunk_length)
        chunk_count = scope.emit_dim(
            1 if self.chunk_length == self.length else ceil_div(self.length, self.chunk_length)
        )
        inner = writer.declare_variable(INT64, f"{element} % {inner_size}")
        start = writer.declare_variable(INT64, f"{element} / {inner_size} % {chunk_count} * {chunk_length}")
        outer = writer.declare_variable(INT64, f"{element} / {inner_size} / {chunk_count}")
        stop = writer.declare_variable(
            INT64, format_function(ElementwiseOp.MINIMUM, INT64, length, f"{start} + {chunk_length}")
        )
        target = writer.buffers[self.kernel.buffer]
        total = writer.declare_variable(dtype, f"{writer.buffers[self.offsets]}[{element}]" if self.offsets else "0")
        with writer.emit_loop(start, stop) as step:
            position = f"({length} - 1 - {step})" if self.reverse else step
            offset = writer.declare_variable(INT64, f"({outer} * {length} + {position}) * {inner_size} + {inner}")
            addend = writer.declare_variable(dtype, f"{writer.buffers[self.source]}[{offset}]")
            previous = writer.declare_variable(dtype, total)
            writer.emit_line(f"{total} = {format_function(ElementwiseOp.ADD, dtype, total, addend)};")
            if not self.stores_totals:
                result = format_cast(previous if self.exclusive else total, dtype, self.kernel.buffer.dtype)
                writer.emit_line(f"{target}[{offset}] = {result};")
        if self.stores_totals:
            writer.emit_line(f"{target}[{element}] = {total};")


@dataclass
class Histogram(ElementSchedule):
    """Adds each int64 element of `weights` to its bin. Integer sums do not depend on the order of the atomics."""

    bin_indices: Buffer
    weights: Buffer

    def emit_element(self, scope: CodegenScope, element: str) -> None:
        buffers = scope.writer.buffers
        address = f"(u64*){buffers[self.kernel.buffer]} + {buffers[self.bin_indices]}[{element}]"
        scope.writer.emit_line(f"atomicAdd({address}, (u64){buffers[self.weights]}[{element}]);")
