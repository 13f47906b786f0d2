"""Removes a DequantizeLinear and a QuantizeLinear that cancel, even around an operator that only selects elements.

Requires equal quantization parameters. Around an operator they must be per-tensor, and its output has no other use.
"""

from tenonrt.editing import bypass, replace_node
from tenonrt.matching import producer
from tenonrt.plugin import Node, Rewrite
from tenonrt_passes.qdq.parameters import get_quantization_params

_SELECTORS = {"Gather": 1, "MaxPool": 12, "Slice": 1}
"""The first opset in which each operator accepts 8-bit integers."""


def remove_qdq_pair(rewrite: Rewrite, quantize: Node) -> bool:
    selector = producer(rewrite, quantize, 0, *_SELECTORS, private=True)
    dequantize = producer(rewrite, selector or quantize, 0, "DequantizeLinear")
    input_params = get_quantization_params(dequantize)
    output_params = get_quantization_params(quantize)
    if dequantize is None or input_params is None or output_params is None or not input_params.matches(output_params):
        return False
    if selector is None:
        return bypass(rewrite, quantize.source, dequantize.inputs[0])
    if output_params.axis is not None or len(selector.outputs) > 1 or selector.version < _SELECTORS[selector.op_type]:
        return False
    inputs = [dequantize.inputs[0], *selector.inputs[1:]]
    return replace_node(rewrite, quantize.source, selector.op_type, inputs, **selector.attributes)
