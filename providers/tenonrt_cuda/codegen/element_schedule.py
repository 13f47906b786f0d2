"""The base of the schedules for extern kernels in which each thread works alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tenonrt.dims import Dim
from tenonrt_cuda.codegen.scope import CodegenScope
from tenonrt_cuda.codegen.thread_groups import compute_grid, iterate_rows
from tenonrt_cuda.codegen.writer import Grid, KernelWriter
from tenonrt_loops.ir.loop_ir import ExternKernel


@dataclass
class ElementSchedule:
    """Runs the code of `emit_element` for each index below `element_count`. `kernel` lists the buffers that it uses."""

    kernel: ExternKernel
    element_count: Dim

    def get_extents(self) -> list[Dim]:
        return [self.element_count]

    def choose_grid(self, extents: Sequence[int]) -> Grid:
        return compute_grid(extents[0])

    def emit(self, writer: KernelWriter) -> None:
        scope = CodegenScope(writer)
        with (
            iterate_rows(writer, scope.emit_dim(self.element_count), 1) as row,
            writer.emit_block(f"if ({row.in_bounds})"),
        ):
            self.emit_element(scope, row.row_index)

    def emit_element(self, scope: CodegenScope, element: str) -> None:
        raise NotImplementedError
