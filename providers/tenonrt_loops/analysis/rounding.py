"""Decides where a 16-bit float must be rounded, so that each tensor has one value for all its consumers.

An operator computes in float32 and ends with a cast to 16 bits, which is marked `is_optional_rounding`. The pass
`rounding_elimination` removes that cast if every consumer only widens the result again. If one of them stores, moves or
outputs the 16 bits, or is discontinuous, all of them read the rounded value.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tenonrt.plugin import Node
from tenonrt_loops.analysis.float16 import mark_float16_dtype
from tenonrt_loops.ir.dtypes import FLOAT16_DTYPES
from tenonrt_loops.ir.ops import ElementwiseOp
from tenonrt_loops.ir.tensor_ir import Elementwise, Fill, Tensor, View, strip_reshapes

_STEP_FUNCTIONS = frozenset("Binarizer Ceil Floor Hardmax Mod OneHot Round Shrink Sign ThresholdedRelu".split())
"""The discontinuous operators whose results are floats."""


def mark_roundings(node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Records which roundings of the node's `outputs` are optional, and which of its `inputs` no longer are."""
    for tensor in _find_read_inputs(inputs, _select_discontinuous_outputs(node, outputs)):
        _require_rounding(tensor)
    for output in outputs:
        if output.dtype not in FLOAT16_DTYPES or output in inputs:
            continue
        if isinstance(output, Elementwise) and output.op is ElementwiseOp.CAST:
            # An operator that keeps its first input's 16-bit type rounds its result only to have that type.
            output.is_optional_rounding = bool(inputs) and inputs[0].dtype == output.dtype
            if output.is_optional_rounding:
                mark_float16_dtype(output.operands[0], output.dtype)


def is_widening_cast(tensor: Tensor) -> bool:
    if not isinstance(tensor, Elementwise) or tensor.op is not ElementwiseOp.CAST:
        return False
    source_dtype = tensor.operands[0].dtype
    return source_dtype in FLOAT16_DTYPES or (source_dtype == np.float32 and tensor.dtype == np.float64)


def get_forwarded_operand(tensor: Tensor) -> Tensor | None:
    """The operand whose elements `tensor` passes on unchanged, if there is exactly one."""
    match tensor:
        case View(operands=(source,)):
            return source
        # This form replaces a softmax's NaNs with 0, and must not hide the softmax from attention fusion.
        case Elementwise(op=ElementwiseOp.WHERE, operands=(_, Fill(), source)):
            return source
    return None


def _select_discontinuous_outputs(node: Node, outputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs that rounding an input can change by a whole step. It never changes whether a value is NaN."""
    if node.bodies or node.op_type == "IsNaN":
        return []
    return [output for output in outputs if output.dtype.kind in "biu" or node.op_type in _STEP_FUNCTIONS]


def _find_read_inputs(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> set[Tensor]:
    """The `inputs` whose elements, and not only whose shapes, `outputs` depend on."""
    boundary = {*inputs, *map(strip_reshapes, inputs)}
    visited = set(outputs)
    pending = list(outputs)
    while pending:
        tensor = pending.pop()
        if tensor not in boundary:
            pending += set(tensor.operands) - visited
            visited.update(tensor.operands)
    return visited & boundary


def _require_rounding(tensor: Tensor | None) -> None:
    """Keeps the cast that produced `tensor`, even if a Cast node has since widened its result."""
    while tensor is not None:
        if isinstance(tensor, Elementwise) and tensor.is_optional_rounding:
            tensor.is_optional_rounding = False
            return
        tensor = tensor.operands[0] if is_widening_cast(tensor) else get_forwarded_operand(tensor)
