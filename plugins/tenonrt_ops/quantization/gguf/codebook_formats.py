"""The GGUF formats that store one codebook index for every four or eight elements."""

from functools import cache
from importlib.resources import files

import numpy as np

from tenonrt.plugin import Array
from tenonrt_ops.quantization.gguf.blocks import BlockFormat, BlockReader

_EVEN_SIGNS = [[(code >> bit) & 1 for bit in range(7)] + [code.bit_count() % 2] for code in range(128)]
"""Seven sign bits, and an eighth that makes the count of negative signs even."""


@cache
def load_codebook(codebook_name: str) -> Array:
    """Returns an array of shape [point_count, 4 or 8]. NOTICE gives its origin and license."""
    with (files(__package__) / "codebooks.npz").open("rb") as file:
        return np.load(file)[codebook_name]


def _decode_signed_points(
    reader: BlockReader, codebook_name: str, scales: Array, indices: Array, sign_bits: Array
) -> Array:
    """`scales` are the sub-block scales, relative to the block's float16 scale."""
    points = reader.look_up(load_codebook(codebook_name), indices) * (1 - 2 * reader.to_float(sign_bits))
    return reader.apply_scales(reader.apply_scales(reader.read_float16(0), scales), points)


def _decode_xxs(reader: BlockReader, codebook_name: str, factor: float, indices: Array, words: Array) -> Array:
    """Each of `words` describes 32 elements: four 7-bit sign fields, then a 4-bit scale."""
    scales = (reader.to_float(words >> 28) + 0.5) * factor
    sign_bits = reader.look_up(_EVEN_SIGNS, reader.extract_bit_fields(words, 7, 4))
    return _decode_signed_points(reader, codebook_name, scales, indices, sign_bits)


def _decode_iq2_xxs(reader: BlockReader) -> Array:
    words = reader.read_numbers(2, 66, "u4")
    index_words, sign_words = (reader.xp.slice(words, 1, start, 8, 2) for start in (0, 1))
    return _decode_xxs(reader, "iq2_xxs", 0.25, reader.extract_bit_fields(index_words, 8, 4), sign_words)


def _decode_iq2_xs(reader: BlockReader) -> Array:
    words = reader.read_numbers(2, 66, "u2")
    scales = (reader.to_float(reader.read_bit_fields(66, 74, 4)) + 0.5) / 4
    return _decode_signed_points(reader, "iq2_xs", scales, words & 511, reader.look_up(_EVEN_SIGNS, words >> 9))


def _decode_iq2_s(reader: BlockReader) -> Array:
    indices = reader.read_numbers(2, 34) | (reader.read_bit_fields(66, 74, 2) << 8)
    scales = (reader.to_float(reader.read_bit_fields(74, 82, 4)) + 0.5) / 4
    return _decode_signed_points(reader, "iq2_s", scales, indices, reader.read_bit_fields(34, 66, 1))


def _decode_iq3_xxs(reader: BlockReader) -> Array:
    return _decode_xxs(reader, "iq3_xxs", 0.5, reader.read_numbers(2, 66), reader.read_numbers(66, 98, "u4"))


def _decode_iq3_s(reader: BlockReader) -> Array:
    indices = reader.read_numbers(2, 66) | (reader.read_bit_fields(66, 74, 1) << 8)
    scales = 2 * reader.read_bit_fields(106, 110, 4) + 1
    return _decode_signed_points(reader, "iq3_s", scales, indices, reader.read_bit_fields(74, 106, 1))


def _decode_iq1(reader: BlockReader, scale: Array, scale_codes: Array, indices: Array, delta_sign_bits: Array) -> Array:
    """The codebook's points are ternary. `delta_sign_bits` selects an offset of +1/8 or -1/8 for them."""
    points = reader.split_blocks(reader.look_up(load_codebook("iq1"), indices), delta_sign_bits.shape[1])
    deltas = 0.125 - reader.xp.reshape(reader.to_float(delta_sign_bits), [*delta_sign_bits.shape, 1]) / 4
    return reader.apply_scales(reader.apply_scales(scale, 2 * scale_codes + 1), points + deltas)


def _decode_iq1_s(reader: BlockReader) -> Array:
    words = reader.read_numbers(34, 50, "u2")
    indices = reader.read_numbers(2, 34) | (reader.extract_bit_fields(words, 3, 4) << 8)
    return _decode_iq1(reader, reader.read_float16(0), (words >> 12) & 7, indices, words >> 15)


def _decode_iq1_m(reader: BlockReader) -> Array:
    xp = reader.xp
    words = reader.read_numbers(48, 56, "u2")
    nibbles = reader.read_bit_fields(32, 48, 4)
    # The block's float16 scale is stored in the high nibbles of the four words.
    scale_bits = xp.sum((words >> 12) << xp.constant([0, 4, 8, 12], words.dtype), [1])
    scale = xp.bitcast(xp.cast(scale_bits, np.uint16), np.float16)
    indices = reader.read_numbers(0, 32) | ((nibbles & 7) << 8)
    return _decode_iq1(reader, scale, reader.extract_bit_fields(words, 3, 4), indices, nibbles >> 3)


CODEBOOK_FORMATS = {
    "iq1_s": BlockFormat(256, 50, _decode_iq1_s),
    "iq1_m": BlockFormat(256, 56, _decode_iq1_m),
    "iq2_xxs": BlockFormat(256, 66, _decode_iq2_xxs),
    "iq2_xs": BlockFormat(256, 74, _decode_iq2_xs),
    "iq2_s": BlockFormat(256, 82, _decode_iq2_s),
    "iq3_xxs": BlockFormat(256, 98, _decode_iq3_xxs),
    "iq3_s": BlockFormat(256, 110, _decode_iq3_s),
}
