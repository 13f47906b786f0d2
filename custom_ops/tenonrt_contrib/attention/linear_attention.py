"""LinearAttention, as the standard operator. Here the queries, keys and values may each have their own head count."""

from typing import Annotated, Literal

from onnx_ir import Value

from tenonrt import errors
from tenonrt.plugin import Builder, exact_quotient
from tenonrt_contrib.primitives import emit_ints, require_input_shape
from tenonrt_contrib.schema import NARROW_FLOATS, Formal, NarrowFloat, OptionalNarrowFloat, expansion

type UpdateRule = Literal["linear", "gated", "delta", "gated_delta"]


def _repeat_packed_heads(op: Builder, x: Value, head_size: Value, head_count: int) -> Value:
    """Repeats each head of `x`, which is [batch, length, heads * head_size], until there are `head_count`."""
    source_count = op.Div(op.Shape(x, start=2), head_size)
    heads = op.Reshape(x, op.Concat(emit_ints(op, [0, 0]), source_count, emit_ints(op, [1]), head_size, axis=0))
    copies = op.Expand(heads, op.Concat(op.Div(emit_ints(op, head_count), source_count), head_size, axis=0))
    return op.Reshape(copies, op.Concat(emit_ints(op, [0, 0]), op.Mul(head_size, emit_ints(op, head_count)), axis=0))


@expansion("LinearAttention", outputs=2, opset=27)
def linear_attention(
    op: Builder,
    query: NarrowFloat,
    key: NarrowFloat,
    value: NarrowFloat,
    past_state: Annotated[Value | None, Formal(NARROW_FLOATS, optional=True)],
    decay: OptionalNarrowFloat,
    beta: OptionalNarrowFloat,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: UpdateRule = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> tuple[Value, ...]:
    """`kv_num_heads` counts the heads of the values and the state. The keys may have fewer."""
    if state_window:
        raise errors.NotImplemented("its attribute 'state_window' is for GPU kernels, and must be 0")
    query_size = require_input_shape(op, query, [None] * 3, "query")[2]
    key_size = require_input_shape(op, key, [None] * 3, "key")[2]
    head_size = exact_quotient(query_size, q_num_heads, "the queries' hidden size", "q_num_heads")
    key_head_count = exact_quotient(key_size, head_size, "the keys' hidden size", "the head size")
    exact_quotient(kv_num_heads, key_head_count, "kv_num_heads", "the keys' head count")
    output_head_count = max(q_num_heads, kv_num_heads)
    exact_quotient(output_head_count, q_num_heads, "kv_num_heads", "q_num_heads")
    head_size_value = op.Div(op.Shape(query, start=2), emit_ints(op, q_num_heads))
    return op.LinearAttention(
        _repeat_packed_heads(op, query, head_size_value, output_head_count),
        _repeat_packed_heads(op, key, head_size_value, kv_num_heads),
        value,
        past_state,
        decay if "gated" in update_rule else None,
        beta if "delta" in update_rule else None,
        q_num_heads=output_head_count,
        kv_num_heads=kv_num_heads,
        update_rule=update_rule,
        scale=scale,
        outputs=2,
    )
