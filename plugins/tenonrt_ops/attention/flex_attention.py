"""FlexAttention, whose subgraphs `score_mod` and `prob_mod` modify the scores and the probabilities."""

from __future__ import annotations

import numpy as np

from tenonrt.plugin import Array, DType, InvalidArgument, Namespace, Subgraph, TensorType, operator, require_shape
from tenonrt_ops.attention.heads import repeat_heads
from tenonrt_ops.attention.scaled_dot_product import compute_scaled_scores, validate_qkv_shapes
from tenonrt_ops.dtypes import get_float_dtype
from tenonrt_ops.nn.normalization import compute_softmax


def _get_compute_dtype(dtype: DType) -> DType:
    return dtype if dtype == np.float64 else np.dtype(np.float32)


def _get_softmax_dtype(dtype: DType, softmax_precision: int | None) -> DType:
    """Returns the dtype of the tensors that `score_mod` and `prob_mod` receive."""
    return get_float_dtype("softmax_precision", softmax_precision) if softmax_precision else _get_compute_dtype(dtype)


def _validate_modifier_outputs(outputs: list[Array], scores: TensorType, name: str) -> None:
    if len(outputs) != 1 or (outputs[0] is not None and getattr(outputs[0], "dtype", object) != scores.dtype):
        raise InvalidArgument(f"{name} must give one tensor, of type {scores}")
    require_shape(outputs[0], scores.shape, f"the result of {name}")


def infer_flex_attention_shape(
    q: TensorType,
    k: TensorType,
    v: TensorType,
    *,
    softmax_precision: int | None,
    score_mod: Subgraph | None,
    prob_mod: Subgraph | None,
) -> TensorType:
    q_shape, k_shape, v_shape = validate_qkv_shapes(q, k, v)
    scores = TensorType(_get_softmax_dtype(q.dtype, softmax_precision), [*q_shape[:3], k_shape[2]])
    for name, modifier in (("score_mod", score_mod), ("prob_mod", prob_mod)):
        if modifier is not None:
            _validate_modifier_outputs(modifier.infer(scores), scores, name)
    return TensorType(q.dtype, [*q_shape[:3], v_shape[3]])


def _apply_modifier(xp: Namespace, x: Array, precision: DType, modifier: Subgraph | None, name: str) -> Array:
    x = xp.cast(x, precision)
    if modifier is not None:
        outputs = modifier(x)
        _validate_modifier_outputs(outputs, TensorType(precision, x.shape), name)
        x = outputs[0]
    return xp.cast(x, _get_compute_dtype(precision))


# For an operator with subgraphs, the core leaves validation and casts to the function.
@operator("FlexAttention", domain="ai.onnx.preview", shape=infer_flex_attention_shape, arithmetic=False)
def flex_attention(
    xp: Namespace,
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None,
    softmax_precision: int | None,
    score_mod: Subgraph | None,
    prob_mod: Subgraph | None,
) -> Array:
    validate_qkv_shapes(q, k, v)
    compute_dtype = _get_compute_dtype(q.dtype)
    precision = _get_softmax_dtype(q.dtype, softmax_precision)
    scores = compute_scaled_scores(xp, xp.cast(q, compute_dtype), xp.cast(k, compute_dtype), scale)
    probabilities = compute_softmax(xp, _apply_modifier(xp, scores, precision, score_mod, "score_mod"), [3])
    probabilities = _apply_modifier(xp, probabilities, precision, prob_mod, "prob_mod")
    return xp.cast(xp.matmul(probabilities, repeat_heads(xp, xp.cast(v, probabilities.dtype), q.shape[1])), q.dtype)
