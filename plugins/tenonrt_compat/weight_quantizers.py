"""The block quantizers that `onnxruntime.quantization` imports from the extension module, in NumPy.

Each takes a matrix of `row_count` by `column_count` weights, and writes into the arrays that the caller allocated.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt.errors import BindingError
from tenonrt.plugin import FP4_CODEBOOK, NF4_CODEBOOK

__all__ = [
    "quantize_matmul_2bits",
    "quantize_matmul_4bits",
    "quantize_matmul_8bits",
    "quantize_matmul_bnb4",
    "quantize_qdq_matmul_4bits",
]

_FP4, _NF4 = range(2)
_FP4_SIGN_BIT = 8


class _ScaledBlocks(NamedTuple):
    values: NDArray[np.float32]
    """The weights divided by their scales, as [block, row of the block, column]."""
    scales: NDArray[Any]
    """[block, column]."""
    zero_points: NDArray[np.int16]
    """[block, column]."""


def _quantize_for_matmul_nbits(
    bit_count: int,
    packed: NDArray[np.uint8],
    weights: NDArray[Any],
    scales: NDArray[Any],
    zero_points: NDArray[np.uint8],
    block_size: int,
    column_count: int,
    row_count: int,
    is_symmetric: bool,
    /,
) -> None:
    """The results are unsigned, and have a row for each column of `weights`."""
    matrix = _view_matrix(weights, row_count, column_count)
    symmetric_zero_point = 1 << (bit_count - 1) if is_symmetric else None
    code_range = range(1 << bit_count)
    blocks = _scale_blocks(matrix, block_size, code_range, symmetric_zero_point, scales.dtype)
    # Unlike the QDQ quantizer, onnxruntime's adds the zero point before it rounds, which decides ties.
    codes = _clip_to_codes(_round_ties_away(blocks.values + blocks.zero_points[:, None]), code_range)
    codes = codes.reshape(-1, column_count)
    codes[row_count:] = 0
    _store("packed", packed, _pack_rows(codes.T, bit_count))
    _store("scales", scales, blocks.scales.T)
    if not is_symmetric:
        _store("zero_points", zero_points, _pack_rows(blocks.zero_points.T, bit_count))


quantize_matmul_2bits = partial(_quantize_for_matmul_nbits, 2)
quantize_matmul_4bits = partial(_quantize_for_matmul_nbits, 4)
quantize_matmul_8bits = partial(_quantize_for_matmul_nbits, 8)


def quantize_qdq_matmul_4bits(
    packed: NDArray[np.uint8],
    weights: NDArray[Any],
    scales: NDArray[Any],
    zero_points: NDArray[np.uint8],
    block_size: int,
    column_count: int,
    row_count: int,
    is_symmetric: bool,
    /,
) -> bool:
    """The results keep the layout of `weights`. Returns whether they are signed, which symmetric ones are."""
    matrix = _view_matrix(weights, row_count, column_count)
    code_range = range(-8, 8) if is_symmetric else range(16)
    blocks = _scale_blocks(matrix, block_size, code_range, 0 if is_symmetric else None, scales.dtype)
    codes = _clip_to_codes(_round_ties_away(blocks.values) + blocks.zero_points[:, None], code_range)
    _store("packed", packed, _pack_rows(codes.reshape(1, -1)[:, : matrix.size], 4))
    _store("scales", scales, blocks.scales)
    if not is_symmetric:
        _store("zero_points", zero_points, _pack_rows(blocks.zero_points.reshape(1, -1), 4))
    return is_symmetric


def quantize_matmul_bnb4(
    packed: NDArray[np.uint8],
    weights: NDArray[Any],
    absmax: NDArray[Any],
    block_size: int,
    quant_type: int,
    column_count: int,
    row_count: int,
    /,
) -> None:
    """Blocks are consecutive elements of `weights`. The first code of each pair is in the high half of its byte."""
    if quant_type not in (_FP4, _NF4):
        raise BindingError(f"quant_type must be {_FP4} (FP4) or {_NF4} (NF4), not {quant_type!r}.")
    elements = _view_matrix(weights, row_count, column_count).reshape(-1, 1)
    blocks = _split_blocks(elements, block_size)
    block_maxima = np.abs(blocks).max(axis=1, keepdims=True)
    normalized = (blocks * _compute_reciprocals(block_maxima)).ravel()
    if quant_type == _NF4:
        codes = _find_nearest_codes(normalized, np.array(NF4_CODEBOOK))
    else:
        codes = _find_nearest_codes(np.abs(normalized), np.array(FP4_CODEBOOK[:_FP4_SIGN_BIT]))
        codes[normalized < 0] |= _FP4_SIGN_BIT
    byte_count = (elements.size + 1) // 2
    _store("packed", packed, (codes[0::2] << 4 | codes[1::2])[:byte_count])
    _store("absmax", absmax, block_maxima)


def _scale_blocks(
    matrix: NDArray[Any], block_size: int, code_range: range, symmetric_zero_point: int | None, scale_dtype: Any
) -> _ScaledBlocks:
    """Scales blocks of each column. If `symmetric_zero_point` is None, each block gets its own zero point."""
    blocks = _split_blocks(matrix, block_size)
    minima = blocks.min(axis=1, initial=0)
    maxima = blocks.max(axis=1, initial=0)
    if symmetric_zero_point is None:
        scales = (maxima - minima) / (len(code_range) - 1)
        zero_points = _clip_to_codes(_round_ties_away(-minima / np.where(scales == 0, 1, scales)), code_range)
    else:
        # There is one more code below the zero point than above it, so the largest magnitude gets the lowest code.
        scales = np.where(maxima > -minima, maxima, minima) / -(len(code_range) // 2)
        zero_points = np.full(scales.shape, symmetric_zero_point, np.int16)
    scales = scales.astype(scale_dtype)
    reciprocals = _compute_reciprocals(scales.astype(np.float32))
    return _ScaledBlocks(blocks * reciprocals[:, None], scales, zero_points)


def _view_matrix(weights: NDArray[Any], row_count: int, column_count: int) -> NDArray[Any]:
    """`weights` may have rows of padding at its end."""
    element_count = row_count * column_count
    if min(row_count, column_count) <= 0 or weights.size < element_count:
        raise BindingError(f"weights has {weights.size} elements, so it is no {row_count} by {column_count} matrix.")
    return weights.ravel()[:element_count].reshape(row_count, column_count)


def _split_blocks(matrix: NDArray[Any], block_size: int) -> NDArray[np.float32]:
    """Pads the rows with zeros, and returns [block, row of the block, column]."""
    if block_size <= 0:
        raise BindingError(f"block_size must be positive, not {block_size}.")
    padded = np.pad(matrix.astype(np.float32, order="C"), ((0, -len(matrix) % block_size), (0, 0)))
    return padded.reshape(-1, block_size, matrix.shape[1])


def _compute_reciprocals(scales: NDArray[np.float32]) -> NDArray[np.float32]:
    """A scale of 0 belongs to a block of zeros, and gets 0."""
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)


def _round_ties_away(values: NDArray[Any]) -> NDArray[Any]:
    fractions, integers = np.modf(values)
    return integers + np.trunc(2 * fractions)


def _clip_to_codes(values: NDArray[Any], code_range: range) -> NDArray[np.int16]:
    return np.clip(values, code_range[0], code_range[-1]).astype(np.int16)


def _find_nearest_codes(values: NDArray[Any], code_book: NDArray[Any]) -> NDArray[np.uint8]:
    order = np.argsort(code_book)
    midpoints = (code_book[order[:-1]] + code_book[order[1:]]) / 2
    return order.astype(np.uint8)[np.searchsorted(midpoints.astype(np.float32), values)]


def _pack_rows(codes: NDArray[np.int16], bit_count: int) -> NDArray[np.uint8]:
    """Packs each row into whole bytes, with the first code in the lowest bits."""
    codes_per_byte = 8 // bit_count
    fields = codes.astype(np.uint8) & ((1 << bit_count) - 1)
    padded = np.pad(fields, ((0, 0), (0, -codes.shape[1] % codes_per_byte)))
    shifts = np.arange(0, 8, bit_count, dtype=np.uint8)
    return np.bitwise_or.reduce(padded.reshape(len(codes), -1, codes_per_byte) << shifts, axis=2)


def _store(name: str, target: NDArray[Any], values: NDArray[Any]) -> None:
    if target.size != values.size:
        raise BindingError(f"{name} must have {values.size} elements, but has {target.size}.")
    target[...] = values.reshape(target.shape)
