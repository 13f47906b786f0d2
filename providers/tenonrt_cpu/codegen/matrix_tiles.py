"""Intel AMX: eight tile registers of 16 rows of 64 bytes, and their matrix product. Other hosts emulate them."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from tenonrt.plugin import DType
from tenonrt_cpu.codegen.dot_products import emit_dot_accumulate
from tenonrt_cpu.llvm import ir
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32, INT8, INT32, UINT8, Val, call_external, get_llvm_type

TILE_ROWS = 16
TILE_LANES = 16
"""The 32-bit lanes of a row: accumulators, or groups of adjacent k."""
_TILE_COUNT = 8
_LANE_BYTES = 4


class TileRegisters(Protocol):
    """Registers are numbered. Pointers are to 32-bit lanes, and a `row_stride` counts those."""

    def zero(self, register: int) -> None: ...

    def load(self, register: int, source: Pointer, row_stride: int) -> None: ...

    def store(self, register: int, target: Pointer, row_stride: int) -> None: ...

    def multiply_add(self, c: int, a: int, b: int, a_dtype: DType) -> None:
        """`c += a @ b`, for uint8 times int8 or for bfloat16. A row of `b` has one k group of each column."""


@contextmanager
def use_tile_registers(builder: FunctionBuilder) -> Iterator[TileRegisters]:
    """Configures the tiles, and releases them afterwards so that a context switch need not save their 8 KiB."""
    if "amx-tile" not in builder.function.module.features:
        yield _EmulatedTiles(builder)
        return
    # The layout that LDTILECFG reads: a palette, each tile's bytes per row as uint16, and each tile's row count.
    config = struct.pack("<B15x8H16x8B8x", 1, *[TILE_LANES * _LANE_BYTES] * _TILE_COUNT, *[TILE_ROWS] * _TILE_COUNT)
    memory = builder.allocate_scratch(UINT8, len(config))
    memory.store(Val(builder.ir_builder, get_llvm_type(UINT8, len(config))(list(config)), UINT8, len(config)))
    tiles = _AmxTiles(builder)
    tiles.call_intrinsic("ldtilecfg", memory)
    yield tiles
    tiles.call_intrinsic("tilerelease")


class _AmxTiles:
    def __init__(self, builder: FunctionBuilder) -> None:
        self._builder = builder

    def zero(self, register: int) -> None:
        self.call_intrinsic("tilezero", register)

    def load(self, register: int, source: Pointer, row_stride: int) -> None:
        self.call_intrinsic("tileloadd64", register, source, row_stride=row_stride)

    def store(self, register: int, target: Pointer, row_stride: int) -> None:
        self.call_intrinsic("tilestored64", register, target, row_stride=row_stride)

    def multiply_add(self, c: int, a: int, b: int, a_dtype: DType) -> None:
        self.call_intrinsic("tdpbusd" if a_dtype == UINT8 else "tdpbf16ps", c, a, b)

    def call_intrinsic(self, name: str, *operands: int | Pointer, row_stride: int | None = None) -> None:
        builder = self._builder
        arguments = [builder.constant(operand, INT8) if isinstance(operand, int) else operand for operand in operands]
        if row_stride is not None:
            arguments.append(builder.constant(row_stride * _LANE_BYTES))
        call_external(builder.ir_builder, f"llvm.x86.{name}", ir.VOID, *(value.raw for value in arguments))


class _EmulatedTiles:
    def __init__(self, builder: FunctionBuilder) -> None:
        self._builder = builder
        self._tiles = [builder.allocate_scratch(INT32, TILE_ROWS * TILE_LANES) for _ in range(_TILE_COUNT)]

    def zero(self, register: int) -> None:
        with self._builder.loop(0, TILE_ROWS) as row:
            (self._tiles[register] + row * TILE_LANES).store(self._builder.constant(0, INT32, TILE_LANES))

    def load(self, register: int, source: Pointer, row_stride: int) -> None:
        self._copy_rows(source.with_dtype(INT32), row_stride, self._tiles[register], TILE_LANES)

    def store(self, register: int, target: Pointer, row_stride: int) -> None:
        self._copy_rows(self._tiles[register], TILE_LANES, target.with_dtype(INT32), row_stride)

    def multiply_add(self, c: int, a: int, b: int, a_dtype: DType) -> None:
        accumulators = self._tiles[c].with_dtype(INT32 if a_dtype == UINT8 else FLOAT32)
        with self._builder.loop(0, TILE_ROWS) as row, self._builder.loop(0, TILE_LANES) as k:
            c_row = accumulators + row * TILE_LANES
            a_group = self._tiles[a][row * TILE_LANES + k].splat(TILE_LANES)
            b_row = (self._tiles[b] + k * TILE_LANES).load(TILE_LANES)
            c_row.store(emit_dot_accumulate(c_row.load(TILE_LANES), a_group, b_row, a_dtype))

    def _copy_rows(self, source: Pointer, source_stride: int, target: Pointer, target_stride: int) -> None:
        with self._builder.loop(0, TILE_ROWS) as row:
            (target + row * target_stride).store((source + row * source_stride).load(TILE_LANES))
