"""The int8 microkernels for block-quantized weights, where the model allows each block of A to be quantized to int8.

A step is one dot product instruction for each accumulator, which covers 4 values of k.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from tenonrt.plugin import CACHE_LINE
from tenonrt_cpu.codegen.dot_products import emit_dot_accumulate, emit_pmaddubsw, emit_widening_pair_sum
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.gemm.block_activations import MAGIC_FLOAT, ActivationFormat
from tenonrt_cpu.kernels.gemm.block_gemm import BlockQuantizedGemm, ResultRows
from tenonrt_cpu.kernels.gemm.block_weights import Panel, PanelList
from tenonrt_cpu.kernels.gemm.microkernel import RegisterTile
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32, INT8, INT32, UINT8, Val
from tenonrt_cpu.target import MultiplyInstruction, VectorUnit
from tenonrt_loops.ir.extern import BlockQuantizedGemmParams

_MAX_BLOCK_SIZE = 128
_K_GROUP = 4
_NIBBLE_BITS = 4
_LOW_NIBBLES = 0x0F0F0F0F
_VECTORS_PER_ROW = 2
_REGISTERS_PER_ROW = 4
"""The int32 accumulators take half of the registers. `mr` must be a power of 2."""
_MAX_UNROLLED_STEPS = 8
"""In 8 steps, an int16 lane sums 16 products of an int8 and a 4-bit weight, which cannot overflow."""
_MAX_UNPACKED_BYTES = 512 << 10
"""Larger panels are unpacked in registers for each row tile."""


def supports_int8_activations(params: BlockQuantizedGemmParams) -> bool:
    return params.allows_int8_activations and params.block_size <= _MAX_BLOCK_SIZE


def select_int8_tile(unit: VectorUnit) -> RegisterTile:
    mr = unit.register_count // _REGISTERS_PER_ROW
    return RegisterTile(FLOAT32, mr, _VECTORS_PER_ROW, unit.get_lane_count(), _K_GROUP)


class _WeightSource(ABC):
    """A panel as the microkernel reads it. Each value has a lane for each of the `nr` columns."""

    @abstractmethod
    def load_steps(self, first_step: Val, step_count: int) -> Iterator[Val]:
        """Four uint8 weights per lane. `first_step` is a multiple of `step_count`, which covers whole words."""

    @abstractmethod
    def load_parameters(self, block: Val) -> tuple[Val, Val]:
        """The scales, and the addends or biases that `_Microkernel` applies with them."""

    def prefetch_block(self, block: Val) -> None:
        """Emits the prefetches that go with `block`, if its loads have none of their own."""
        return


@dataclass(eq=False, repr=False)
class BlockQuantizedInt8Gemm(BlockQuantizedGemm):
    """`a` holds the records of `activation_format`.

    A panel is unpacked once to bytes for the full row tiles. The remaining rows, such as those of a decode step, are
    tiles whose heights are powers of 2, and unpack it in registers.
    """

    activation_format: ActivationFormat
    instruction: MultiplyInstruction

    @property
    def a_row_bytes(self) -> int:
        return self.block_format.block_count * self.activation_format.record_bytes

    def _emit_products(
        self, scope: LoopScope, panels: PanelList, first_a_row: Val, row_count: Val
    ) -> Iterator[ResultRows]:
        builder = scope.builder
        mr = self.tile.mr
        nr = self.tile.nr
        microkernel = _Microkernel(self, builder)
        unpacked_panels = self._unpack_panels(builder, panels, row_count)
        c_tiles = builder.allocate_scratch(FLOAT32, panels.capacity * mr * nr)
        with builder.loop(0, row_count, mr) as first_row:
            height = (row_count - first_row).min(mr)
            a = builder.buffers[self.a] + (first_a_row + first_row) * self.a_row_bytes
            for index, panel in panels.emit_loop():
                c = c_tiles + index * (mr * nr)
                for bit in reversed(range(mr.bit_length())):
                    tile_height = 1 << bit
                    with builder.emit_if((height & tile_height).ne(0)):
                        source: _WeightSource = _PackedPanel(self, panel)
                        if tile_height == mr and unpacked_panels:
                            unpacked = _UnpackedPanel(self, builder, unpacked_panels, index)
                            unpacked.prefetch_next_panel(panel, first_row // mr, row_count // mr)
                            source = unpacked
                        row = height & -(2 * tile_height)
                        microkernel.emit(a + row * self.a_row_bytes, tile_height, source, c + row * nr)
            yield ResultRows(first_row, height, c_tiles, mr * nr)

    def _unpack_panels(self, builder: KernelBuilder, panels: PanelList, row_count: Val) -> Pointer | None:
        word_count = panels.capacity * _UnpackedPanel.count_words(self)
        if word_count * INT32.itemsize > _MAX_UNPACKED_BYTES:
            return None
        unpacked_panels = builder.allocate_scratch(INT32, word_count)
        with builder.emit_if(row_count >= self.tile.mr):
            for index, panel in panels.emit_loop():
                _UnpackedPanel(self, builder, unpacked_panels, index).fill(_PackedPanel(self, panel))
        return unpacked_panels


@dataclass(eq=False, repr=False)
class _PackedPanel(_WeightSource):
    gemm: BlockQuantizedInt8Gemm
    panel: Panel

    def load_steps(self, first_step: Val, step_count: int) -> Iterator[Val]:
        bits = self.gemm.block_format.bits
        steps_per_word = 8 // bits
        field_mask = ((1 << bits) - 1) * 0x01010101 if bits < 8 else -1
        first_word = first_step // steps_per_word
        for word in range(step_count // steps_per_word):
            words = self.panel.load_words(first_word + word)
            for shift in range(0, 8, bits):
                yield (words >> shift) & field_mask

    def load_parameters(self, block: Val) -> tuple[Val, Val]:
        scales = self.panel.load_scales(block)
        if self.gemm.activation_format.sum_addend:
            return scales, scales * -MAGIC_FLOAT
        return scales, self.panel.load_biases(block, scales)


class _UnpackedPanel(_WeightSource):
    """A panel in scratch: `[step, nr]` words, and then `[block, 2, nr]` float32 parameters."""

    def __init__(self, gemm: BlockQuantizedInt8Gemm, builder: KernelBuilder, panels: Pointer, index: Val) -> None:
        self._builder = builder
        self._format = gemm.block_format
        self._steps = panels + index * self.count_words(gemm)
        self._parameters = (self._steps + self._format.k_count // _K_GROUP * self._format.nr).with_dtype(FLOAT32)
        self._prefetch_range: tuple[Pointer, Val] | None = None

    @staticmethod
    def count_words(gemm: BlockQuantizedInt8Gemm) -> int:
        block_format = gemm.block_format
        return (block_format.k_count // _K_GROUP + 2 * block_format.block_count) * block_format.nr

    def fill(self, source: _PackedPanel) -> None:
        nr = self._format.nr
        step_count = self._format.block_size // _K_GROUP
        with self._builder.loop(0, self._format.block_count) as block:
            for step, weights in enumerate(source.load_steps(block * step_count, step_count)):
                (self._steps + (block * step_count + step) * nr).store(weights)
            for index, parameters in enumerate(source.load_parameters(block)):
                (self._parameters + (block * 2 + index) * nr).store(parameters)

    def prefetch_next_panel(self, panel: Panel, tile_index: Val, tile_count: Val) -> None:
        """Makes this tile prefetch its share of the panel after `panel`, a part with each block."""
        block_bytes = self._format.panel_bytes // self._format.block_count
        share_bytes = self._builder.constant(block_bytes).ceil_div(tile_count)
        start = panel.words.with_dtype(UINT8) + self._format.panel_bytes
        self._prefetch_range = (start + tile_index * share_bytes * self._format.block_count, share_bytes)

    def load_steps(self, first_step: Val, step_count: int) -> Iterator[Val]:
        nr = self._format.nr
        start = self._steps + first_step * nr
        return ((start + step * nr).load(nr) for step in range(step_count))

    def load_parameters(self, block: Val) -> tuple[Val, Val]:
        nr = self._format.nr
        start = self._parameters + block * (2 * nr)
        return start.load(nr), (start + nr).load(nr)

    def prefetch_block(self, block: Val) -> None:
        if self._prefetch_range:
            start, share_bytes = self._prefetch_range
            with self._builder.loop(0, share_bytes, CACHE_LINE) as offset:
                (start + block * share_bytes + offset).prefetch()


@dataclass(eq=False, repr=False)
class _Microkernel:
    """Each block is summed in int32 registers, then scaled and added to the float tile, which is in memory."""

    gemm: BlockQuantizedInt8Gemm
    builder: KernelBuilder

    def emit(self, a: Pointer, height: int, source: _WeightSource, c: Pointer) -> None:
        builder = self.builder
        gemm = self.gemm
        nr = gemm.tile.nr
        for row in range(height):
            (c + row * nr).store(builder.constant(0, FLOAT32, nr))
        with builder.loop(0, gemm.block_format.block_count) as block:
            source.prefetch_block(block)
            first_record = a + block * gemm.activation_format.record_bytes
            records = [first_record + row * gemm.a_row_bytes for row in range(height)]
            dots = self._emit_block_dots(records, source, block)
            scales, addends = source.load_parameters(block)
            for row, (record, row_dots) in enumerate(zip(records, dots)):
                block_result = self._scale_dots(row_dots, scales, addends, record)
                c_row = c + row * nr
                c_row.store(block_result.fma(gemm.activation_format.locate_scale(record).load(), c_row.load(nr)))

    def _scale_dots(self, dots: Val, scales: Val, addends: Val, record: Pointer) -> Val:
        """The products of the block's int8 values and its dequantized weights."""
        activation_format = self.gemm.activation_format
        if activation_format.sum_addend:
            return dots.bitcast(FLOAT32).fma(scales, addends)
        if activation_format.zero_point is not None:
            return dots.to(FLOAT32) * scales
        return dots.to(FLOAT32).fma(scales, addends * activation_format.locate_sum(record).load())

    def _emit_block_dots(self, records: Sequence[Pointer], source: _WeightSource, block: Val) -> list[Val]:
        """The int32 dot products of one block, for each row."""
        builder = self.builder
        activation_format = self.gemm.activation_format
        lanes = self.gemm.tile.lanes
        steps_per_block = activation_format.block_size // _K_GROUP
        step_count = min(steps_per_block, _MAX_UNROLLED_STEPS)
        totals = []
        for record in records:
            has_initial_sum = activation_format.zero_point is not None
            initial = activation_format.locate_sum(record).load() if has_initial_sum else builder.constant(0, INT32)
            totals += [builder.variable(initial.splat(lanes)) for _ in range(_VECTORS_PER_ROW)]
        group_count = steps_per_block // step_count
        for group in builder.iterate_range(group_count, unroll=group_count == 1):
            a_rows = [record.with_dtype(INT32) + group * step_count for record in records]
            load_steps = partial(source.load_steps, block * steps_per_block + group * step_count, step_count)
            sums = self._emit_group([total.get() for total in totals], a_rows, load_steps)
            for total, updated in zip(totals, sums):
                total.set(updated)
        vectors = [total.get() for total in totals]
        return [low.shuffle(range(2 * lanes), high) for low, high in zip(vectors[::2], vectors[1::2])]

    def _emit_group(
        self, totals: list[Val], a_rows: Sequence[Pointer], load_steps: Callable[[], Iterator[Val]]
    ) -> list[Val]:
        """Without VNNI, 8-bit weights take a pass for each nibble: PMADDUBSW would saturate, and SDOT reads int8."""
        if self.gemm.block_format.bits < 8 or self.gemm.instruction is MultiplyInstruction.VNNI:
            return self._emit_steps(totals, a_rows, load_steps())
        variables = [self.builder.variable(total) for total in totals]
        with self.builder.loop(0, 8, _NIBBLE_BITS) as shift:  # Unrolled, it would keep the operands in registers.
            zeros = [total.coerce(0) for total in totals]
            nibbles = ((b >> shift.to(INT32)) & _LOW_NIBBLES for b in load_steps())
            for variable, nibble_sum in zip(variables, self._emit_steps(zeros, a_rows, nibbles)):
                variable.set(variable.get() + (nibble_sum << shift.to(INT32)))
        return [variable.get() for variable in variables]

    def _emit_steps(self, totals: list[Val], a_rows: Sequence[Pointer], b_steps: Iterator[Val]) -> list[Val]:
        """`totals` is `[row, vector]`. The weights are the unsigned operand, so they come first."""
        instruction = self.gemm.instruction
        int16_sums: dict[int, Val] = {}
        for step, b in enumerate(b_steps):
            b_vectors = b.split_halves()
            a_splats = [a_row[step].splat(self.gemm.tile.lanes) for a_row in a_rows]
            for index, (a_splat, b_vector) in enumerate(product(a_splats, b_vectors)):
                if instruction is MultiplyInstruction.PMADDUBSW:
                    pair_sums = emit_pmaddubsw(b_vector, a_splat)
                    int16_sums[index] = int16_sums[index] + pair_sums if step else pair_sums
                else:
                    b_dtype = UINT8 if instruction is MultiplyInstruction.VNNI else INT8
                    totals[index] = emit_dot_accumulate(totals[index], b_vector, a_splat, b_dtype)
        for index, int16_sum in int16_sums.items():
            totals[index] += emit_widening_pair_sum(int16_sum)
        return totals
