"""Fuses a Conv, MatMul or Gemm between DequantizeLinear and QuantizeLinear into integer operators.

Requires a layer output with no other use, 8-bit operands, per-tensor scales for the input and the output, per-tensor or
per-output-channel scales for the weights, a constant int32 bias at the product of the two scales, and an accumulator
that provably fits int32. Signed inputs need signed weights, since onnxruntime has no other kernel. Integer accumulation
is exact, so a result may differ by one quantization step from that of the float operators.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tenonrt.editing import add_constant, add_node, replace_node
from tenonrt.matching import constant_of, operand, producer
from tenonrt.plugin import Node, Rewrite
from tenonrt_passes.qdq.parameters import INT8_DTYPES, QuantizationParams, get_quantization_params

_MAX_PRODUCT = 255 * 255


class _Operand(NamedTuple):
    quantized: ir.Value | None
    params: QuantizationParams


def fuse_qdq_group(rewrite: Rewrite, quantize: Node) -> bool:
    layer = producer(rewrite, quantize, 0, "Conv", "MatMul", "Gemm", private=True)
    output_params = get_quantization_params(quantize)
    if layer is None or output_params is None or output_params.axis is not None:
        return False
    x = _match_operand(rewrite, layer, 0)
    w = _match_operand(rewrite, layer, 1)
    bias = _match_operand(rewrite, layer, 2, (np.int32,))
    if x is None or w is None or (bias is None and operand(layer, 2) is not None):
        return False
    input_dtype = x.params.zero_point.dtype
    if input_dtype != output_params.zero_point.dtype or (
        input_dtype == np.int8 and w.params.zero_point.dtype == np.uint8
    ):
        return False
    if x.params.axis is not None or not _can_accumulate_in_int32(layer, x, w, bias):
        return False
    if layer.op_type == "Gemm":
        return _fuse_gemm(rewrite, layer, x, w, bias)
    inputs = [x.quantized, *_add_params(rewrite, layer, x.params), w.quantized, *_add_params(rewrite, layer, w.params)]
    inputs += _add_params(rewrite, layer, output_params)
    if bias is not None:
        inputs.append(bias.quantized)
    quantize.source.name = layer.source.name
    return replace_node(rewrite, quantize.source, f"QLinear{layer.op_type}", inputs, **layer.attributes)


def _match_operand(
    rewrite: Rewrite, layer: Node, index: int, dtypes: tuple[type, ...] = INT8_DTYPES
) -> _Operand | None:
    dequantize = producer(rewrite, layer, index, "DequantizeLinear")
    params = get_quantization_params(dequantize, dtypes)
    return None if dequantize is None or params is None else _Operand(dequantize.inputs[0], params)


def _can_accumulate_in_int32(layer: Node, x: _Operand, w: _Operand, bias: _Operand | None) -> bool:
    """Whether all terms of each output element, with its bias, share one scale, and their sum cannot overflow."""
    weights = layer.input_types[1]
    if weights is None or weights.ndim < 2:
        return False
    if layer.op_type == "Conv" or layer.attributes.get("transB"):
        channel_axis = 0
        reduction_size = math.prod(weights.shape[1:])
        supports_per_channel = True
    else:
        channel_axis = weights.ndim - 1
        reduction_size = weights.shape[-2]
        supports_per_channel = weights.ndim == 2
    if w.params.axis is not None and not (supports_per_channel and w.params.axis == channel_axis):
        return False
    if not isinstance(reduction_size, int):
        return False
    max_sum = reduction_size * _MAX_PRODUCT
    if bias is None:
        return max_sum < 2**31
    bias_values = constant_of(bias.quantized)
    if bias_values is None or bias_values.shape != (weights.shape[channel_axis],) or bias.params.zero_point.any():
        return False
    max_bias = int(np.abs(bias_values.astype(np.int64)).max(initial=0))
    has_accumulator_scale = np.allclose(bias.params.scale, x.params.scale * w.params.scale, rtol=1e-6, atol=0)
    return has_accumulator_scale and max_sum + max_bias < 2**31


def _add_params(rewrite: Rewrite, layer: Node, params: QuantizationParams) -> list[ir.Value]:
    """Adds the scale and the zero point to the graph as constants."""
    name = layer.outputs[0].name
    return [
        add_constant(rewrite, layer.source.graph, params.scale, f"{name}_scale"),
        add_constant(rewrite, layer.source.graph, params.zero_point, f"{name}_zero"),
    ]


def _fuse_gemm(rewrite: Rewrite, gemm: Node, x: _Operand, w: _Operand, bias: _Operand | None) -> bool:
    """The standard has no QLinearGemm, so the accumulator is scaled to floats for the QuantizeLinear, which remains."""
    source = gemm.source
    attributes = gemm.attributes
    name = gemm.outputs[0].name
    if attributes["transA"] or attributes["alpha"] != 1 or attributes["beta"] != 1:
        return False
    weights = add_node(rewrite, source, "Transpose", [w.quantized]) if attributes["transB"] else w.quantized
    zero_points = [
        add_constant(rewrite, source.graph, params.zero_point, f"{name}_zero") for params in (x.params, w.params)
    ]
    accumulator = add_node(rewrite, source, "MatMulInteger", [x.quantized, weights, *zero_points])
    if bias is not None:
        accumulator = add_node(rewrite, source, "Add", [accumulator, bias.quantized])
    scale = add_constant(rewrite, source.graph, np.asarray(x.params.scale * w.params.scale), f"{name}_scale")
    float_accumulator = add_node(rewrite, source, "Cast", [accumulator], to=ir.DataType.FLOAT)
    return replace_node(rewrite, source, "Mul", [float_accumulator, scale])
