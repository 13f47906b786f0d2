"""The parts that all attention operators share, on tensors of shape [batch, heads, sequence, head size]."""

from __future__ import annotations

from onnx_ir import Value

from tenonrt.plugin import Builder, Dim, require_broadcastable
from tenonrt_contrib.primitives import emit_dim, emit_float, emit_ints, require_input_shape

SWAP_HEADS_AND_SEQUENCE = [0, 2, 1, 3]


def split_heads(op: Builder, x: Value, head_count: int) -> Value:
    return op.Transpose(op.Reshape(x, emit_ints(op, [0, 0, head_count, -1])), perm=SWAP_HEADS_AND_SEQUENCE)


def merge_heads(op: Builder, x: Value) -> Value:
    return op.Reshape(op.Transpose(x, perm=SWAP_HEADS_AND_SEQUENCE), emit_ints(op, [0, 0, -1]))


def emit_scaled_scores(op: Builder, q: Value, k: Value, scale: float) -> Value:
    """`q @ k.T * scale`. A `scale` of 0 selects the default, 1 / sqrt(head size)."""
    factor = emit_float(op, scale, like=q) if scale else op.Reciprocal(op.Sqrt(op.CastLike(emit_dim(op, q, 3), q)))
    return op.Mul(op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), factor)


def validate_attention_bias(
    op: Builder, bias: Value | None, batch_size: Dim, head_count: int, query_length: Dim, key_length: Dim | None
) -> None:
    if bias is None:
        return
    shape = require_input_shape(op, bias, [None, None, query_length, key_length], "attention_bias")
    require_broadcastable(shape[:2], [batch_size, head_count], "its input 'attention_bias', less the last two axes,")
