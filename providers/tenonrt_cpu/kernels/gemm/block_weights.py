"""The packed layout of block-quantized weights (2, 4 or 8 bits, with a scale for each block along k)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenonrt.dims import Symbol
from tenonrt.plugin import CACHE_LINE, DType
from tenonrt_cpu.codegen.float16 import emit_cast
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.kernels.gemm.float16_weights import find_lossless_16_bit_dtype
from tenonrt_cpu.kernels.packing import create_packed_load, find_panel_layout
from tenonrt_cpu.kernels.staging import Staging
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32, INT32, INT64, UINT8, Val
from tenonrt_loops.ir.loop_ir import Buffer, Load

WORD_BITS = 32
_PREFETCH_DISTANCE_BYTES = 2048
_PARAMETER_PREFETCH_DISTANCE_BYTES = 512
"""For scales and zero points."""
_MAX_COMPACT_SCALE = 2.0**100
"""The int8 microkernel multiplies a 16-bit scale by about 2**24, which must not overflow."""


@dataclass(frozen=True)
class BlockFormat:
    """A weight is `(quantized - zero_point) * scale`. The weights are packed in panels of `nr` columns."""

    bits: int
    block_size: int
    k_count: int
    nr: int
    scale_dtype: DType
    zero_point_dtype: DType | None
    """Without one, the zero point is `default_zero_point`."""

    @property
    def default_zero_point(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def block_count(self) -> int:
        return self.k_count // self.block_size

    @property
    def words_per_block(self) -> int:
        """Of one column."""
        return self.block_size * self.bits // WORD_BITS

    @property
    def panel_bytes(self) -> int:
        return self.k_count * self.nr * self.bits // 8


@dataclass(eq=False, repr=False)
class BlockQuantizedWeights:
    """One or more matrices, each of `panel_count` panels."""

    quantized: Buffer
    """`[matrix, panel, word, nr]` int32 words, with the lowest k in the lowest bits."""
    scales: Buffer
    """`[matrix, panel, block, nr]`"""
    zero_points: Buffer | None
    """`[matrix, panel, block, nr]`"""
    panel_count: int

    @property
    def is_constant(self) -> bool:
        return all(buffer is None or buffer.weight for buffer in (self.quantized, self.scales, self.zero_points))


class Panel:
    """Emits the loads from one panel."""

    def __init__(self, block_format: BlockFormat, words: Pointer, scales: Pointer, zero_points: Pointer | None) -> None:
        self.words = words
        self._format = block_format
        self._scales = scales
        self._zero_points = zero_points

    def load_scales(self, block: Val) -> Val:
        return self._load_parameters(self._scales, block)

    def load_biases(self, block: Val, scales: Val) -> Val:
        """A weight is `quantized * scale + bias`."""
        if self._zero_points is None:
            return scales * -self._format.default_zero_point
        return scales * -self._load_parameters(self._zero_points, block)

    def load_words(self, word_index: Val) -> Val:
        """The word at `word_index` of each column."""
        nr = self._format.nr
        source = self.words + word_index * nr
        for offset in range(0, nr * INT32.itemsize, CACHE_LINE):
            (source.with_dtype(UINT8) + (offset + _PREFETCH_DISTANCE_BYTES)).prefetch()
        return source.load(nr)

    def _load_parameters(self, parameters: Pointer, block: Val) -> Val:
        source = parameters + block * self._format.nr
        (source.with_dtype(UINT8) + _PARAMETER_PREFETCH_DISTANCE_BYTES).prefetch()
        values = source.load(self._format.nr)
        return emit_cast(values.to(INT32) if values.dtype == UINT8 else values, FLOAT32)


class PanelList:
    """The addresses of the panels that a work item multiplies, so that one microkernel serves them all."""

    _ADDRESSES_PER_PANEL = 3

    def __init__(self, builder: KernelBuilder, block_format: BlockFormat, capacity: int) -> None:
        self.capacity = capacity
        self._builder = builder
        self._format = block_format
        self._addresses = builder.allocate_scratch(INT64, capacity * self._ADDRESSES_PER_PANEL)
        self._length = builder.variable(0)

    def assign(self, panels: Sequence[tuple[BlockQuantizedWeights, Val]]) -> None:
        """Each of `panels` is the weights and an index that counts through the panels of all their matrices."""
        buffers = self._builder.buffers
        parameter_count = self._format.block_count * self._format.nr
        for index, (weights, panel_index) in enumerate(panels):
            entry = self._addresses + index * self._ADDRESSES_PER_PANEL
            entry[0] = (buffers[weights.quantized] + panel_index * self._format.panel_bytes).to_address()
            entry[1] = (buffers[weights.scales] + panel_index * parameter_count).to_address()
            if weights.zero_points:
                entry[2] = (buffers[weights.zero_points] + panel_index * parameter_count).to_address()
        self._length.set(len(panels))

    def emit_loop(self) -> Iterator[tuple[Val, Panel]]:
        """A loop that yields each panel with its index in the list."""
        block_format = self._format
        with self._builder.loop(0, self._length.get()) as index:
            entry = self._addresses + index * self._ADDRESSES_PER_PANEL
            words = Pointer.from_address(entry[0], INT32)
            scales = Pointer.from_address(entry[1], block_format.scale_dtype)
            zero_points = None
            if block_format.zero_point_dtype is not None:
                zero_points = Pointer.from_address(entry[2], block_format.zero_point_dtype)
            yield index, Panel(block_format, words, scales, zero_points)


@dataclass
class WeightPacker:
    """Packs the operands of a GEMM, in the narrowest type that holds each exactly."""

    staging: Staging
    matrix: Symbol
    column: Symbol
    nr: int

    def pack_words(self, load: Load, byte: Symbol) -> Buffer:
        return self.staging.pack_panels(load, [self.matrix], [byte], self.column, self.nr, INT32.itemsize).buffer

    def pack_scales(self, load: Load, block: Symbol) -> Buffer:
        scales = self._get_constant(load)
        if scales is None or not np.abs(scales).max() < _MAX_COMPACT_SCALE:
            return self._pack_parameters(load, block, None)
        return self._pack_parameters(load, block, find_lossless_16_bit_dtype(scales, min_weight_count=0))

    def pack_zero_points(self, load: Load, block: Symbol) -> Buffer:
        values = self._get_constant(load)
        fits_uint8 = values is not None and np.array_equal(values, np.rint(values.clip(0, 255)))
        return self._pack_parameters(load, block, UINT8 if fits_uint8 else None)

    def _get_constant(self, load: Load) -> NDArray[Any] | None:
        return load.buffer.weight.numpy() if load.buffer.weight and not load.indirect_indices else None

    def _pack_parameters(self, load: Load, block: Symbol, storage_dtype: DType | None) -> Buffer:
        batch_loops = [self.matrix] if self.matrix in load.free_indices else []
        layout = find_panel_layout(load, batch_loops, [block], self.column, self.nr)
        if layout:
            return create_packed_load(load, batch_loops, replace(layout, storage_dtype=storage_dtype)).buffer
        return self.staging.pack_panels(load, batch_loops, [block], self.column, self.nr, 1).buffer
