"""Branches, loops and recurrent layers."""

import numpy as np

from tests.support.compiler import build_model, generate_floats
from tests.support.kernel_cases.feeds import generate_feeds


def build_recurrent_case(op_type, gate_count, attributes):
    text = f"""(float[t,n,5] x, int32[n] lengths) => (float[] y, float[] h) {{
        y, h = {op_type} <hidden_size=19, direction="bidirectional"{attributes}> (x, w, r, b, lengths) }}"""
    source = build_model(
        text, w=(2, gate_count * 19, 5), r=generate_floats(2, gate_count * 19, 19) / 4, b=(2, gate_count * 38)
    )
    sizes = [(7, [7, 0, 3]), (1, [1]), (0, [0, 0]), (2, [])]
    return source, [
        {"x": generate_floats(t, len(lengths), 5), "lengths": np.array(lengths, np.int32)} for t, lengths in sizes
    ]


def build_if_case():
    """Each branch has an index that is out of range whenever the other is taken."""
    text = """(float[n,5] x, bool c, int64 at, int64 back) => (float[] y, float[] k) { e = Exp(x)  p, k = If (c) <
        then_branch = t () => (float[] a, float[] one) <float one = {1}> { g = Gather <axis=1> (x, at)
            s = ReduceSum <keepdims=0> (g)  m = MatMul(e, w)  a = Add(m, s) },
        else_branch = f () => (float[] b, float[] two) <float two = {2}> { h = Gather <axis=1> (x, back)
            u = ReduceSum <keepdims=0> (h)  b = Mul(x, u) }>  y = Add(p, e) }"""
    input_values = [(3, True, 4, 9), (1, False, 9, -5), (0, True, 0, 0)]
    runs = [
        {"x": generate_floats(n, 5), "c": np.array(c), "at": np.array(a), "back": np.array(b)}
        for n, c, a, b in input_values
    ]
    return build_model(text, w=(5, 5)), runs


def build_while_loop_case():
    """The loop-carried values swap, the condition and the trip count depend on data, and the body has an If."""
    text = """(float[n,5] x, int64 most, float limit) => (float[] y, float[] z) {
        e = Exp(x)  size = ReduceMax <keepdims=0> (e)
        start = Less(size, limit)
        y, z = Loop (most, start, x, e) <body = b (int64 i, bool on, float[] p, float[] q)
            => (bool again, float[] r, float[] s) {
            f = Cast <to=1> (i)  m = MatMul(q, w)  t = Tanh(m)  u = Add(t, f)  small = Less(f, size)
            r = If (small) <then_branch = t () => (float[] a) { a = Add(u, e) },
                else_branch = f () => (float[] d) { d = Softmax(p) }>
            s = Identity(p)  peak = ReduceMax <keepdims=0> (u)  again = Less(peak, limit) }> }"""
    input_values = [(3, 99, 7.5), (2, 3, 99), (1, 0, 99), (1, -1, 99), (2, 99, 0), (0, 2, 1)]
    runs = [
        {"x": generate_floats(n, 5), "most": np.array(most), "limit": np.array(c, np.float32)}
        for n, most, c in input_values
    ]
    return build_model(text, w=(5, 5)), runs


def build_nested_scan_case():
    """A reverse Scan around a Loop whose trip count is a dim."""
    text = """(float[a,b,c] x) => (float[] y, float[] z, float[] v) <int64[1] axis = {1}, int64 two = {2}> {
        first = ReduceSum <keepdims=0> (x, axis)  shape = Shape(x)  c = Gather(shape, two)
        y, z, v = Scan (first, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[-1, 0], scan_output_directions=[1, 0],
            body = s (float[] state, float[] cut) => (float[] next, float[] out, float[] all) {
            next, all = Loop (c, , state) <body = b (int64 i, bool on, float[] p)
                => (bool again, float[] q, float[] g) {
                again = Identity(on)  g = Gather <axis=1> (cut, i)  m = Mul(p, cut)  q = Tanh(m) }>
            out = Neg(next) }> }"""
    return build_model(text), generate_feeds("x", *([shape] for shape in [(2, 3, 5), (1, 1, 1), (3, 4, 2), (0, 2, 2)]))


CASES = {
    "if": build_if_case,
    "loop": build_while_loop_case,
    "scan": build_nested_scan_case,
    "lstm": lambda: build_recurrent_case("LSTM", 4, ""),
    "gru": lambda: build_recurrent_case("GRU", 3, ", linear_before_reset=1"),
}
