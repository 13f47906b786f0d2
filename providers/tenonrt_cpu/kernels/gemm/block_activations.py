"""Quantizes each block of a GEMM's activations to int8, in one step with the kernel that computes them."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.reductions import reduce_lanes
from tenonrt_cpu.kernels.gemm.block_weights import WORD_BITS, BlockFormat
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32, INT8, INT32, Val
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Kernel
from tenonrt_loops.ir.ops import ReductionOp

MAGIC_FLOAT = 1.5 * 2**23
MAGIC_BITS = 0x4B400000
"""The bits of `MAGIC_FLOAT`. Adding an integer of magnitude below 2**22 to them adds it to the float."""
_INT8_MAX = 127
_MIN_MAGNITUDE = 1e-36  # `_INT8_MAX` divided by it is finite.
_MAGNITUDE_MASK = 0x7FFFFFFF
_OPERATIONS_PER_ELEMENT = 4
"""Low enough that the few rows of a decode step stay on one thread, and so need no barrier."""


@dataclass(frozen=True)
class ActivationFormat:
    """A row is a record for each block: its int8 values, a float32 scale, and a word that depends on the values' sum.

    The values are in the order of the weights' bit fields, so that one mask unpacks four weights.
    """

    weight_bits: int
    block_size: int
    zero_point: int | None
    """With the weights' only zero point, the word is the int32 `sum_addend - zero_point * sum`, which initializes the
    dot product. Otherwise it is the sum as float32."""
    sum_addend: int
    """0, or `MAGIC_BITS`, which makes the dot product a float without a conversion."""

    @property
    def record_bytes(self) -> int:
        return self.block_size + FLOAT32.itemsize + INT32.itemsize

    def locate_scale(self, record: Pointer) -> Pointer:
        return (record + self.block_size).with_dtype(FLOAT32)

    def locate_sum(self, record: Pointer) -> Pointer:
        return (self.locate_scale(record) + 1).with_dtype(FLOAT32 if self.zero_point is None else INT32)

    def list_source_indices(self) -> list[int]:
        """The k of each value in a record."""
        fields_per_byte = 8 // self.weight_bits
        return [
            word_start + byte * fields_per_byte + field
            for word_start in range(0, self.block_size, WORD_BITS // self.weight_bits)
            for field in range(fields_per_byte)
            for byte in range(INT32.itemsize)
        ]


def select_activation_format(weights: BlockFormat) -> ActivationFormat:
    if weights.zero_point_dtype is not None:
        return ActivationFormat(weights.bits, weights.block_size, None, 0)
    # The product of `MAGIC_FLOAT` and a 16-bit scale is exact, so an FMA can subtract it.
    sum_addend = 0 if weights.scale_dtype == FLOAT32 else MAGIC_BITS
    return ActivationFormat(weights.bits, weights.block_size, weights.default_zero_point, sum_addend)


@dataclass(eq=False, repr=False)
class QuantizeActivations:
    """Quantizes each block symmetrically, with its largest magnitude as 127. A work item is a row."""

    source: Kernel
    """Its loops are `(row, k)`, its value is the activation, and its buffer receives the records. No reduction in it
    depends on `k`."""
    activation_format: ActivationFormat
    lanes: int

    @property
    def work(self) -> Dim:
        row, k = self.source.loops
        return get_extent(row) * get_extent(k) * _OPERATIONS_PER_ELEMENT

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder, self.lanes)
        row, k = self.source.loops
        block_size = self.activation_format.block_size
        block_count = root.emit_dim(get_extent(k) // block_size)
        with builder.parallel_for(root.emit_extent(row), root.emit_extent(k) * _OPERATIONS_PER_ELEMENT) as row_index:
            scope = root.bind({row: row_index})
            scope.hoist_invariants(self.source.value)
            with builder.loop(0, block_count) as block:
                values = scope.bind_lanes(k, block * block_size, block_size).emit_value(self.source.value)
                record_offset = (row_index * block_count + block) * self.activation_format.record_bytes
                self._store_record(builder.buffers[self.source.buffer] + record_offset, values.splat(block_size))

    def _store_record(self, record: Pointer, values: Val) -> None:
        activation_format = self.activation_format
        # As an integer a NaN exceeds every other magnitude, so it reaches the scale, and from there the result.
        max_magnitude = reduce_lanes(ReductionOp.MAX, values.bitcast(INT32) & _MAGNITUDE_MASK).bitcast(FLOAT32)
        inverse_scale = max_magnitude.coerce(_INT8_MAX) / max_magnitude.max(_MIN_MAGNITUDE)
        quantized = (values * inverse_scale + MAGIC_FLOAT).bitcast(INT32) - MAGIC_BITS
        record.store(quantized.to(INT8).shuffle(activation_format.list_source_indices()))
        activation_format.locate_scale(record).store(max_magnitude / _INT8_MAX)
        block_sum = reduce_lanes(ReductionOp.SUM, quantized)
        if activation_format.zero_point is not None:
            block_sum = activation_format.sum_addend - block_sum * activation_format.zero_point
        activation_format.locate_sum(record).store(block_sum)
