"""Pack and Unpack: small integer codes stored in bytes or words, least significant bit first."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tenonrt.dims import ceil_div
from tenonrt.plugin import (
    Array,
    Dim,
    DType,
    InvalidArgument,
    Namespace,
    TensorType,
    axis_index,
    operator,
    require_equal,
    type_name,
)
from tenonrt_ops.dtypes import get_dtype
from tenonrt_ops.operands import read_dim


class Encoding(NamedTuple):
    """Each group of `group_size` codes forms one number in base `radix`, which is stored in `bit_width` bits."""

    radix: int
    group_size: int
    bit_width: int

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, Any]) -> Self:
        match attributes["bits"], attributes["radix"], attributes["group_size"]:
            case int(bits), None, None if 1 <= bits <= 8:
                return cls(1 << bits, 1, bits)
            case None, int(radix), int(size) if 2 <= radix <= 256 and 0 < size < 63 and radix**size < 1 << 63:
                return cls(radix, size, (radix**size - 1).bit_length())
        raise InvalidArgument(
            "it needs either bits from 1 to 8, or a radix from 2 to 256 and a group_size whose power is below 2**63"
        )

    @property
    def digit_weights(self) -> list[int]:
        return [self.radix**exponent for exponent in range(self.group_size)]

    def count_words(self, code_count: Dim, word_dtype: DType) -> Dim:
        return ceil_div(ceil_div(code_count, self.group_size) * self.bit_width, 8 * word_dtype.itemsize)


def infer_pack_shape(x: TensorType, *, axis: int, output_type: int, prepared: Encoding) -> TensorType:
    word_dtype = get_dtype(output_type)
    shape = list(x.shape)
    if word_dtype not in (np.uint8, np.uint32):
        raise InvalidArgument(f"output_type is {type_name(word_dtype)}, but must be uint8 or uint32")
    shape[axis] = prepared.count_words(shape[axis_index(axis, x.ndim)], word_dtype)
    return TensorType(word_dtype, shape)


# Not expandable: the schema's function body would silently wrap a code that is too large.
@operator("Pack", since=29, shape=infer_pack_shape, prepare=Encoding.from_attributes, expandable=False)
def pack(xp: Namespace, x: Array, *, axis: int, prepared: Encoding, results: Sequence[TensorType]) -> Array:
    np = xp.library
    word_dtype = results[0].dtype
    if x.size and int(x.max()) >= prepared.radix:
        raise InvalidArgument(f"the code {x.max()} is too large; each must be below {prepared.radix}")
    digits = _split_into_groups(xp, np.moveaxis(x, axis, -1), prepared.group_size)
    numbers = digits @ xp.constant(prepared.digit_weights, np.int64)
    bits = np.unpackbits(numbers[..., None].astype("<i8").view(np.uint8), -1, prepared.bit_width, bitorder="little")
    words = np.packbits(_split_into_groups(xp, _merge_groups(bits), 8 * word_dtype.itemsize), -1, bitorder="little")
    return np.moveaxis(np.ascontiguousarray(words).view(word_dtype.newbyteorder("<"))[..., 0], -1, axis)


def infer_unpack_shape(x: TensorType, count: TensorType, *, axis: int, prepared: Encoding) -> TensorType:
    shape = list(x.shape)
    word_count = shape[axis_index(axis, x.ndim)]
    code_count = read_dim(count, "count")
    shape[axis] = code_count
    require_equal(
        word_count,
        prepared.count_words(code_count, x.dtype),
        f"the size of axis {axis} and the words for that many codes",
    )
    return TensorType(np.uint8, shape)


@operator("Unpack", since=29, shape=infer_unpack_shape, prepare=Encoding.from_attributes)
def unpack(xp: Namespace, x: Array, count: Array, *, axis: int, prepared: Encoding) -> Array:
    np = xp.library
    words = np.ascontiguousarray(np.moveaxis(x, axis, -1), x.dtype.newbyteorder("<"))
    bits = _split_into_groups(xp, np.unpackbits(words.view(np.uint8), -1, bitorder="little"), prepared.bit_width)
    numbers = bits @ (1 << np.arange(prepared.bit_width, dtype=np.int64))
    digits = numbers[..., None] // xp.constant(prepared.digit_weights, np.int64) % prepared.radix
    return np.moveaxis(_merge_groups(digits)[..., : count.item()], -1, axis)


def _split_into_groups(xp: Namespace, rows: Array, size: int) -> Array:
    """Splits the last axis into groups of `size`, and pads the last group with zeros."""
    padded = xp.pad(rows, [0] * rows.ndim, [*[0] * (rows.ndim - 1), -rows.shape[-1] % size], 0)
    return padded.reshape(*rows.shape[:-1], padded.shape[-1] // size, size)


def _merge_groups(groups: Array) -> Array:
    return groups.reshape(*groups.shape[:-2], groups.shape[-2] * groups.shape[-1])
