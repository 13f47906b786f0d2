"""The combining step of each reduction, and horizontal reductions."""

from __future__ import annotations

import math
from collections.abc import Callable

from tenonrt_cpu.codegen.elementwise import ELEMENTWISE_EMITTERS
from tenonrt_cpu.llvm.values import Val
from tenonrt_loops.ir.ops import ReductionOp

_NAN_IGNORING_COMBINERS = {ReductionOp.MAX: Val.max, ReductionOp.MIN: Val.min}


def emit_combine(op: ReductionOp, accumulator: Val, element: Val) -> Val:
    return ELEMENTWISE_EMITTERS[op.combiner](accumulator, element)


def reduce_lanes(op: ReductionOp, vector: Val) -> Val:
    """Reduces `vector` to a scalar, by combining its halves repeatedly."""
    if vector.dtype.kind == "f" and op in _NAN_IGNORING_COMBINERS and vector.lanes > 2:
        # One test of all lanes for NaN replaces a test in each step of the dependency chain.
        has_nan = vector.ne(vector).any()
        return has_nan.select(math.nan, _combine_halves(_NAN_IGNORING_COMBINERS[op], vector))
    return _combine_halves(ELEMENTWISE_EMITTERS[op.combiner], vector)


def _combine_halves(combine: Callable[[Val, Val], Val], vector: Val) -> Val:
    while vector.lanes > 1:
        vector = combine(*vector.split_halves())
    return vector
