"""Models with data-dependent shapes that the CPU provider compiles whole. Their feeds include empty results."""

from functools import partial
from itertools import product

import numpy as np

from tests.support.compiler import build_model, generate_floats

INT64 = np.iinfo(np.int64)


def to_int64(*values):
    return np.array(values, np.int64)


def generate_masks(*lengths):
    """For each length, a random mask, an all-false one and an all-true one."""
    for length in lengths:
        for density in (0.4, 0, 1):
            yield np.random.default_rng(length).random(length) < density


def build_masked_case(text, row_shape=(), **weights):
    """The model takes `x` and a mask `m` of its rows."""
    runs = [{"x": generate_floats(len(mask), *row_shape), "m": mask} for mask in generate_masks(131, 1, 0, 64)]
    return build_model(text, **weights), runs


def build_compress_case():
    return build_masked_case("(float[n,3] x, bool[n] m) => (float[] y) { y = Compress<axis=0>(x, m) }", [3])


def build_flat_compress_case():
    return build_masked_case("(float[n,3] x, bool[k] m) => (float[] y) { y = Compress(x, m) }", [3])


def build_non_zero_case():
    source = build_model("(float[a,b,5] x) => (int64[] y) { r = Relu(x) y = NonZero(r) }")
    tensors = [generate_floats(3, 7, 5), -np.ones((2, 1, 5), np.float32), generate_floats(2, 0, 5)]
    return source, [{"x": x} for x in tensors]


def build_dense_layer_case():
    text = """(float[n,8] x, bool[n] m) => (float[] y, int64[] size, float[] sum) {
        rows = Compress<axis=0>(x, m) p = MatMul(rows, w) y = Softmax(p) size = Shape(rows) sum = ReduceSum(p) }"""
    return build_masked_case(text, [8], w=(8, 20))


def build_convolution_case():
    text = """(float[n,2,5,5] x, bool[n] m) => (float[] y) {
        images = Compress<axis=0>(x, m) r = Relu(images) y = Conv<pads=[1,1,1,1]>(r, w) }"""
    return build_masked_case(text, [2, 5, 5], w=(4, 2, 3, 3))


def build_concat_case():
    """`e` is computed before the size of the concatenation is known, so it cannot be written there directly."""
    text = """(float[n] x, bool[n] m) => (float[] y) {
        e = Exp(x) a = Compress(e, m) large = Greater(e, one) b = Compress(x, large)
        c = Concat<axis=0>(e, a, b) y = Neg(c) }"""
    return build_masked_case(text, one=np.float32([1]))


def build_long_concat_case():
    parts = " ".join(f"m{index} = Greater(x, t{index}) p{index} = Compress(x, m{index})" for index in range(9))
    names = ", ".join(f"p{index}" for index in range(9))
    text = f"(float[n] x, bool[n] m) => (float[] y) {{ {parts} y = Concat<axis=0>({names}) }}"
    return build_masked_case(text, **{f"t{index}": np.float32([index / 4 - 1]) for index in range(9)})


def build_chain_case():
    text = """(float[n] x, bool[n] m) => (float[] y, float[] outer) {
        a = Compress(x, m) positive = Greater(a, zero) y = Compress(a, positive)
        column = Unsqueeze(a, one) outer = Mul(column, y) }"""
    return build_masked_case(text, zero=np.float32([0]), one=to_int64(1))


def build_unique_case(type_name, dtype, is_sorted):
    source = build_model(f"""({type_name}[n] x) => ({type_name}[] y, int64[] i, int64[] j, int64[] c) {{
        y, i, j, c = Unique<sorted={is_sorted}>(x) }}""")
    rng = np.random.default_rng(0)
    tensors = [rng.integers(-9, 9, 300), rng.integers(-(2**20), 2**20, 70), [5] * 3, [1], []]
    if dtype is np.int64:
        tensors.append([INT64.max, 0, INT64.min, -1, INT64.max])
    return source, [{"x": np.array(x, dtype)} for x in tensors]


def build_top_k_case():
    source = build_model("(float[2,n] x, int64[1] k) => (float[] y, int64[] i) { y, i = TopK(x, k) }")
    return source, [{"x": generate_floats(2, 40), "k": to_int64(k)} for k in (7, 0, 40, 1)]


def build_slice_case(step):
    source = build_model(
        "(float[2,n] x, int64[1] a, int64[1] b) => (float[] y) { s = Slice(x, a, b, axes, steps) y = Neg(s) }",
        axes=to_int64(1),
        steps=to_int64(step),
    )
    indices = (0, 3, -2, 21, -30, INT64.min)
    runs = product((21, 1), indices, (*indices, 2**40))
    return source, [{"x": generate_floats(2, n), "a": to_int64(a), "b": to_int64(b)} for n, a, b in runs]


def build_range_case(type_name, dtype):
    source = build_model(f"""({type_name} a, {type_name} b, {type_name} c) => ({type_name}[] y) {{
        y = Range(a, b, c) }}""")
    runs = [(0, 37, 1), (5, -6, -2), (3, 3, 1), (4, 0, 1), (-7, 8, 5), (0, 100_000, 1)]
    return source, [{name: np.array(value, dtype) for name, value in zip("abc", run)} for run in runs]


def build_computed_operand_case(node, runs, **weights):
    """`node` computes `t` from `x` and `v`. Each run has the shape of `x`, and the elements of the vector `v`."""
    text = f"""(float[a,b] x, int64[{len(runs[0][1])}] negated) => (float[] y) {{
        v = Neg(negated) {node} y = Tanh(t) }}"""
    feeds = [{"x": generate_floats(*shape), "negated": -to_int64(*values)} for shape, values in runs]
    return build_model(text, **weights), feeds


def build_reshape_case():
    shapes = [(2, 3, 20), (-1, 5, 2), (0, -1, 4), (0, 0, 1), (1, 1, -1)]
    runs = [*(((6, 20), shape) for shape in shapes), ((0, 20), (-1, 4, 5)), ((0, 20), (0, 2, 10))]
    return build_computed_operand_case("t = Reshape(x, v)", runs)


def build_pad_case(mode):
    pads = [(1, 0, 2, 3), (0, 0, 0, 0), (-1, 2, 1, -3), (2, -4, -1, 5), (-1, -1, -1, -1), (0, 9, 0, 1)]
    return build_computed_operand_case(f't = Pad<mode="{mode}">(x, v)', [((5, 21), amounts) for amounts in pads])


def build_box_suppression_case(center_point_box):
    source = build_model(f"""(float[b,n,4] boxes, float[b,c,n] scores, int64[1] k, float[1] iou, float[1] low)
        => (int64[] y) {{ y = NonMaxSuppression<center_point_box={center_point_box}>(boxes, scores, k, iou, low) }}""")
    runs = [(2, 3, 150, 40, 0.3, -0.5), (1, 1, 70, INT64.max, 0.9, -2), (1, 2, 9, 0, 0.5, 0), (1, 2, 9, 4, 0.5, 2)]
    runs += [(1, 2, 1, 3, 0, -2), (1, 2, 0, 3, 0.5, 0)]
    return source, [
        {
            "boxes": generate_floats(batch_size, box_count, 4) + 1,
            "scores": generate_floats(batch_size, class_count, box_count),
            "k": to_int64(max_box_count),
            "iou": np.float32([max_iou]),
            "low": np.float32([min_score]),
        }
        for batch_size, class_count, box_count, max_box_count, max_iou, min_score in runs
    ]


def build_loop_case(body):
    """`body` computes `row` from `x` and from `start` and `end`, which are the iteration number and the next one."""
    source = build_model(
        f"""(float[n,4] x) => (float[] y, float[] rows) {{ shape = Shape(x) count = Gather(shape, first)
        y, rows = Loop(count, "", zeros) <body = b (int64 i, bool c, float[1,4] s)
            => (bool d, float[1,4] t, float[1,4] u) {{ d = Identity(c)
            start = Unsqueeze(i, zero) end = Add(start, one) {body} t = Add(s, row) u = Neg(row) }}> }}""",
        first=np.array(0),
        zeros=np.zeros((1, 4), np.float32),
        zero=to_int64(0),
        one=to_int64(1),
    )
    return source, [{"x": generate_floats(row_count, 4)} for row_count in (9, 1, 70)]


def build_loop_over_selection_case():
    text = """(float[n,4] x, bool[n] m) => (float[] y) {
        rows = Compress<axis=0>(x, m) shape = Shape(rows) count = Gather(shape, first)
        y = Loop(count, "", zeros) <body = b (int64 i, bool c, float[4] s) => (bool d, float[4] t) {
            d = Identity(c) row = Gather(rows, i) t = Add(s, row) }> }"""
    return build_masked_case(text, [4], first=np.array(0), zeros=np.zeros(4, np.float32))


def build_branch_case():
    text = """(float[n] x, bool[n] m) => (float[] y) { sum = ReduceSum(x) is_positive = Greater(sum, zero)
        y = If(is_positive) <then_branch = t () => (float[1] a) { p = Compress(x, m) e = Exp(p) a = ReduceSum(e) },
            else_branch = f () => (float[1] b) { b = Neg(sum) }> }"""
    source, runs = build_masked_case(text, zero=np.float32([0]))
    return source, [*runs, *({"x": -feeds["x"], "m": feeds["m"]} for feeds in runs)]


CASES = {
    "compress": build_compress_case,
    "compress-flat": build_flat_compress_case,
    "non-zero": build_non_zero_case,
    "dense-layer": build_dense_layer_case,
    "convolution": build_convolution_case,
    "concat": build_concat_case,
    "long-concat": build_long_concat_case,
    "chain": build_chain_case,
    "unique-int64": lambda: build_unique_case("int64", np.int64, 1),
    "unique-float-unsorted": lambda: build_unique_case("float", np.float32, 0),
    "top-k": build_top_k_case,
    "slice": lambda: build_slice_case(1),
    "slice-reversed": lambda: build_slice_case(-3),
    "range-int64": lambda: build_range_case("int64", np.int64),
    "range-float": lambda: build_range_case("float", np.float32),
    "reshape": build_reshape_case,
    "reshape-with-wildcard": lambda: build_computed_operand_case(
        "s = Concat<axis=0>(v, wildcard) t = Reshape(x, s)",
        [((6, 20), [size]) for size in (1, 0, 8, 120, 3)],
        wildcard=to_int64(-1),
    ),
    "reshape-by-count": lambda: build_masked_case(
        """(float[n,6] x, bool[n] m) => (float[] y) { r = Compress<axis=0>(x, m) count = Shape<end=1>(r)
        s = Concat<axis=0>(two, count, three) y = Reshape<allowzero=1>(r, s) }""",
        [6],
        two=to_int64(2),
        three=to_int64(3),
    ),
    "tile": lambda: build_computed_operand_case(
        "t = Tile(x, v)", [((2, 19), (3, 2)), ((1, 1), (1, 40)), ((2, 3), (0, 2)), ((0, 3), (2, 2)), ((4, 5), (1, 1))]
    ),
    "tile-one-axis": lambda: build_computed_operand_case(
        "s = Concat<axis=0>(two, v) t = Tile(x, s)", [((2, 19), [count]) for count in range(6)], two=to_int64(2)
    ),
    **{f"pad-{mode}": partial(build_pad_case, mode) for mode in ("constant", "edge", "reflect", "wrap")},
    "pad-one-axis": lambda: build_computed_operand_case(
        't = Pad(x, v, "", last)', [((3, 4), (count, 2 - count)) for count in range(-2, 5)], last=to_int64(-1)
    ),
    "one-hot": lambda: build_computed_operand_case(
        "i = Cast<to=7>(x) t = OneHot(i, v, values)",
        [((3, 4), [depth]) for depth in (1, 2, 37, 5, 3)],
        values=np.float32([-1, 2]),
    ),
    "suppress-corners": lambda: build_box_suppression_case(0),
    "suppress-centers": lambda: build_box_suppression_case(1),
    "loop-row": lambda: build_loop_case("row = Slice(x, start, end, zero)"),
    "loop-prefix": lambda: build_loop_case("""p = Slice(x, zero, end, zero) e = Softmax<axis=0>(p)
        w = Transpose(e) g = MatMul(w, p) row = ReduceSum(g, zero)"""),
    "loop-compress": lambda: build_loop_case("""pivot = Gather(x, i) m = Greater(x, pivot) sum = ReduceSum(x, zero)
        indices = NonZero(m) f = Cast<to=1>(indices) total = ReduceSum(f) row = Add(sum, total)"""),
    "loop-over-selection": build_loop_over_selection_case,
    "branch": build_branch_case,
}
