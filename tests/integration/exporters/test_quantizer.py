"""onnxruntime's static quantizer, in both of its formats."""

import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

import tenonrt
from tenonrt_testing.oracles import run_onnxruntime
from tenonrt_tools import demo
from tests.benchmarks.accuracy import compute_output_errors, measure_quantized_accuracy
from tests.integration.exporters.assertions import build_feeds, parametrize_providers

GATED_BLOCK = """
<ir_version: 8, opset_import: ["": 17]>
block (float[batch, 3, height, width] x) => (float[batch, 5] y, float[batch, 5] probabilities) {
    stem = Conv<pads = [1, 1, 1, 1]>(x, stem_weights, stem_bias)
    leaky = LeakyRelu<alpha = 0.1>(stem)
    depthwise = Conv<pads = [1, 1, 1, 1], group = 8>(leaky, depthwise_weights)
    gate = Sigmoid(depthwise)
    gated = Mul(gate, leaky)
    residual = Add(gated, stem)
    both = Concat<axis = 1>(residual, leaky)
    pooled = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(both)
    positive = Relu(pooled)
    means = GlobalAveragePool(positive)
    features = Flatten(means)
    y = MatMul(features, head_weights)
    probabilities = Softmax(y)
}
"""
SCHEMES = {
    "signed": {"activation_type": QuantType.QInt8},
    "unsigned": {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
    # On full-range weights of this kind, the oracle saturates unless the processor has VNNI.
    "mixed_per_channel": {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True},
}


def load_digits_model():
    with np.load(demo.HELD_OUT_PATH) as held_out:
        images = demo.to_images(held_out["pixels"])
    return demo.MODEL_PATH.read_bytes(), [[images], [images[:1]]]


def build_gated_block():
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(GATED_BLOCK)
    shapes = {"stem_weights": (8, 3, 3, 3), "stem_bias": 8, "depthwise_weights": (8, 1, 3, 3), "head_weights": (16, 5)}
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(0.3 * rng.standard_normal(shape, np.float32), name))
    sizes = [(20, 3, 9, 12), (1, 3, 4, 5)]
    return model.SerializeToString(), [[rng.standard_normal(size, np.float32)] for size in sizes]


def get_float_model(name):
    if name == "digits":
        return load_digits_model()
    if name == "gated_block":
        return build_gated_block()
    # Imported late, because that module skips the test if PyTorch is not installed.
    from tests.integration.exporters.test_pytorch import export_architecture

    model, cases = export_architecture(name, "torchscript")
    return model, [inputs for inputs, _ in cases]


def run_all(session, feeds_list):
    return [session.run(None, feeds) for feeds in feeds_list]


@functools.cache
def quantize_model(name, quant_format, scheme):
    """Returns the quantized model, its feeds, and onnxruntime's outputs for it and for the float model."""
    model, inputs = get_float_model(name)
    unquantized = onnxruntime.InferenceSession(model)
    feeds_list = [build_feeds(unquantized, values) for values in inputs]
    reader = SimpleNamespace(get_next=functools.partial(next, iter(feeds_list), None))
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "float.onnx")
        target = Path(directory, "quantized.onnx")
        source.write_bytes(model)
        quantize_static(source, target, reader, QuantFormat[quant_format], **SCHEMES[scheme])
        model = target.read_bytes()
    oracle = [run_onnxruntime(onnx.load_from_string(model), feeds) for feeds in feeds_list]
    return model, feeds_list, oracle, run_all(unquantized, feeds_list)


@parametrize_providers
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("quant_format", ["QDQ", "QOperator"])
@pytest.mark.parametrize(
    "name",
    ["digits", "gated_block", *(pytest.param(name, marks=pytest.mark.full) for name in ["resnet", "unet", "vit"])],
)
def test_quantized_model_matches_onnxruntime(name, quant_format, scheme, provider):
    model, feeds_list, oracle, unquantized = quantize_model(name, quant_format, scheme)
    actual = run_all(tenonrt.InferenceSession(model, providers=[provider]), feeds_list)
    assert measure_quantized_accuracy(actual, oracle, unquantized).error_ratio < 1
    # A runtime that skipped the rounding would pass the first check, but not this one.
    assert np.all(np.less(compute_output_errors(actual, oracle), compute_output_errors(actual, unquantized)))
