"""Removes the optional roundings to 16-bit floats that no consumer observes. See `analysis.rounding`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tenonrt_loops.analysis.rounding import get_forwarded_operand, is_widening_cast
from tenonrt_loops.ir.dtypes import FLOAT32
from tenonrt_loops.ir.tensor_ir import Elementwise, ExternCall, Fill, Tensor, sort_topologically, strip_reshapes


def eliminate_roundings(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Makes consumers read the float32 result wherever nothing observes its rounding, and returns the new outputs."""
    graph = sort_topologically(outputs)
    if not any(map(_is_optional_rounding, graph)):
        return list(outputs)
    observed = _find_observed_tensors(graph, outputs)
    unrounded: dict[Tensor, Tensor] = {}
    replacements: dict[Tensor, Tensor] = {}
    for tensor in graph:
        tensor.operands = tuple(replacements.get(operand, operand) for operand in tensor.operands)
        if isinstance(tensor, ExternCall):
            tensor.operands = tuple(map(strip_reshapes, tensor.operands))
        forwarded = get_forwarded_operand(tensor)
        if _is_optional_rounding(tensor) and tensor not in observed:
            unrounded[tensor] = tensor.operands[0]
        elif is_widening_cast(tensor) and tensor.operands[0] in unrounded:
            replacements[tensor] = unrounded[tensor.operands[0]]
        elif forwarded in unrounded:
            unrounded[tensor] = _forward_unrounded(tensor, unrounded[forwarded])
    return [replacements.get(tensor, tensor) for tensor in outputs]


def _find_observed_tensors(graph: Sequence[Tensor], outputs: Sequence[Tensor]) -> set[Tensor]:
    """The tensors that some consumer needs in their own dtype, directly or through tensors that forward them."""
    observed = set(outputs)
    for tensor in reversed(graph):
        if not is_widening_cast(tensor):
            forwarded = None if tensor in observed else get_forwarded_operand(tensor)
            observed.update(operand for operand in tensor.operands if operand is not forwarded)
    return observed


def _is_optional_rounding(tensor: Tensor) -> bool:
    return isinstance(tensor, Elementwise) and tensor.is_optional_rounding and tensor.operands[0].dtype == FLOAT32


def _forward_unrounded(tensor: Tensor, source: Tensor) -> Tensor:
    """A copy of `tensor` that forwards the float32 `source` in place of its 16-bit operand."""
    match tensor:
        case Elementwise(operands=(condition, Fill() as fill, _)):
            wide_fill = dataclasses.replace(fill, dtype=source.dtype, value=source.dtype.type(fill.value))
            operands = (condition, wide_fill, source)
            return dataclasses.replace(tensor, dtype=source.dtype, operands=operands, float16_dtype=tensor.dtype)
    return dataclasses.replace(tensor, dtype=source.dtype, operands=(source,))
