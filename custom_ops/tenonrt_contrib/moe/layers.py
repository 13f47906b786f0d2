"""MoE and QMoE: each token's output is a weighted sum of the outputs of its `k` highest-scoring experts."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from onnx_ir import Value

from tenonrt import errors
from tenonrt.dims import product
from tenonrt.plugin import Builder, InvalidArgument, require_at_least, require_choice
from tenonrt_contrib.primitives import emit_dim, emit_ints, require_input_shape, unsqueeze, upcast
from tenonrt_contrib.schema import INTERNAL_DOMAIN, Formal, NarrowFloat, OptionalNarrowFloat, expansion

Packed = Annotated[Value, Formal("uint8")]
OptionalPacked = Annotated[Value | None, Formal("uint8", optional=True)]


def _validate_activation(activation_type: str, swiglu_fusion: int, limit_after_activation: int, fc3: Any) -> None:
    require_choice("its attribute 'activation_type'", activation_type, ["relu", "gelu", "silu", "identity", "swiglu"])
    if fc3 is not None or (activation_type == "swiglu" and swiglu_fusion != 1):
        raise errors.NotImplemented(
            "its gate and up projections must be interleaved in fc1. Export again with swiglu_fusion=1 and no fc3."
        )
    if limit_after_activation:
        raise errors.NotImplemented("swiglu_limit_after_activation must be 0")


def _select_experts(op: Builder, x: Value, router_probs: Value, fc2_weights: Value, k: int) -> tuple[Value, Value]:
    """Returns the logits and the indices of each token's experts. As in onnxruntime, the higher index wins a tie."""
    shape = op.type_of(x).shape
    if len(shape) not in (2, 3):
        raise InvalidArgument(f"its first input must have rank 2 or 3, not shape {list(shape)}")
    expert_count = require_input_shape(op, fc2_weights, [None] * 3, "fc2_experts_weights")[0]
    require_input_shape(op, router_probs, [product(shape[:-1]), expert_count], "router_probs")
    require_at_least(k, 1, "its attribute 'k'")
    require_at_least(expert_count, k, "for this k, the number of experts")
    reversed_logits = op.Slice(upcast(op, router_probs), *(emit_ints(op, [value]) for value in (-1, -(1 << 62), 1, -1)))
    logits, reversed_ids = op.TopK(reversed_logits, emit_ints(op, [k]), outputs=2)
    last_expert = op.Sub(emit_dim(op, router_probs, 1), emit_ints(op, 1))
    return logits, op.Sub(last_expert, reversed_ids)


def _mix_experts(
    op: Builder, x: Value, expert_ids: Value, mixing_weights: Value, operands: Sequence[Value | None], **attributes: Any
) -> Value:
    tokens = op.Flatten(upcast(op, x), axis=-1)
    outputs = op.ExpertOutputs(tokens, expert_ids, *operands, domain=INTERNAL_DOMAIN, **attributes)
    y = op.ReduceSum(op.Mul(outputs, unsqueeze(op, mixing_weights, 2)), emit_ints(op, [1]))
    return op.CastLike(op.Reshape(y, op.Shape(x), allowzero=1), x)


@expansion("MoE")
def mixture_of_experts(
    op: Builder,
    x: NarrowFloat,
    router_probs: NarrowFloat,
    fc1_experts_weights: NarrowFloat,
    fc1_experts_bias: OptionalNarrowFloat,
    fc2_experts_weights: NarrowFloat,
    fc2_experts_bias: OptionalNarrowFloat,
    fc3_experts_weights: OptionalNarrowFloat,
    fc3_experts_bias: OptionalNarrowFloat,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Value:
    """`router_probs` holds logits. onnxruntime's CPU provider ignores `use_sparse_mixer`."""
    fc3 = fc3_experts_weights or fc3_experts_bias
    _validate_activation(activation_type, swiglu_fusion, swiglu_limit_after_activation, fc3)
    logits, expert_ids = _select_experts(op, x, router_probs, fc2_experts_weights, k)
    if normalize_routing_weights:
        mixing_weights = op.Softmax(logits)
    else:
        mixing_weights = op.GatherElements(op.Softmax(upcast(op, router_probs)), expert_ids, axis=1)
    return _mix_experts(
        op,
        x,
        expert_ids,
        mixing_weights,
        [fc1_experts_weights, None, None, fc1_experts_bias, fc2_experts_weights, None, None, fc2_experts_bias],
        bits=0,
        block_sizes=[0, 0],
        accuracy_level=0,
        activation=activation_type,
        alpha=activation_alpha,
        beta=activation_beta,
        limit=swiglu_limit,
    )


@expansion("QMoE")
def quantized_mixture_of_experts(
    op: Builder,
    x: NarrowFloat,
    router_probs: NarrowFloat,
    fc1_experts_weights: Packed,
    fc1_scales: NarrowFloat,
    fc1_experts_bias: OptionalNarrowFloat,
    fc2_experts_weights: Packed,
    fc2_scales: NarrowFloat,
    fc2_experts_bias: OptionalNarrowFloat,
    fc3_experts_weights: OptionalPacked,
    fc3_scales: OptionalNarrowFloat,
    fc3_experts_bias: OptionalNarrowFloat,
    fc1_zero_points: OptionalPacked,
    fc2_zero_points: OptionalPacked,
    fc3_zero_points: OptionalPacked,
    router_weights: OptionalNarrowFloat,
    *float_format_scales: Value | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    quant_type: str = "int",
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
) -> Value:
    """As on onnxruntime's CPU provider, `normalize_routing_weights` affects only `router_weights`."""
    _validate_activation(activation_type, swiglu_fusion, swiglu_limit_after_activation, fc3_experts_weights)
    if quant_type != "int":
        raise errors.NotImplemented(f"its quant_type is {quant_type!r}. Quantize again with quant_type='int'.")
    if weights_prepacked == 1:
        raise errors.NotImplemented("its weights are packed for one kernel. Quantize again with weights_prepacked=0.")
    bits = fc1_expert_weight_bits or expert_weight_bits
    require_choice("the bit width of its weights", bits, [2, 4, 8])
    if bits != (fc2_expert_weight_bits or expert_weight_bits):
        raise errors.NotImplemented("fc1 and fc2 have different bit widths. Quantize again with one width.")
    if block_size and (block_size < 16 or block_size.bit_count() != 1):
        raise InvalidArgument(f"its attribute 'block_size' is {block_size}, but must be a power of 2, from 16 up")
    logits, expert_ids = _select_experts(op, x, router_probs, fc2_experts_weights, k)
    if router_weights is None:
        mixing_weights = op.Softmax(logits)
    else:
        require_input_shape(op, router_weights, op.type_of(router_probs).shape, "router_weights")
        mixing_weights = op.GatherElements(upcast(op, router_weights), expert_ids, axis=1)
        if normalize_routing_weights:
            total = op.ReduceSum(mixing_weights, emit_ints(op, [1]))
            zero = op.constant(0, "float32")
            mixing_weights = op.Where(op.Equal(total, zero), zero, op.Div(mixing_weights, total))
    fc1 = [fc1_experts_weights, fc1_scales, fc1_zero_points, fc1_experts_bias]
    fc2 = [fc2_experts_weights, fc2_scales, fc2_zero_points, fc2_experts_bias]
    return _mix_experts(
        op,
        x,
        expert_ids,
        mixing_weights,
        [*fc1, *fc2],
        bits=bits,
        block_sizes=[block_size if op.type_of(scales).ndim == 3 else 0 for scales in (fc1_scales, fc2_scales)],
        accuracy_level=accuracy_level,
        activation=activation_type,
        alpha=activation_alpha,
        beta=activation_beta,
        limit=swiglu_limit,
    )
