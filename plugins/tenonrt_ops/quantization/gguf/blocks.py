"""Vectorized access to the fields of quantized blocks. Every array in this module has one row per block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tenonrt.dims import product
from tenonrt.plugin import Array, Namespace


class BlockReader:
    def __init__(self, xp: Namespace, block_bytes: Array) -> None:
        self.xp = xp
        self._block_bytes = block_bytes

    def read_numbers(self, start: int, stop: int, dtype: DTypeLike = "u1") -> Array:
        """Reads bytes `start:stop` as little-endian `dtype`, and converts them to float32, int32 or, for u4, int64."""
        xp = self.xp
        dtype = np.dtype(dtype)
        size = dtype.itemsize
        words = None
        for offset in range(size):
            byte = xp.cast(xp.slice(self._block_bytes, 1, start + offset, (stop - start) // size, size), f"u{size}")
            words = byte if words is None else words | (byte << 8 * offset)
        numbers = xp.bitcast(words, dtype)
        if dtype.kind not in "iu":
            return self.to_float(numbers)
        return xp.cast(numbers, np.promote_types(dtype, np.int32))

    def read_float16(self, start: int) -> Array:
        return self.read_numbers(start, start + 2, "f2")

    def read_bit_fields(self, start: int, stop: int, bit_width: int, interleave: int = 1) -> Array:
        """Splits each byte of `start:stop` into fields of `bit_width` bits, ordered as in `extract_bit_fields`."""
        field_bytes = self.xp.slice(self._block_bytes, 1, start, stop - start)
        return self.extract_bit_fields(field_bytes, bit_width, 8 // bit_width, interleave)

    def extract_bit_fields(self, words: Array, bit_width: int, field_count: int, interleave: int = 1) -> Array:
        """Extracts the lowest `field_count` fields of each word, as int32 or int64.

        Each group of `interleave` words yields all of its first fields, then all of its second fields, and so on.
        """
        xp = self.xp
        dtype = np.promote_types(words.dtype, np.int32)
        shifts = xp.reshape(xp.cast(xp.arange(field_count), dtype), [field_count, 1]) * bit_width
        leading_dims = [words.shape[0], words.shape[1] // interleave]
        groups = xp.reshape(words, [*leading_dims, 1, interleave])
        # A cast before the broadcast would be materialized.
        repeated_words = xp.cast(xp.broadcast_to(groups, [*leading_dims, field_count, interleave]), dtype)
        mask = (1 << bit_width) - 1
        return self._flatten_blocks((repeated_words >> shifts) & mask)

    def look_up(self, table: Any, indices: Array) -> Array:
        return self._flatten_blocks(self.xp.take(self.xp.constant(table, np.float32), indices, 0))

    def to_float(self, numbers: Array) -> Array:
        return self.xp.cast(numbers, np.float32)

    def apply_scales(self, scales: Array, codes: Array, offsets: Array = None) -> Array:
        """Returns `scales * codes + offsets` in float32. Each scale and offset applies to one sub-block of `codes`."""
        xp = self.xp
        sub_blocks = self.split_blocks(self.to_float(codes), scales.shape[1])
        values = xp.reshape(self.to_float(scales), [*scales.shape, 1]) * sub_blocks
        if offsets is not None:
            values = values + xp.reshape(offsets, [*offsets.shape, 1])
        return self._flatten_blocks(values)

    def split_blocks(self, x: Array, sub_block_count: int) -> Array:
        return self.xp.reshape(x, [x.shape[0], sub_block_count, product(x.shape[1:]) // sub_block_count])

    def _flatten_blocks(self, x: Array) -> Array:
        return self.xp.reshape(x, [x.shape[0], product(x.shape[1:])])


class BlockFormat(NamedTuple):
    element_count: int
    byte_count: int
    decode: Callable[[BlockReader], Array]
