"""Scatters rows of updates into a copy of a table, or into the table itself."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol, ceil_div, product
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.reductions import emit_combine
from tenonrt_cpu.codegen.schedule import KernelSchedule
from tenonrt_cpu.kernels.loop_nest import LoopNestKernel, schedule_loop_nest
from tenonrt_cpu.target import VectorUnit, select_vector_width
from tenonrt_loops.ir.extern import ScatterIntoZerosParams, ScatterParams
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, Literal, Load
from tenonrt_loops.ir.ops import ReductionOp

_BLOCK_COLUMNS = 1024


@dataclass(eq=False, repr=False)
class Scatter:
    """A work item is a block of columns of every update, so the updates of one row are applied in order."""

    row_indices: Buffer
    updates: Buffer
    result: Buffer
    update_count: Dim
    column: Symbol
    op: ReductionOp | None
    lanes: int

    @property
    def work(self) -> Dim:
        return self.update_count * (get_extent(self.column) + self.lanes)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        update_count = root.emit_dim(self.update_count)
        column_count = root.emit_extent(self.column)
        block_count = root.emit_dim(ceil_div(get_extent(self.column), _BLOCK_COLUMNS))
        row_indices = builder.buffers[self.row_indices]
        with builder.parallel_for(block_count, update_count * column_count) as block:
            bounds = block * _BLOCK_COLUMNS, ((block + 1) * _BLOCK_COLUMNS).min(column_count)
            with builder.loop(0, update_count) as update:
                for scope in root.emit_vector_loop(self.column, self.lanes, bounds):
                    source, lanes, mask = scope.emit_access(self.updates, self.column)
                    target = scope.emit_pointer(self.result, self.column) + row_indices[update] * column_count
                    value = (source + update * column_count).load(lanes, mask)
                    if self.op:
                        value = emit_combine(self.op, target.load(lanes, mask), value)
                    target.store(value, mask)


@dataclass(eq=False, repr=False)
class CopyUnlessAliased:
    """Runs `copy`, unless the run has given `source` and the result the same memory."""

    copy: LoopNestKernel
    source: Buffer

    @property
    def work(self) -> Dim:
        return self.copy.work

    def emit(self, builder: KernelBuilder) -> None:
        source_address = builder.buffers[self.source].to_address()
        result_address = builder.buffers[self.copy.kernel.buffer].to_address()
        with builder.emit_if(source_address.eq(result_address)):
            builder.emit_return(0)
        self.copy.emit(builder)


def schedule_scatter(kernel: ExternKernel, unit: VectorUnit) -> list[KernelSchedule]:
    table = kernel.inputs[0]
    index = Symbol("index", product(kernel.input_shapes[0]))
    copy_kernel = Kernel((index,), kernel.buffer, index, Load(table.dtype, buffer=table, offset=index))
    copy = CopyUnlessAliased(schedule_loop_nest(copy_kernel, unit), table)
    return [copy, _schedule_updates(kernel, kernel.get_params(ScatterParams).op, unit)]


def schedule_scatter_into_zeros(kernel: ExternKernel, unit: VectorUnit) -> list[KernelSchedule]:
    params = kernel.get_params(ScatterIntoZerosParams)
    _, column_count = kernel.input_shapes[-1]
    index = Symbol("index", params.row_count * column_count)
    dtype = kernel.buffer.dtype
    fill_kernel = Kernel((index,), kernel.buffer, index, Literal(dtype, value=dtype.type(0)))
    return [schedule_loop_nest(fill_kernel, unit), _schedule_updates(kernel, params.op, unit)]


def _schedule_updates(kernel: ExternKernel, op: ReductionOp | None, unit: VectorUnit) -> Scatter:
    row_indices, updates = kernel.inputs[-2:]
    update_count, column_count = kernel.input_shapes[-1]
    lanes = select_vector_width(column_count, unit.get_lane_count())
    return Scatter(row_indices, updates, kernel.buffer, update_count, Symbol("column", column_count), op, lanes)
