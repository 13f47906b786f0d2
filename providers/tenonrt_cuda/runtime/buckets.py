"""Rounds sizes up to buckets, so that similar runs have equal addresses and library calls, and share a CUDA graph."""

from __future__ import annotations

from collections.abc import Mapping

from tenonrt.dims import Dim, Symbol, get_terms
from tenonrt_cuda.libraries.problem import LibraryOperation
from tenonrt_cuda.selection.extern_calls import LibraryCall, StridedOperand
from tenonrt_loops.ir.loop_ir import Buffer

MAX_PADDED_WORKSPACE_BYTES = 32 << 20
"""A larger run is bound by GPU time and not by launch overhead, so padding would only slow it down."""
_MIN_STEP_BYTES = 256
_MAX_STEP_BYTES = 1 << 20


def round_sizes_to_buckets(sizes: Mapping[Symbol, int]) -> dict[Symbol, int]:
    """There are four buckets between consecutive powers of two, so a size grows by at most 25%."""
    return {symbol: _round_up(size, max(1 << size.bit_length() >> 3, 1)) for symbol, size in sizes.items()}


def round_bytes_to_bucket(size: int) -> int:
    """Rounds `size` up to a power of two, or above 1 MiB to a multiple of 1 MiB."""
    return _round_up(size, min(max(1 << size.bit_length() >> 1, _MIN_STEP_BYTES), _MAX_STEP_BYTES))


def find_paddable_buffers(call: LibraryCall) -> list[Buffer]:
    """Returns the buffers that padding rows would extend, or [] unless `call` is a GEMM whose rows can be padded."""
    if call.operation is not LibraryOperation.GEMM:
        return []
    batch_size, row_count, _ = call.operands["y"].shape
    if batch_size != 1 or isinstance(row_count, int) or not _is_monotonic(row_count):
        return []
    buffers = []
    for role, operand in call.operands.items():
        if role in ("right", "bias"):
            if not all(isinstance(dim, int) for dim in (operand.offset, *operand.shape, *operand.strides)):
                return []
        elif _spans_buffer_rows(operand, row_count):
            buffers.append(operand.buffer)
        else:
            return []
    return buffers


def _is_monotonic(dim: Dim) -> bool:
    """Whether `dim` is a polynomial with positive coefficients, so that rounding up its symbols cannot reduce it."""
    terms = get_terms(dim)
    has_only_symbols = all(atom.op == "symbol" for monomial in terms for atom in monomial)
    return has_only_symbols and all(coefficient > 0 for coefficient in terms.values())


def _spans_buffer_rows(operand: StridedOperand, row_count: Dim) -> bool:
    """Whether `operand` is a static range of columns of a buffer that has exactly `row_count` rows."""
    offset = operand.offset
    _, row_stride, column_stride = operand.strides
    column_count = operand.shape[2]
    if not (isinstance(offset, int) and isinstance(row_stride, int) and isinstance(column_count, int)):
        return False
    return column_stride == 1 and offset + column_count <= row_stride and row_count * row_stride == operand.buffer.size


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
