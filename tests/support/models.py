"""Small models in ONNX's text syntax, and a provider that records its partitions."""

import numpy as np
import onnx
import onnxruntime

import tenonrt
from tenonrt.plugin import HOST, Claim, ProviderFactory
from tenonrt_reference import ReferenceProvider
from tests.support.compiler import REFERENCE


def parse_model(text, opset=21, ir_version=10, **tensors):
    """`text` is a graph, and then any functions. Each keyword adds an initializer."""
    imports = f'"": {opset}, "local": 1, "ai.onnx.ml": 3'
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in tensors.items())
    return model


def format_function(text, opset=21, header=""):
    return f'<domain: "local", {header} opset_import: ["": {opset}, "local": 1]> {text}'


def create_session(model, providers=(REFERENCE,), settings=None, **keywords):
    model = parse_model(model) if isinstance(model, str) else model
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return tenonrt.InferenceSession(source, settings, list(providers), **keywords)


def create_onnxruntime_session(model):
    model = parse_model(model) if isinstance(model, str) else model
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def generate_normal_floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def to_int64(value):
    return np.array(value, np.int64)


def assert_same(actual, expected):
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic) and expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def assert_matches_onnxruntime(model, *feeds, providers=("CPUExecutionProvider",), settings=None):
    session = create_session(model, providers, settings)
    oracle = create_onnxruntime_session(model)
    for feed in feeds:
        assert_same(session.run(None, feed), oracle.run(None, feed))


class RecordingProvider(ReferenceProvider):
    """Claims like a compiling provider: only the named operators, if any are, and only with all their types known."""

    def __init__(self, *op_types, device=HOST):
        self.op_types = op_types
        self.device = device
        self.partitions = []

    def claim(self, node):
        if node.operator is None or node.bodies or not node.typed or None in node.output_types:
            return Claim("it needs a definition and the types of all its tensors")
        return Claim() if node.op_type in (self.op_types or [node.op_type]) else Claim("it is not on the list")

    def compile(self, part):
        self.partitions.append(part)
        return super().compile(part)

    @property
    def compiled_op_types(self):
        return [[node.op_type for node in part.nodes] for part in self.partitions]

    def build_factory(self, name):
        return ProviderFactory(name, lambda settings: self)
