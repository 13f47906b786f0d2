"""Skips a Relu or Clip before a QuantizeLinear. Requires constant bounds at which the integers saturate anyway."""

import numpy as np

from tenonrt.editing import replace_node
from tenonrt.matching import constant_of, operand, producer
from tenonrt.plugin import Node, Rewrite
from tenonrt_passes.qdq.parameters import get_quantization_params


def remove_redundant_clamp(rewrite: Rewrite, quantize: Node) -> bool:
    clamp = producer(rewrite, quantize, 0, "Relu", "Clip", private=True)
    params = get_quantization_params(quantize)
    if clamp is None or params is None:
        return False
    low = 0.0 if clamp.op_type == "Relu" else _get_bound(clamp, 1, "min", -np.inf)
    high = _get_bound(clamp, 2, "max", np.inf)
    limits = np.iinfo(params.zero_point.dtype)
    with np.errstate(all="ignore"):
        quantized_low, quantized_high = (
            np.rint(np.float32(bound) / params.scale) + params.zero_point for bound in (low, high)
        )
    if not np.all((quantized_low <= limits.min) & (quantized_high >= limits.max)):
        return False
    inputs = [clamp.inputs[0], *quantize.inputs[1:]]
    return replace_node(rewrite, quantize.source, "QuantizeLinear", inputs, **quantize.attributes)


def _get_bound(clamp: Node, index: int, attribute: str, default: float) -> float:
    """Returns NaN if the bound is not a constant scalar."""
    if operand(clamp, index) is None:
        return clamp.attributes.get(attribute, default)
    array = constant_of(clamp.inputs[index])
    return np.nan if array is None or array.size != 1 else array.item()
