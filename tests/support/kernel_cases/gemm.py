"""Matrix multiplication."""

import ml_dtypes
import numpy as np

from tests.support.compiler import build_model, generate_floats
from tests.support.kernel_cases.feeds import generate_feeds

_BATCHED_SHAPES = [
    [(2, 7, 5), (2, 5, 19)],
    [(1, 1, 1), (1, 1, 1)],
    [(3, 9, 1001), (3, 1001, 70)],
    [(2, 3, 0), (2, 0, 4)],
]


def build_dense_layer_case(k, n):
    text = f"(float[m,{k}] x) => (float[m,{n}] y) {{ p = MatMul(x, w) q = Add(p, b) y = Relu(q) }}"
    runs = generate_feeds("x", *([(m, k)] for m in (0, 1, 2, 3, 5, 7, 13, 50, 301)))
    return build_model(text, w=(k, n), b=(n,)), runs


def build_int32_gemm_case():
    text = "(int32[m,k] a, int32[k,n] b) => (int32[m,n] y) { y = MatMul(a, b) }"
    rng = np.random.default_rng(0)
    runs = [
        {"a": rng.integers(-(2**31), 2**31, (m, k), np.int32), "b": rng.integers(-99, 99, (k, n), np.int32)}
        for m, k, n in [(7, 5, 19), (1, 700, 3)]
    ]
    return build_model(text), runs


def build_16_bit_weights_case(dtype, is_stored_as_float32):
    """Weights that the 16-bit float `dtype` represents exactly."""
    weights = generate_floats(517, 70).astype(dtype)
    operand = "v"
    if is_stored_as_float32:
        weights = weights.astype(np.float32)
        operand = "w"
    text = f"(float[m,517] x) => (float[] y) {{ v = Cast <to=1> (w)  y = MatMul(x, {operand}) }}"
    return build_model(text, w=weights), generate_feeds("x", *([(m, 517)] for m in (1, 13, 301)))


CASES = {
    "gemm-narrow": lambda: build_dense_layer_case(5, 3),
    "gemm-odd": lambda: build_dense_layer_case(37, 83),
    "gemm-even": lambda: build_dense_layer_case(38, 64),
    "gemm-deep": lambda: build_dense_layer_case(1013, 64),
    "gemm-of-inputs": lambda: (
        build_model("(float[b,m,k] a, float[b,k,n] c) => (float[b,m,n] y) { y = MatMul(a, c) }"),
        generate_feeds("a c", *_BATCHED_SHAPES),
    ),
    "gemm-weights-first": lambda: (
        build_model("(float[b,11,n] x) => (float[b,21,n] y) { y = MatMul(w, x) }", w=(21, 11)),
        generate_feeds("x", [(2, 11, 13)], [(1, 11, 1)]),
    ),
    "gemm-double": lambda: (
        build_model(
            "(double[m,9] x) => (double[m,13] y) { y = MatMul(x, w) }", w=generate_floats(9, 13).astype(np.float64)
        ),
        [{"x": generate_floats(11, 9).astype(np.float64)}],
    ),
    "gemm-integer": build_int32_gemm_case,
    "gemm-float16-weights": lambda: build_16_bit_weights_case(np.float16, is_stored_as_float32=False),
    "gemm-exactly-float16": lambda: build_16_bit_weights_case(np.float16, is_stored_as_float32=True),
    "gemm-exactly-bfloat16": lambda: build_16_bit_weights_case(ml_dtypes.bfloat16, is_stored_as_float32=True),
}
