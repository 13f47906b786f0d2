"""Transposes square tiles in registers."""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import Val


def transpose_vectors(rows: Sequence[Val]) -> list[Val]:
    """The count of `rows` and of their lanes is one power of 2. A round swaps the off-diagonal blocks of one size."""
    vectors = list(rows)
    count = len(vectors)
    for size in (1 << bit for bit in range(count.bit_length() - 1)):
        low_indices = [lane - size + count if lane & size else lane for lane in range(count)]
        high_indices = [index + size for index in low_indices]
        for low in range(count):
            if not low & size:
                a = vectors[low]
                b = vectors[low + size]
                vectors[low] = a.shuffle(low_indices, b)
                vectors[low + size] = a.shuffle(high_indices, b)
    return vectors


def emit_padded_transpose(
    builder: FunctionBuilder,
    source: tuple[Pointer, int],
    target: tuple[Pointer, int],
    shape: tuple[Val | int, Val | int],
    tile_size: int,
) -> None:
    """`source` and `target` are each a matrix and its row stride. `shape`, the source's, is rounded up to tiles."""
    source_start, source_stride = source
    target_start, target_stride = target
    with builder.loop(0, shape[0], tile_size) as row, builder.loop(0, shape[1], tile_size) as column:
        source_tile = source_start + (row * source_stride + column)
        target_tile = target_start + (column * target_stride + row)
        rows = [(source_tile + index * source_stride).load(tile_size) for index in range(tile_size)]
        for index, vector in enumerate(transpose_vectors(rows)):
            (target_tile + index * target_stride).store(vector)
