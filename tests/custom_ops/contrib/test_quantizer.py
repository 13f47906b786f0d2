"""A small network, quantized by onnxruntime's static quantizer."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import tenonrt

NETWORK = """
<ir_version: 10, opset_import: ["" : 17]>
network (float[N, 3, 8, 8] x, bool[4, 1, 1] mask) => (float[N, 5] logits, float[N, 5] probabilities) {
    features = Conv<pads = [1, 1, 1, 1]>(x, filters, offsets)
    leaky = LeakyRelu<alpha = 0.1>(features)
    gate = Sigmoid(features)
    gated = Mul(leaky, gate)
    summed = Add(gated, features)
    chosen = Where(mask, summed, leaky)
    joined = Concat<axis = 1>(chosen, gate)
    pooled = AveragePool<kernel_shape = [3, 3], strides = [2, 2]>(joined)
    means = GlobalAveragePool(pooled)
    flat = Flatten(means)
    logits = Gemm<transB = 1>(flat, weights, bias)
    probabilities = Softmax(logits)
}
"""
SHAPES = {"filters": (4, 3, 3, 3), "offsets": (4,), "weights": (5, 8), "bias": (5,)}
QLINEAR = "LeakyRelu Sigmoid Mul Add Where Concat AveragePool GlobalAveragePool Softmax".split()
FORMATS = {
    "QOperator": ({}, {"QGemm", *(f"QLinear{name}" for name in QLINEAR)}),
    "QDQ": ({"UseQDQContribOps": True}, {"QuantizeLinear", "DequantizeLinear"}),
}


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = iter([feeds])

    def get_next(self):
        return next(self.batches, None)


def run_onnxruntime(path, feeds, activations):
    """Without VNNI, its uint8 by int8 kernels saturate. The config entry that prevents that needs optimizations."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(activations == "QUInt8")))
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(path, options).run(None, feeds)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", ["QUInt8", "QInt8"])
@pytest.mark.parametrize("quant_format", FORMATS)
def test_agrees_with_onnxruntime(quant_format, activations, per_channel, tmp_path):
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(NETWORK)
    for name, shape in SHAPES.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 2, name))
    feeds = {"x": rng.standard_normal((16, 3, 8, 8), np.float32), "mask": np.arange(4).reshape(4, 1, 1) < 2}
    options, expected_op_types = FORMATS[quant_format]
    path = tmp_path / "quantized.onnx"
    quantization.quantize_static(
        model,
        path,
        CalibrationReader(feeds),
        quantization.QuantFormat[quant_format],
        per_channel=per_channel,
        activation_type=quantization.QuantType[activations],
        extra_options=options | {"ForceQuantizeNoInputCheck": True},
    )
    quantized = onnx.load(path)
    assert {node.op_type for node in quantized.graph.node if node.domain == "com.microsoft"} == expected_op_types

    # A tie may round either way, so a few results may be one step off. A step is a 255th of the range.
    outputs = tenonrt.InferenceSession(path).run(None, feeds)
    for actual, expected in zip(outputs, run_onnxruntime(path, feeds, activations), strict=True):
        step = (max(expected.max(), 0) - min(expected.min(), 0)) / 255
        assert np.abs(actual - expected).max() <= max(step, 1 / 255) * 1.05
        assert np.isclose(actual, expected).mean() > 0.9
