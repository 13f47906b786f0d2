"""The range of a float32 tensor, as `[max(x, 0), max(-x, 0)]`, which is what dynamic quantization needs.

A maximum does not depend on the order of its terms, so the chunks of a step merge theirs atomically. It is computed on
the floats' bits: as signed integers the largest is the largest positive float, and as unsigned ones the most negative.
"""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.atomics import load_acquire, update_atomically
from tenonrt_cpu.llvm.values import FLOAT32, INT32, UINT32, Val
from tenonrt_cpu.target import GRAIN_SIZE
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Buffer, Load

_SIGN_BIT = 1 << 31
_INFINITY_BITS = 0x7F800000
_NAN_BITS = 0x7FC00000
_VECTORS_PER_ITERATION = 4


class RangeAccumulator:
    """The range of the values that one chunk has seen. A NaN makes both bounds NaN."""

    def __init__(self, builder: KernelBuilder, range_buffer: Buffer, lanes: int) -> None:
        self._builder = builder
        self._bounds = builder.buffers[range_buffer].with_dtype(INT32)
        self._lanes = lanes
        self._signed_max = builder.variable(builder.constant(0, INT32, lanes))
        self._unsigned_max = builder.variable(builder.constant(_SIGN_BIT, UINT32, lanes))

    def emit_reset(self) -> None:
        self._bounds.store(self._builder.constant(0, INT32, 2))

    def emit_update(self, values: Val, mask: Val | None) -> None:
        bits = (mask.select(values, 0.0) if mask else values).bitcast(INT32).splat(self._lanes)
        for first_lane in range(0, bits.lanes, self._lanes):
            part = bits.shuffle([min(first_lane + lane, bits.lanes - 1) for lane in range(self._lanes)])
            self._signed_max.set(self._signed_max.get().call_intrinsic("smax", part))
            self._unsigned_max.set(self._unsigned_max.get().call_intrinsic("umax", part.bitcast(UINT32)))

    def emit_merge(self) -> None:
        positive = _reduce_max(self._signed_max.get())
        negative = (_reduce_max(self._unsigned_max.get()) ^ _SIGN_BIT).bitcast(INT32)
        has_nan = positive.max(negative) > _INFINITY_BITS
        for index, magnitude in enumerate((positive, negative)):
            bound = has_nan.select(_NAN_BITS, magnitude)
            # Most chunks do not raise the bound, and so leave its cache line shared.
            with self._builder.emit_if(bound > load_acquire(self._bounds + index)):
                update_atomically("max", self._bounds + index, bound)


def _reduce_max(vector: Val) -> Val:
    while vector.lanes > 1:
        vector = Val.max(*vector.split_halves())
    return vector


@dataclass(eq=False, repr=False)
class RangeScan:
    """Reads all of `source`, for a tensor whose producer cannot compute its range."""

    source: Buffer
    element: Symbol
    range_buffer: Buffer
    lanes: int

    @property
    def work(self) -> Dim:
        return get_extent(self.element)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        element_count = root.emit_extent(self.element)
        load = Load(FLOAT32, buffer=self.source, offset=self.element)
        accumulator = RangeAccumulator(builder, self.range_buffer, self.lanes)
        builder.step_prologues.append(accumulator.emit_reset)
        builder.chunk_epilogues.append(accumulator.emit_merge)
        with builder.parallel_for(element_count.ceil_div(GRAIN_SIZE), builder.constant(GRAIN_SIZE)) as block:
            start = block * GRAIN_SIZE
            bounds = (start, (start + GRAIN_SIZE).min(element_count))
            for iteration in root.emit_vector_loop(self.element, _VECTORS_PER_ITERATION * self.lanes, bounds):
                accumulator.emit_update(iteration.emit_value(load), None)  # Inactive lanes read as 0.
