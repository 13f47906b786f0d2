"""Elementwise operations, reductions, scans, gathers and scatters."""

import numpy as np

from tests.support.compiler import build_model, generate_floats
from tests.support.kernel_cases.feeds import build_single_input_case, generate_feeds


def build_gather_case(axis):
    text = f"(float[a,b] x, int64[n] at) => (float[] y) {{ g = Gather <axis={axis}> (x, at)  y = Neg(g) }}"
    counts = (0, 1, 9, 35)
    return build_model(text), [{"x": generate_floats(6, 21), "at": np.arange(count) * 5 % 12 - 6} for count in counts]


def build_top_k_case(count, axis, largest):
    text = f"""(float[a,b] x) => (float[] y, int64[] at) <int64[1] k = {{{count}}}> {{
        y, at = TopK <axis={axis}, largest={largest}> (x, k) }}"""
    values = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, *range(-20, 20)])
    shapes = [(count, count), (99, 101), (0, 40) if axis else (40, 0)]
    return build_model(text), [{"x": np.random.default_rng(0).choice(values, shape)} for shape in shapes]


def build_scatter_case(reduction):
    text = f"""(float[5,b] x, int64[n,1] at, float[n,b] u) => (float[] y) {{
        y = ScatterND <reduction="{reduction}"> (x, at, u) }}"""
    sizes = [(9, 2061), (1, 1), (0, 3), (2, 0)]
    return build_model(text), [
        {"x": generate_floats(5, b), "at": np.arange(n)[:, None] - 5, "u": generate_floats(n, b)} for n, b in sizes
    ]


def build_quantized_activation_case(dtype):
    """Each run of 256 elements or more has every code."""
    name = np.dtype(dtype).name
    text = f"""({name}[n] x, float scale) => ({name}[] y) <{name} zero = {{3}}, float step = {{0.0091}}> {{
        d = DequantizeLinear(x, scale, zero)  t = Tanh(d)  y = QuantizeLinear(t, step, zero) }}"""
    scale = np.array(0.0137, np.float32)
    return build_model(text), [{"x": (np.arange(n) * 7).astype(dtype), "scale": scale} for n in (0, 1, 300, 40_003)]


_EDGE_SHAPES = [(2, 3, 37), (1, 1, 1), (3, 70, 2), (0, 2, 2), (2, 0, 5), (2, 3, 0), (1, 2, 9001)]


CASES = {
    "elementwise": lambda: build_single_input_case(
        "{ e = Erf(x)  t = Tanh(x)  m = Mul(e, t)  y = Sigmoid(m) }", *_EDGE_SHAPES
    ),
    "16-bit-floats": lambda: build_single_input_case(
        "{ h = Cast <to=10> (x) t = Transpose(h) b = Cast <to=16> (t) y = Cast <to=1> (b) }", *_EDGE_SHAPES
    ),
    "transpose": lambda: build_single_input_case("{ y = Transpose <perm=[2,0,1]> (x) }", (3, 47, 9), *_EDGE_SHAPES),
    "transpose-with-epilogue": lambda: build_single_input_case(
        "{ t = Transpose <perm=[0,2,1]> (x)  y = Sigmoid(t) }", (2, 41, 139), *_EDGE_SHAPES
    ),
    "softmax-last": lambda: build_single_input_case("{ y = Softmax(x) }", *_EDGE_SHAPES),
    "softmax-of-many-axes": lambda: build_single_input_case(
        "{ t = Transpose <perm=[2,1,0,3]> (x)  y = Softmax(t) }", (2, 3, 4, 37), declared="a,b,c,d"
    ),
    "softmax-middle": lambda: build_single_input_case("{ y = Softmax <axis=1> (x) }", *_EDGE_SHAPES),
    "sum-of-all": lambda: build_single_input_case("{ a = Abs(x)  y = ReduceSum <keepdims=0> (a) }", *_EDGE_SHAPES),
    "max-of-outer": lambda: build_single_input_case(
        "<int64[2] axes = {0, 2}> { y = ReduceMax(x, axes) }", *_EDGE_SHAPES
    ),
    "concat-slice": lambda: build_single_input_case(
        "<int64[1] s = {-2}, int64[1] e = {-99999}, int64[1] a = {2}, int64[1] by = {-3}>"
        "{ r = Slice(x, s, e, a, by)  n = Neg(x)  y = Concat <axis=2> (r, n, r) }",
        *_EDGE_SHAPES,
    ),
    "layer-norm": lambda: (
        build_model("(float[n,45] x) => (float[n,45] y) { y = LayerNormalization(x, s, b) }", s=(45,), b=(45,)),
        generate_feeds("x", [(0, 45)], [(1, 45)], [(131, 45)]),
    ),
    "log-softmax-of-short-rows": lambda: build_single_input_case(
        "{ y = LogSoftmax(x) }", (0, 37), (1, 37), (16, 37), (211, 37), declared="n,37"
    ),
    "softmax-of-short-rows": lambda: build_single_input_case(
        "{ t = Transpose <perm=[1,0,2]> (x)  y = Softmax(t) }", (3, 2, 48), (19, 70, 48), declared="a,b,48"
    ),
    "byte-vectors": lambda: build_single_input_case(
        "<float zero = {0}, int64[3] rows = {1, 0, 1}> { m = Greater(x, zero)  g = Gather(m, rows)  y = Not(g) }",
        (2, 1101),
        declared="n,1101",
    ),
    "padded-output": lambda: build_single_input_case(
        "<int64[8] pads = {0, 0, 1, 2, 0, 0, 3, 1}, float fill = {7}> { e = Exp(x)  y = Pad(e, pads, fill) }",
        *((batch_size, 17, 9, 21) for batch_size in (0, 1, 3)),
        declared="n,17,9,21",
    ),
    "column-sums": lambda: build_single_input_case(
        "<int64[1] axes = {0}> { y = ReduceSum(x, axes) }", (700, 150), (0, 150), declared="n,150"
    ),
    "softmax-down-columns": lambda: build_single_input_case(
        "{ y = Softmax <axis=1> (x) }", (2, 1000, 99), declared="n,1000,99"
    ),
    "cumsum": lambda: build_single_input_case("<int64 axis = {1}> { y = CumSum <reverse=1> (x, axis) }", *_EDGE_SHAPES),
    "cumsum-of-column-blocks": lambda: build_single_input_case(
        "<int64 axis = {1}> { y = CumSum <exclusive=1> (x, axis) }", (2, 5, 531), (1, 1, 531), declared="a,b,531"
    ),
    "uint8-lookup": lambda: build_quantized_activation_case(np.uint8),
    "int8-lookup": lambda: build_quantized_activation_case(np.int8),
    "top-k": lambda: build_top_k_case(3, -1, 1),
    "top-k-many": lambda: build_top_k_case(37, 0, 0),
    "scatter": lambda: build_scatter_case("none"),
    "scatter-sums": lambda: build_scatter_case("add"),
    "gather-rows": lambda: build_gather_case(0),
    "gather-columns": lambda: build_gather_case(1),
}
