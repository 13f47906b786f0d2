"""Folds a BatchNormalization into the weights and bias of the Conv, ConvTranspose or Gemm before it.

Requires inference mode, constant operands with one element for each channel, a layer output with no other use, weights
that are unshared or small, and finite folded weights. The weights must be float32 or float64: rounding folded weights
to a 16-bit float would lose precision that the two nodes keep.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenonrt.editing import add_constant, replace_node
from tenonrt.matching import constant_of, is_private, operand, producer
from tenonrt.plugin import Node, Rewrite
from tenonrt_passes.constant_folding import MAX_GROWTH

_FIRST_OPSET_WITHOUT_IS_TEST = 7


def fold_batch_norm(rewrite: Rewrite, norm: Node) -> bool:
    layer = producer(rewrite, norm, 0, "Conv", "ConvTranspose", "Gemm", private=True)
    if layer is None:
        return False
    affine = _compute_affine_transform(norm)
    if affine is None:
        return False
    weights = constant_of(layer.inputs[1])
    bias = np.zeros(()) if operand(layer, 2) is None else constant_of(layer.inputs[2])
    if weights is None or bias is None or weights.dtype not in (np.float32, np.float64):
        return False
    if weights.nbytes > MAX_GROWTH and not is_private(layer.inputs[1]):
        return False
    factor, shift = affine
    with np.errstate(all="ignore"):
        folded_weights = _scale_weights(layer, weights, factor)
        folded_bias = (bias * layer.attributes.get("beta", 1.0) * factor + shift).astype(weights.dtype)
    if not (np.isfinite(folded_weights).all() and np.isfinite(folded_bias).all()):
        return False
    name = norm.outputs[0].name
    inputs = [
        layer.inputs[0],
        add_constant(rewrite, norm.source.graph, folded_weights, f"{name}_weights"),
        add_constant(rewrite, norm.source.graph, folded_bias, f"{name}_bias"),
    ]
    attributes = layer.attributes | {"beta": None}
    norm.source.name = layer.source.name
    return replace_node(rewrite, norm.source, layer.op_type, inputs, **attributes)


def _compute_affine_transform(norm: Node) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The per-channel `factor` and `shift` for which `norm` computes `x * factor + shift`, if they are constant."""
    attributes = norm.attributes
    x = norm.input_types[0]
    may_train = len(norm.outputs) > 1 or attributes.get("training_mode") or norm.version < _FIRST_OPSET_WITHOUT_IS_TEST
    if may_train or attributes.get("spatial", 1) != 1 or x is None:
        return None
    parameters = [array for array in map(constant_of, norm.inputs[1:]) if array is not None]
    if [array.shape for array in parameters] != [x.shape[1:2]] * 4:
        return None
    scale, bias, mean, variance = (array.astype(np.float64) for array in parameters)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + attributes["epsilon"])
        return factor, bias - mean * factor


def _scale_weights(layer: Node, weights: NDArray[Any], factor: NDArray[Any]) -> NDArray[Any]:
    if layer.op_type == "ConvTranspose":  # Its weights are [groups * inputs, outputs of a group, ...].
        group_count = layer.attributes["group"]
        factor = np.repeat(factor.reshape(group_count, -1), len(weights) // group_count, axis=0)
    elif layer.op_type == "Gemm" and not layer.attributes["transB"]:
        factor = factor[None]
    factor = factor.reshape(factor.shape + (1,) * (weights.ndim - factor.ndim))
    return np.multiply(weights, factor, out=np.empty_like(weights), casting="same_kind")
