"""Matches the kernels that compute `[max(x, 0), max(-x, 0)]` over a whole buffer, as dynamic quantization does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol, get_coefficient
from tenonrt_loops.ir.dtypes import FLOAT32
from tenonrt_loops.ir.indexing import compute_dense_strides, compute_offset, get_extent, get_trip_count
from tenonrt_loops.ir.loop_ir import Apply, Buffer, Kernel, Literal, Load, Reduction, Value
from tenonrt_loops.ir.loop_transforms import sort_loops_by_stride
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp


class ValueRange(NamedTuple):
    source: Buffer
    kernels: tuple[Kernel, ...]
    """Any kernel that computes partial maxima, and then the one that stores the two bounds."""


def match_value_range(kernel: Kernel, private_producers: Mapping[Buffer, Kernel]) -> ValueRange | None:
    """`private_producers` has the producer of each temporary that one kernel writes and one reads."""
    if kernel.buffer.size != 2 or kernel.buffer.dtype != FLOAT32 or kernel.loops != (kernel.offset,):
        return None
    match kernel.value:
        case Apply(op=ElementwiseOp.MAXIMUM, operands=(maximum, Literal(value=0))):
            term, reduced_loops = _strip_maxima(maximum)
        case _:
            return None
    (sign,) = kernel.loops
    if not isinstance(term, Load):
        source = _match_signed_elements(term, sign, reduced_loops)
        return ValueRange(source, (kernel,)) if source else None

    producer = private_producers.get(term.buffer)
    if producer is None or producer.enclosing_loop is not kernel.enclosing_loop:
        return None
    if not covers_buffer(term.buffer, term.offset, [sign, *reduced_loops]):
        return None
    sign_stride = get_coefficient(term.offset, sign)
    for loop in producer.loops:
        if get_extent(loop) == 2 and get_coefficient(producer.offset, loop) == sign_stride:
            term, reduced_loops = _strip_maxima(producer.value)
            row_loops = [other for other in producer.loops if other != loop]
            source = _match_signed_elements(term, loop, [*row_loops, *reduced_loops])
            return ValueRange(source, (producer, kernel)) if source else None
    return None


def covers_buffer(buffer: Buffer, offset: Dim, loops: Sequence[Symbol]) -> bool:
    """Whether `offset` reaches each element of `buffer` once over `loops`."""
    ordered = sort_loops_by_stride(loops, offset)
    dense_offset = compute_offset(ordered, compute_dense_strides([*map(get_extent, ordered)]))
    return offset == dense_offset and get_trip_count(loops) == buffer.size


def _strip_maxima(value: Value) -> tuple[Value, list[Symbol]]:
    loops: list[Symbol] = []
    while isinstance(value, Reduction) and value.op is ReductionOp.MAX:
        loops += value.loops
        (value,) = value.operands
    return value, loops


def _match_signed_elements(term: Value, sign: Symbol, loops: Sequence[Symbol]) -> Buffer | None:
    """Matches `x * [1, -1][sign]`, where `loops` enumerate the buffer of `x`."""
    match term:
        case Apply(op=ElementwiseOp.MULTIPLY, operands=(Load(indirect_indices=()) as x, Load() as signs)):
            weight = signs.buffer.weight
            if weight is None or weight.size != 2 or signs.offset != sign:
                return None
            if weight.numpy().reshape(-1).tolist() == [1, -1] and covers_buffer(x.buffer, x.offset, loops):
                return x.buffer
    return None
