"""An expensive elementwise function of one 8-bit tensor, such as a quantized activation, as a table lookup."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol
from tenonrt_cpu.codegen.epilogue import has_high_latency_op
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import INT8, INT32, INT64, UINT8, Val, call_external
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Apply, IndexExpr, Kernel, Load

_TABLE_SIZE = 256
_BLOCK_SIZE = 16384
"""The elements of a work item, which first computes the table."""
_MIN_ELEMENT_COUNT = 4 * _TABLE_SIZE
_WORK_PER_ELEMENT = 4
_PERMUTE_LANES = 64


@dataclass(eq=False, repr=False)
class ByteLookup:
    """`source` is the only leaf of the kernel's value that depends on its loop."""

    kernel: Kernel
    source: Load
    lanes: int

    @property
    def _loop(self) -> Symbol:
        return self.kernel.loops[0]

    @property
    def work(self) -> Dim:
        return _WORK_PER_ELEMENT * get_extent(self._loop)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        element_count = root.emit_extent(self._loop)
        source = builder.buffers[self.source.buffer].with_dtype(UINT8)
        result = builder.buffers[self.kernel.buffer].with_dtype(UINT8)
        block_work = builder.constant(_WORK_PER_ELEMENT * _BLOCK_SIZE)
        with builder.parallel_for(element_count.ceil_div(_BLOCK_SIZE), block_work) as block:
            table = self._emit_table(root)
            start = block * _BLOCK_SIZE
            stop = (start + _BLOCK_SIZE).min(element_count)
            scalar_start = start
            if "avx512vbmi" in builder.function.module.features:
                scalar_start = stop & -_PERMUTE_LANES
                registers = [(table + first).load(_PERMUTE_LANES) for first in range(0, _TABLE_SIZE, _PERMUTE_LANES)]
                with builder.loop(start, scalar_start, _PERMUTE_LANES) as first:
                    (result + first).store(_emit_vector_lookup(registers, (source + first).load(_PERMUTE_LANES)))
            with builder.loop(scalar_start, stop) as index:
                result[index] = table[source[index].to(INT64)]

    def _emit_table(self, scope: LoopScope) -> Pointer:
        builder = scope.builder
        table = builder.allocate_scratch(UINT8, _TABLE_SIZE)
        scope.hoist_invariants(self.kernel.value)
        with builder.loop(0, _TABLE_SIZE, self.lanes) as first:
            codes = (builder.iota(self.lanes, INT32) + first.to(INT32)).to(self.source.dtype)
            (table + first).store(scope.bind({self.source: codes}).emit_value(self.kernel.value))
        return table


def _emit_vector_lookup(registers: list[Val], codes: Val) -> Val:
    """`vpermi2b` indexes two registers by the low 7 bits of each code. The high bit selects the pair."""

    def permute_pair(low: Val, high: Val) -> Val:
        name = "llvm.x86.avx512.vpermi2var.qi.512"
        return codes.with_raw(call_external(codes.ir_builder, name, codes.raw.type, low.raw, codes.raw, high.raw))

    return (codes.bitcast(INT8) < 0).select(permute_pair(*registers[2:]), permute_pair(*registers[:2]))


def schedule_byte_lookup(kernel: Kernel, unit: VectorUnit) -> ByteLookup | None:
    """None unless `kernel` maps each element of one 8-bit integer tensor to the same index of another."""
    if len(kernel.loops) != 1 or kernel.buffer.dtype not in (INT8, UINT8) or kernel.find_reductions():
        return None
    (loop,) = kernel.loops
    if kernel.offset != loop or not has_high_latency_op(kernel):
        return None
    extent = get_extent(loop)
    if isinstance(extent, int) and extent < _MIN_ELEMENT_COUNT:
        return None
    varying_values = [value for value in kernel.value.walk() if loop in value.free_indices]
    # A check could fail for a code that is not in the tensor.
    if any(isinstance(value, Apply) and value.check for value in varying_values):
        return None
    match [value for value in varying_values if isinstance(value, Load | IndexExpr)]:
        case [Load() as source] if source.offset == loop and source.dtype in (INT8, UINT8):
            return ByteLookup(kernel, source, unit.get_lane_count())
    return None
