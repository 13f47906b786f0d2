"""The mixture-of-experts operators of com.microsoft."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, tensor
from tenonrt_testing.samples.contrib_attention import make_unit_tensor
from tenonrt_testing.samples.contrib_fused import make_contrib_sample
from tenonrt_testing.samples.contrib_quantized import draw_array

EXPERT_COUNT = 4
HIDDEN_SIZE = 32
INNER_SIZE = 64
SWIGLU: dict[str, Any] = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED_SWIGLU: dict[str, Any] = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.25}
# Expert 0 gets every token, expert 1 a partial tile, and expert 2 none.
SKEWED_LOGITS = np.array([[3, 2 * (token < 3), -1, 1] for token in range(13)]).tolist()


def _get_weight_shapes(attributes: dict[str, Any]) -> list[tuple[int, int]]:
    fc1_size = INNER_SIZE * (2 if attributes.get("activation_type") == "swiglu" else 1)
    return [(fc1_size, HIDDEN_SIZE), (HIDDEN_SIZE, INNER_SIZE)]


def _make_tokens(token_dims: list[int], logits: Any) -> list[Any]:
    return [make_unit_tensor(*token_dims, HIDDEN_SIZE), logits or tensor(int(np.prod(token_dims)), EXPERT_COUNT)]


def make_moe_sample(token_dims: list[int], logits: Any = None, has_bias: bool = True, **attributes: Any) -> Sample:
    operands = _make_tokens(token_dims, logits)
    for row_count, column_count in _get_weight_shapes(attributes):
        operands.append(tensor(EXPERT_COUNT, row_count, column_count, low=-0.2, high=0.2))
        operands.append(make_unit_tensor(EXPERT_COUNT, row_count) if has_bias else None)
    return make_contrib_sample("MoE", *operands, **{"k": 2} | attributes)


def make_qmoe_sample(
    token_dims: list[int],
    logits: Any = None,
    has_zero_points: bool = False,
    router_weights: Any = None,
    **attributes: Any,
) -> Sample:
    operands = _make_tokens(token_dims, logits)
    zero_points = []
    for name, (row_count, column_count) in zip(["fc1", "fc2"], _get_weight_shapes(attributes)):
        bits = attributes.get(f"{name}_expert_weight_bits", attributes.get("expert_weight_bits", 4))
        scale_shape = [EXPERT_COUNT, row_count]
        if "block_size" in attributes:
            scale_shape.append(column_count // attributes["block_size"])
        operands.append(draw_array(np.uint8, 0, 256, EXPERT_COUNT, row_count, column_count * bits // 8))
        operands.append(tensor(*scale_shape, low=0.1 / 2**bits, high=0.4 / 2**bits))
        operands.append(make_unit_tensor(EXPERT_COUNT, row_count))
        packed_shape = [*scale_shape[:-1], (scale_shape[-1] * bits + 7) // 8]
        zero_points.append(draw_array(np.uint8, 0, 256, *packed_shape) if has_zero_points else None)
    operands += [None, None, None, *zero_points, None, router_weights]
    return make_contrib_sample("QMoE", *operands, **{"k": 2} | attributes)


def make_router_sample(logits: Any, projection: Any = None, **attributes: Any) -> Sample:
    return make_contrib_sample(
        "MoEGroupRouter", logits, draw_array(np.float32, -0.2, 0.2, 12), projection, **attributes
    )


SAMPLES = [
    *(
        make_moe_sample(token_dims, **attributes)
        for token_dims in ([1], [2, 9])
        for attributes in (CLAMPED_SWIGLU, {"activation_type": "gelu", "normalize_routing_weights": 1})
    ),
    make_moe_sample([3], activation_type="silu", has_bias=False, k=4).over(np.float32, np.float16),
    make_moe_sample([13], SKEWED_LOGITS, **SWIGLU),
    make_moe_sample([2], [[1, 1, 1, 1], [2, 0, 0, 0]], activation_type="identity"),
    make_moe_sample([3], use_sparse_mixer=1),
    make_moe_sample([3], k=1),
    make_moe_sample([3], k=5).refused("for this k, the number of experts"),
    make_moe_sample([3], tensor(2, EXPERT_COUNT)).refused("'router_probs'"),
    make_moe_sample([3], activation_type="tanh").refused("'activation_type' is 'tanh'"),
    make_moe_sample([3], activation_type="swiglu").refused("swiglu_fusion=1"),
    make_contrib_sample("MoE", tensor(1, 4), tensor(1, 2), tensor(2, 5, 4), None, tensor(2, 4, 6)).refused(
        "an expert in fc1_experts_weights"
    ),
    *(
        make_qmoe_sample(token_dims, **attributes)
        for token_dims in ([2], [2, 9])
        for attributes in (
            CLAMPED_SWIGLU | {"block_size": 16},
            SWIGLU | {"block_size": 32, "has_zero_points": True},
            {"expert_weight_bits": 8, "activation_type": "silu"},
            {"has_zero_points": True},
            {"expert_weight_bits": 2, "block_size": 16},
        )
    ),
    make_qmoe_sample([13], SKEWED_LOGITS, **SWIGLU).over(np.float32, np.float16),
    make_qmoe_sample([2], [[1, 1, 1, 1], [2, 0, 0, 0]]),
    make_qmoe_sample([3], fc2_expert_weight_bits=8).refused("different bit widths"),
    *(
        make_qmoe_sample([3], router_weights=tensor(3, 4, low=0.1, high=1), normalize_routing_weights=normalize)
        for normalize in (0, 1)
    ),
    make_qmoe_sample([3], router_weights=tensor(3, 5)).refused("'router_weights'"),
    make_qmoe_sample([3], expert_weight_bits=5).refused("bit width of its weights is 5"),
    make_qmoe_sample([3], block_size=24).refused("'block_size' is 24"),
    make_qmoe_sample([3], block_size=64).refused("a multiple of block_size"),
    make_qmoe_sample([3], quant_type="fp8").refused("quant_type is 'fp8'"),
    make_qmoe_sample([3], weights_prepacked=1).refused("weights_prepacked=0"),
    make_router_sample(tensor(2, 3, 12), top_k=3, n_group=4, topk_group=2).over(np.float32, np.float16),
    make_router_sample(tensor(5, 12), top_k=2, n_group=6, topk_group=2, group_topk=3, router_sentinel=-9.0),
    make_router_sample(tensor(5, 12), top_k=4),
    make_router_sample(tensor(5, 12), top_k=4, n_group=5).refused("a multiple of n_group"),
    make_router_sample(tensor(5, 12), top_k=4, n_group=4).refused("for this top_k"),
]
