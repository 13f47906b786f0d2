"""Resize and Upsample by a scale give onnxruntime's sizes, whose product is rounded to float32."""

import numpy as np
import onnxruntime
import pytest

import tenonrt
from tenonrt._shapes.guards import ShapeEnv, use_shape_env
from tenonrt.dims import Symbol, substitute
from tenonrt_ops.vision.resize_geometry import plan_axis_resizes
from tests.support.compiler import CPU, REFERENCE, build_model, create_compiled_session, generate_floats


def compute_output_size(size, scale):
    return plan_axis_resizes([size], [0], [float(scale)], None, "stretch")[0].output_size


def generate_cases(case_count):
    """Yields scales computed from the size, and decimal scales with sizes whose product is nearly an integer."""
    generator = np.random.default_rng(0)
    for _ in range(case_count):
        size = int(2 ** generator.uniform(0, 16))
        yield size, np.float32(generator.integers(1, 4000) / size)
        yield 100 * (size // 10 + 1), np.float32(generator.integers(1, 400) / 100)


def test_static_and_symbolic_sizes_equal_truncated_float32_product():
    symbol = Symbol("side")
    for size, scale in generate_cases(1500):
        with use_shape_env(ShapeEnv({symbol: size})):
            formula = compute_output_size(symbol, scale)
        expected = int(scale * np.float32(size))
        assert (compute_output_size(size, scale), substitute(formula, {symbol: size})) == (expected, expected), (
            size,
            scale,
        )


@pytest.mark.parametrize("provider", [CPU, REFERENCE])
@pytest.mark.parametrize(
    ("node", "opset"), [('Resize(x, "", scales)', 19), ("Resize(x, scales)", 10), ("Upsample(x, scales)", 9)]
)
def test_runtime_scale_matches_onnxruntime_shape(node, opset, provider):
    model = build_model(f"(float[1,1,1,n] x, float[4] scales) => (float[] y) {{ y = {node} }}", opset)
    session = tenonrt.InferenceSession(model, providers=[provider])
    oracle = onnxruntime.InferenceSession(model)
    for size in range(1025, 1125):
        feeds = {
            "x": generate_floats(1, 1, 1, size),
            "scales": np.float32([1, 1, 1, (2000 if opset == 9 else 224) / size]),
        }
        assert session.run(None, feeds)[0].shape == oracle.run(None, feeds)[0].shape


@pytest.mark.parametrize("scale", [224 / 1031, 0.7, 0.9, 1.3, 1 / 3, 1.5])
def test_constant_scale_matches_onnxruntime_at_every_size(scale):
    text = '(float[1,1,1,n] x) => (float[] y) { y = Resize<mode="linear">(x, "", scales) }'
    model = build_model(text, 19, scales=np.float32([1, 1, 1, scale]))
    session = create_compiled_session(model)
    oracle = onnxruntime.InferenceSession(model)
    for size in [*range(10, 700, 10), 1031, 2062, 3093, 5000]:
        feeds = {"x": np.linspace(0, 1, size, dtype=np.float32).reshape(1, 1, 1, size)}
        np.testing.assert_allclose(session.run(None, feeds)[0], oracle.run(None, feeds)[0], atol=1e-5)
