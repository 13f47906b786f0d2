"""Matches the epilogue of a GEMM or a convolution against the form that cuBLASLt and cuDNN can fuse."""

from __future__ import annotations

from dataclasses import dataclass, field

from tenonrt_cuda.ir.values import is_cast_to_float16
from tenonrt_loops.ir.dtypes import FLOAT16_DTYPES
from tenonrt_loops.ir.loop_ir import Apply, Literal, Value
from tenonrt_loops.ir.ops import ElementwiseOp

_MIN_SCALE = 1e-30
"""With a scale of 0 a library skips the GEMM, which loses its NaNs."""
_MAX_SCALE = 1e30


@dataclass
class Epilogue:
    """`scale * accumulator + sum(addends)`, followed by an optional ReLU."""

    scale: float = 1.0
    addends: list[Value] = field(default_factory=list)
    relu: bool = False


def match_epilogue(root: Value, accumulator: Value) -> Epilogue | None:
    """Returns None unless `root` is an `Epilogue` of `accumulator`, with an optional final cast to 16 bits."""
    if is_cast_to_float16(root):
        root = root.operands[0]
    return _match_value(root, accumulator)


def _split_sum(value: Value) -> list[Value]:
    """A residual may be the sum of another convolution and its bias."""
    return list(value.operands) if isinstance(value, Apply) and value.op is ElementwiseOp.ADD else [value]


def _match_value(value: Value, accumulator: Value) -> Epilogue | None:
    if value is accumulator:
        return Epilogue()
    if not isinstance(value, Apply):
        return None
    dependent_operands = [operand for operand in value.operands if accumulator in operand.walk()]
    if len(dependent_operands) != 1:
        return None
    (inner,) = dependent_operands
    epilogue = _match_value(inner, accumulator)
    if epilogue is None or epilogue.relu:
        return None
    other_operands = [operand for operand in value.operands if operand is not inner]
    is_scalable = not epilogue.addends
    match value.op, other_operands:
        case ElementwiseOp.CAST, [] if inner is accumulator and accumulator.dtype in FLOAT16_DTYPES:
            pass
        case ElementwiseOp.MULTIPLY, [Literal(value=factor)] if is_scalable:
            epilogue.scale *= float(factor)
        case ElementwiseOp.DIVIDE, [Literal(value=divisor)] if is_scalable and divisor and value.operands[0] is inner:
            epilogue.scale /= float(divisor)
        case ElementwiseOp.ADD, [addend]:
            epilogue.addends += _split_sum(addend)
        case ElementwiseOp.MAXIMUM, [Literal(value=0)]:
            epilogue.relu = True
        case _:
            return None
    return epilogue if _MIN_SCALE < abs(epilogue.scale) < _MAX_SCALE else None
