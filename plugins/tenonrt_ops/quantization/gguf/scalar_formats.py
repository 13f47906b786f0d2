"""The GGUF formats that store one small code per element."""

from functools import partial

from tenonrt.plugin import Array
from tenonrt_ops.quantization.gguf.blocks import BlockFormat, BlockReader


def _decode_halved_e4m3(code: int) -> float:
    """Ignores the sign bit, and decodes NaN (127) as 0."""
    if code == 127:
        return 0
    exponent = code // 8 % 16
    significand = code % 8 + 8 if exponent else code % 8
    return significand * 2.0 ** (max(exponent, 1) - 11)


_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# The E2M1 values are doubled to make them integers, so the tables of their scales are halved.
_DOUBLED_E2M1 = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]
_HALVED_E8M0 = [2.0 ** (code - 128) for code in range(256)]
_HALVED_E4M3 = [_decode_halved_e4m3(code) for code in range(256)]


def _decode_q1_0(reader: BlockReader) -> Array:
    return reader.apply_scales(reader.read_float16(0), 2 * reader.read_bit_fields(2, 18, 1) - 1)


def _decode_q2_0(reader: BlockReader) -> Array:
    return reader.apply_scales(reader.read_float16(0), reader.read_bit_fields(2, 18, 2) - 1)


def _decode_q4_0(reader: BlockReader) -> Array:
    return reader.apply_scales(reader.read_float16(0), reader.read_bit_fields(2, 18, 4, 16) - 8)


def _decode_q4_1(reader: BlockReader) -> Array:
    return reader.apply_scales(reader.read_float16(0), reader.read_bit_fields(4, 20, 4, 16), reader.read_float16(2))


def _read_q5_codes(reader: BlockReader, start: int) -> Array:
    high_bits = reader.read_bit_fields(start, start + 4, 1)
    return reader.read_bit_fields(start + 4, start + 20, 4, 16) | (high_bits << 4)


def _decode_q5_0(reader: BlockReader) -> Array:
    return reader.apply_scales(reader.read_float16(0), _read_q5_codes(reader, 2) - 16)


def _decode_q5_1(reader: BlockReader) -> Array:
    return reader.apply_scales(reader.read_float16(0), _read_q5_codes(reader, 4), reader.read_float16(2))


def _decode_q8_0(reader: BlockReader) -> Array:
    return reader.apply_scales(reader.read_float16(0), reader.read_numbers(2, 34, "i1"))


def _decode_q8_1(reader: BlockReader) -> Array:
    return reader.apply_scales(reader.read_float16(0), reader.read_numbers(4, 36, "i1"))


def _decode_q2_k(reader: BlockReader) -> Array:
    scales_and_minima = reader.read_numbers(0, 16)
    scales = reader.apply_scales(reader.read_float16(80), scales_and_minima & 15)
    minima = reader.apply_scales(reader.read_float16(82), scales_and_minima >> 4)
    return reader.apply_scales(scales, reader.read_bit_fields(16, 80, 2, 32), -minima)


def _decode_q3_k(reader: BlockReader) -> Array:
    scales = reader.read_bit_fields(96, 104, 4, 8) | (reader.read_bit_fields(104, 108, 2, 4) << 4)
    codes = reader.read_bit_fields(32, 96, 2, 32) | (reader.read_bit_fields(0, 32, 1, 32) << 2)
    return reader.apply_scales(reader.apply_scales(reader.read_float16(108), scales - 32), codes - 4)


def _apply_6_bit_scales(reader: BlockReader, codes: Array) -> Array:
    """Four scales and four minima have one byte each, whose top two bits extend the nibbles of four more."""

    def unpack_values(whole_bytes: Array, nibbles: Array) -> Array:
        return reader.xp.concatenate([whole_bytes & 63, nibbles | ((whole_bytes >> 6) << 4)], 1)

    nibble_pairs = reader.read_numbers(12, 16)
    scales = reader.apply_scales(reader.read_float16(0), unpack_values(reader.read_numbers(4, 8), nibble_pairs & 15))
    minima = reader.apply_scales(reader.read_float16(2), unpack_values(reader.read_numbers(8, 12), nibble_pairs >> 4))
    return reader.apply_scales(scales, codes, -minima)


def _decode_q4_k(reader: BlockReader) -> Array:
    return _apply_6_bit_scales(reader, reader.read_bit_fields(16, 144, 4, 32))


def _decode_q5_k(reader: BlockReader) -> Array:
    codes = reader.read_bit_fields(48, 176, 4, 32) | (reader.read_bit_fields(16, 48, 1, 32) << 4)
    return _apply_6_bit_scales(reader, codes)


def _decode_q6_k(reader: BlockReader) -> Array:
    codes = reader.read_bit_fields(0, 128, 4, 64) | (reader.read_bit_fields(128, 192, 2, 32) << 4)
    return reader.apply_scales(
        reader.apply_scales(reader.read_float16(208), reader.read_numbers(192, 208, "i1")), codes - 32
    )


def _decode_q8_k(reader: BlockReader) -> Array:
    return reader.apply_scales(reader.read_numbers(0, 4, "f4"), reader.read_numbers(4, 260, "i1"))


def _decode_iq4_nl(reader: BlockReader) -> Array:
    return reader.apply_scales(
        reader.read_float16(0), reader.look_up(_IQ4_VALUES, reader.read_bit_fields(2, 18, 4, 16))
    )


def _decode_iq4_xs(reader: BlockReader) -> Array:
    scales = reader.read_bit_fields(4, 8, 4) | (reader.read_bit_fields(2, 4, 2) << 4)
    values = reader.look_up(_IQ4_VALUES, reader.read_bit_fields(8, 136, 4, 16))
    return reader.apply_scales(reader.apply_scales(reader.read_float16(0), scales - 32), values)


def _decode_tq1_0(reader: BlockReader) -> Array:
    """Each byte is a fixed-point fraction of 256, whose base-3 digits are the codes."""
    digits = []
    for start, stop, digit_count in ((0, 32, 5), (32, 48, 5), (48, 52, 4)):
        for index in range(digit_count):
            fractions = reader.read_numbers(start, stop) * 3**index % 256
            digits.append((fractions * 3) >> 8)
    return reader.apply_scales(reader.read_float16(52), reader.xp.concatenate(digits, 1) - 1)


def _decode_tq2_0(reader: BlockReader) -> Array:
    return reader.apply_scales(reader.read_float16(64), reader.read_bit_fields(0, 64, 2, 32) - 1)


def _decode_float4(reader: BlockReader, scale_table: list[float], scale_count: int, bytes_per_scale: int) -> Array:
    scales = reader.look_up(scale_table, reader.read_numbers(0, scale_count))
    codes = reader.read_bit_fields(scale_count, scale_count + scale_count * bytes_per_scale, 4, bytes_per_scale)
    return reader.apply_scales(scales, reader.look_up(_DOUBLED_E2M1, codes))


SCALAR_FORMATS = {
    "q1_0": BlockFormat(128, 18, _decode_q1_0),
    "q2_0": BlockFormat(64, 18, _decode_q2_0),
    "q4_0": BlockFormat(32, 18, _decode_q4_0),
    "q4_1": BlockFormat(32, 20, _decode_q4_1),
    "q5_0": BlockFormat(32, 22, _decode_q5_0),
    "q5_1": BlockFormat(32, 24, _decode_q5_1),
    "q8_0": BlockFormat(32, 34, _decode_q8_0),
    "q8_1": BlockFormat(32, 36, _decode_q8_1),
    "q2_k": BlockFormat(256, 84, _decode_q2_k),
    "q3_k": BlockFormat(256, 110, _decode_q3_k),
    "q4_k": BlockFormat(256, 144, _decode_q4_k),
    "q5_k": BlockFormat(256, 176, _decode_q5_k),
    "q6_k": BlockFormat(256, 210, _decode_q6_k),
    "q8_k": BlockFormat(256, 292, _decode_q8_k),
    "iq4_nl": BlockFormat(32, 18, _decode_iq4_nl),
    "iq4_xs": BlockFormat(256, 136, _decode_iq4_xs),
    "tq1_0": BlockFormat(256, 54, _decode_tq1_0),
    "tq2_0": BlockFormat(256, 66, _decode_tq2_0),
    "mxfp4": BlockFormat(32, 17, partial(_decode_float4, scale_table=_HALVED_E8M0, scale_count=1, bytes_per_scale=16)),
    "nvfp4": BlockFormat(64, 36, partial(_decode_float4, scale_table=_HALVED_E4M3, scale_count=4, bytes_per_scale=8)),
}
