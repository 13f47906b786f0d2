"""The scale and zero point of a QuantizeLinear or DequantizeLinear."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt.matching import constant_of, operand
from tenonrt.plugin import Node

INT8_DTYPES = (np.int8, np.uint8)
# Within this range, a product or ratio of three scales stays a normal float32, and a round trip is exact.
_MIN_SCALE = 1e-12
_MAX_SCALE = 1e12


class QuantizationParams(NamedTuple):
    """For per-tensor quantization, `axis` is None, and `scale` and `zero_point` are 0-d."""

    scale: NDArray[np.float32]
    zero_point: NDArray[Any]
    axis: int | None

    def matches(self, other: QuantizationParams) -> bool:
        has_equal_values = np.array_equal(self.scale, other.scale) and np.array_equal(self.zero_point, other.zero_point)
        return has_equal_values and (self.axis, self.zero_point.dtype) == (other.axis, other.zero_point.dtype)


def get_quantization_params(node: Node | None, dtypes: tuple[type, ...] = INT8_DTYPES) -> QuantizationParams | None:
    """None unless `node` converts between float32 and one of `dtypes`, with constant parameters and no blocks."""
    if node is None:
        return None
    x = node.input_types[0]
    y = node.output_types[0]
    if x is None or y is None:
        return None
    float_dtype, integer_dtype = (x.dtype, y.dtype) if node.op_type == "QuantizeLinear" else (y.dtype, x.dtype)
    scale = constant_of(node.inputs[1])
    if scale is None or float_dtype != np.float32 or scale.dtype != float_dtype or integer_dtype not in dtypes:
        return None
    zero_point = np.zeros(scale.shape, integer_dtype) if operand(node, 2) is None else constant_of(node.inputs[2])
    if zero_point is None or zero_point.size != scale.size:
        return None
    if node.attributes.get("block_size") or node.attributes.get("precision"):
        return None
    if not np.all((scale >= _MIN_SCALE) & (scale <= _MAX_SCALE)):
        return None
    if scale.size == 1:
        return QuantizationParams(scale.reshape(()), zero_point.reshape(()), None)
    return QuantizationParams(scale, zero_point, node.attributes["axis"] % x.ndim)
