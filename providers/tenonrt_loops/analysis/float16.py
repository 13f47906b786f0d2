"""Tracks the float32 tensors that the model declares as 16-bit floats, for providers that store them in 16 bits."""

from __future__ import annotations

import math

from tenonrt.plugin import DType
from tenonrt_loops.ir.dtypes import FLOAT16_DTYPES
from tenonrt_loops.ir.ops import ElementwiseOp
from tenonrt_loops.ir.tensor_ir import Concat, Elementwise, Fill, Gather, StateStore, Tensor, View


def mark_float16_dtype(tensor: Tensor, float16_dtype: DType) -> None:
    """Records that the model rounds every element of `tensor` to `float16_dtype`."""
    while isinstance(tensor, View) and not tensor.omits_elements:
        tensor = tensor.operands[0]
    tensor.float16_dtype = float16_dtype


def infer_float16_dtype(tensor: Tensor, cache: dict[Tensor, DType | None]) -> DType | None:
    """The 16-bit float type that holds the elements of `tensor` exactly, or that the model rounds them to.

    `cache` holds the results so far, so that a long chain of gathers takes linear time.
    """
    chain = []
    while tensor not in cache and tensor.float16_dtype is None and isinstance(tensor, View | Gather):
        chain.append(tensor)
        tensor = tensor.operands[0]
    if tensor not in cache:
        cache[tensor] = _infer_source_dtype(tensor, cache)
    cache.update(dict.fromkeys(chain, cache[tensor]))
    return cache[tensor]


def _infer_source_dtype(tensor: Tensor, cache: dict[Tensor, DType | None]) -> DType | None:
    if isinstance(tensor, StateStore):
        return None
    match tensor:
        case Elementwise(op=ElementwiseOp.CAST, operands=(source,)) if source.dtype in FLOAT16_DTYPES:
            return source.dtype
        case Concat(float16_dtype=None):
            operands = [operand for operand in tensor.operands if not _is_exact_padding(operand)]
            dtypes = {infer_float16_dtype(operand, cache) for operand in operands}
            return dtypes.pop() if len(dtypes) == 1 else None
    return tensor.float16_dtype


def _is_exact_padding(tensor: Tensor) -> bool:
    """Whether it is one of the usual padding values, which every float type holds exactly."""
    return isinstance(tensor, Fill) and tensor.value in (0, -math.inf)
