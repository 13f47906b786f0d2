"""The CPU provider uses less precision than float32 only on request, and within the documented error."""

import ml_dtypes
import numpy as np
import pytest

import tenonrt
from tests.support.compiler import build_model, create_compiled_session, generate_floats
from tests.support.kernel_cases.quantized import build_block_quantized_case

X = generate_floats(23, 302)
W = generate_floats(302, 130)
MATMUL = build_model("(float[m,302] x) => (float[] y) { y = MatMul(x, w) }", w=W)


def round_to_bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


@pytest.mark.parametrize(
    ("unit", "precision", "expected"),
    [
        ("avx512+bf16", "float32", X.astype(np.float64) @ W),
        ("avx512+bf16", "bfloat16", round_to_bfloat16(X) @ round_to_bfloat16(W)),
        ("neon+bf16", "bfloat16", round_to_bfloat16(X) @ round_to_bfloat16(W)),
        ("avx2", "bfloat16", X @ round_to_bfloat16(W)),
    ],
)
def test_bfloat16_rounds_the_weights_and_with_its_instruction_the_other_operand(unit, precision, expected, guard_pages):
    (result,) = create_compiled_session(MATMUL, unit, product_precision=precision).run(None, {"x": guard_pages(X)})
    np.testing.assert_allclose(result, expected, atol=2e-5)


def test_an_odd_k_is_rounded_the_same_way():
    source = build_model("(float[m,301] x) => (float[] y) { y = MatMul(x, w) }", w=W[:301])
    (result,) = create_compiled_session(source, "avx512+bf16", product_precision="bfloat16").run(
        None, {"x": X[:, :301]}
    )
    np.testing.assert_allclose(result, round_to_bfloat16(X[:, :301]) @ round_to_bfloat16(W[:301]), atol=2e-5)


def test_an_unknown_precision_is_rejected():
    with pytest.raises(tenonrt.errors.InvalidArgument, match=r"product_precision must be one of .* not 'half'"):
        create_compiled_session(MATMUL, product_precision="half")


@pytest.mark.parametrize(("level", "min_error", "max_error"), [(0, 0, 1e-6), (1, 0, 1e-6), (4, 1e-4, 6e-3)])
def test_only_accuracy_level_4_quantizes_activations_to_int8(level, min_error, max_error):
    source, _ = build_block_quantized_case(4, 32, 992, has_zero_points=True, accuracy_level=level)
    feeds = {"x": generate_floats(9, 992)}
    (result,) = create_compiled_session(source, "avx2").run(None, feeds)
    (exact,) = tenonrt.InferenceSession(source, providers=["ReferenceExecutionProvider"]).run(None, feeds)
    assert min_error <= np.linalg.norm(result - exact) / np.linalg.norm(exact) < max_error


@pytest.mark.parametrize(("live_weight", "expected"), [(1.0, 0), (0.0, 2.0**-30)])
def test_a_denormal_weight_is_zero_only_beside_much_larger_ones(live_weight, expected):
    weights = np.full((4, 20), 2.0**-130, np.float32)
    weights[0] = live_weight
    source = build_model("(float[m,4] x) => (float[] y) { y = MatMul(x, w) }", w=weights)
    (y,) = create_compiled_session(source).run(None, {"x": np.float32([[0, 2.0**100, 0, 0]])})
    np.testing.assert_array_equal(y, np.full((1, 20), expected, np.float32))
    assert np.float32(2.0**-130) * np.float32(2) > 0  # The thread's mode is restored.


@pytest.mark.parametrize("column_count", [16, 32, 48, 64])
def test_exp_is_accurate_in_an_epilogue_of_each_tile_width(column_count):
    weights = W[:5, :column_count]
    source = build_model("(float[m,5] x) => (float[] y) { p = MatMul(x, w) y = Exp(p) }", w=weights)
    (y,) = create_compiled_session(source, "avx512").run(None, {"x": X[:, :5]})
    np.testing.assert_allclose(y, np.exp(X[:, :5].astype(np.float64) @ weights), rtol=2e-6)
