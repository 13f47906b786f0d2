"""If, Loop, Scan and SequenceMap, against onnxruntime where it runs them."""

import numpy as np
import pytest

import tenonrt
from tests.support.compiler import REFERENCE, build_unoptimized_options
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    create_session,
    generate_normal_floats,
    parse_model,
    to_int64,
)

TRUE = np.array(True)
FALSE = np.array(False)
SUM_LOOP = """g (int64 m, bool c, float[k] x) => (float[k] total, float[t, k] steps) {
    total, steps = Loop (m, c, x) <
        body = b (int64 i, bool go, float[k] s) => (bool again, float[k] next, float[k] out) {
        next = Add(s, x)  out = Neg(s)  three = Constant <value_int = 3> ()  again = Less(i, three) }> }"""


def format_if_model(then_body, else_body, after="y = Identity(r)"):
    return f"""g (bool c, float[n, 3] x) => (float[] y) {{ w = Abs(x)
        [choice] r = If (c) <then_branch = t () => (float[] a) {{ {then_body} }},
                             else_branch = e () => (float[] b) {{ {else_body} }}>  {after} }}"""


def make_branch_feeds(x):
    return [{"c": TRUE, "x": x}, {"c": FALSE, "x": x}]


@pytest.mark.parametrize(
    "else_body",
    [
        "b = Neg(w)",
        "b = Concat <axis = 0> (x, w)",
        "b = ReduceSum <keepdims = 0> (x)",
        "b = Constant <value_float = 2.0> ()",
    ],
)
def test_branches_capture_values_and_may_differ_in_shape(else_body):
    assert_matches_onnxruntime(
        format_if_model("a = Add(x, w)", else_body, "y = Tanh(r)"),
        *make_branch_feeds(generate_normal_floats(2, 3)),
        *make_branch_feeds(generate_normal_floats(0, 3)),
    )


def test_branches_and_what_follows_them_are_compiled_once_at_load(recorder):
    session = create_session(format_if_model("a = Add(x, w)", "b = Neg(w)", "y = Tanh(r)"), ["Recorder"])
    assert session.get_outputs()[0].shape == ["n", 3]
    assert sorted(recorder.compiled_op_types) == [["Abs"], ["Add"], ["Neg"], ["Tanh"]]
    for feeds in make_branch_feeds(generate_normal_floats(2, 3)) + make_branch_feeds(generate_normal_floats(5, 3)):
        session.run(None, feeds)
    assert len(recorder.partitions) == 4


@pytest.mark.parametrize("settings", [None, build_unoptimized_options()])
def test_a_shape_error_is_deferred_until_its_branch_is_taken(settings):
    session = create_session(
        format_if_model("a = Neg(x)", "[bad] b = MatMul(x, w)").replace("[n, 3]", "[2, 3]"), settings=settings
    )
    with pytest.raises(tenonrt.InvalidArgument, match=r"If 'choice': MatMul 'bad'"):
        session.run(None, {"c": FALSE, "x": generate_normal_floats(2, 3)})
    assert_same(session.run(None, {"c": TRUE, "x": generate_normal_floats(2, 3)}), [-generate_normal_floats(2, 3)])


def test_a_branch_adds_no_guard_on_outer_dims(recorder):
    session = create_session(format_if_model("a = Neg(x)", "b = MatMul(x, w)"), ["Recorder"])
    for n in (2, 3, 4):
        assert_same(session.run(None, {"c": TRUE, "x": generate_normal_floats(n, 3)}), [-generate_normal_floats(n, 3)])
    assert recorder.compiled_op_types.count(["Abs"]) == 1


@pytest.mark.parametrize(
    ("else_body", "error", "pattern"),
    [
        ("b = Neg(ghost)", tenonrt.InvalidGraph, r"subgraph 'e' of If 'choice'.*Neg.*'ghost'"),
        ("b = Neg(y)", tenonrt.InvalidGraph, r"cycle.*Neg.*'y'"),
        ("b = Neg <axis = 1> (x)", tenonrt.InvalidGraph, r"If 'choice': Neg.*no attribute 'axis'"),
        ("b = Add(x, c)", tenonrt.InvalidGraph, r"If 'choice': Add.*tensor\(bool\)"),
        ("b = Shape(x)", tenonrt.InvalidGraph, r"If 'choice'.*tensor\(float\) on one path, but tensor\(int64\)"),
        ("b = local.Mystery(x)", tenonrt.NotImplemented, r"Mystery.*domain 'local', version 1"),
    ],
)
def test_an_invalid_branch_is_rejected_at_load(else_body, error, pattern):
    with pytest.raises(error, match=pattern):
        create_session(format_if_model("a = Neg(x)", else_body))


def test_a_nested_subgraph_reads_weights_and_overridden_initializers():
    inner = """b = If (c) <then_branch = u () => (float[] p) { p = Neg(x) },
                           else_branch = v () => (float[] q) { q = Sum(w, k, o) }>"""
    model = parse_model(
        format_if_model("a = Neg(x)", inner).replace("(bool c,", "(bool c, float[3] o,"),
        k=generate_normal_floats(1, 3),
        o=generate_normal_floats(3),
    )
    assert_matches_onnxruntime(
        model,
        {"c": FALSE, "x": generate_normal_floats(2, 3)},
        {"c": FALSE, "x": generate_normal_floats(2, 3), "o": -generate_normal_floats(3)},
    )


@pytest.mark.parametrize(("count", "condition"), [(2, TRUE), (9, TRUE), (1, TRUE)])
def test_a_loop_ends_at_its_trip_count_or_its_condition(count, condition):
    assert_matches_onnxruntime(SUM_LOOP, {"m": to_int64(count), "c": condition, "x": generate_normal_floats(3)})


@pytest.mark.parametrize(("count", "condition"), [(0, TRUE), (-1, TRUE), (5, FALSE)])
def test_a_zero_trip_loop_returns_its_initial_state_and_empty_scan_outputs(count, condition):
    assert_same(
        create_session(SUM_LOOP).run(None, {"m": to_int64(count), "c": condition, "x": generate_normal_floats(3)}),
        [generate_normal_floats(3), generate_normal_floats(0, 3)],
    )


@pytest.mark.parametrize("operands", ['"", c', 'm, ""'])
def test_a_loop_may_omit_its_trip_count_or_its_condition(operands):
    assert_matches_onnxruntime(
        SUM_LOOP.replace("Loop (m, c", f"Loop ({operands}"),
        {"m": to_int64(3), "c": TRUE, "x": generate_normal_floats(2)},
    )


def test_a_state_that_grows_is_compiled_once(recorder):
    model = """g (int64 m, float[1, 2] x) => (y) { s = Loop (m, "", x) <body = b (i, go, s0) => (go, s1) {
        s1 = Concat <axis = 0> (s0, x) }>  y = Neg(s) }"""
    session = create_session(model, ["Recorder"])
    for count in (40, 3, 0):
        assert_same(
            session.run(None, {"m": to_int64(count), "x": generate_normal_floats(1, 2)}),
            [-generate_normal_floats(1, 2).repeat(count + 1, 0)],
        )
    assert recorder.compiled_op_types == [["Concat"], ["Neg"]]


def test_a_state_may_change_its_rank():
    model = """g (int64 m, float x) => (y) { y = Loop (m, "", x) <body = b (i, go, s0) => (go, s1) {
        zero = Constant <value_ints = [0]> ()  s1 = Unsqueeze(s0, zero) }> }"""
    assert_same(
        create_session(model).run(None, {"m": to_int64(3), "x": generate_normal_floats()}),
        [generate_normal_floats().reshape(1, 1, 1)],
    )


def test_slicing_by_the_iteration_number_has_bounded_recompilation(recorder):
    model = """g (int64 m, float[n] x) => (y) { y = Loop (m, "") <body = b (i, go) => (go, out) {
        zero = Constant <value_ints = [0]> ()  end = Unsqueeze(i, zero)  part = Slice(x, zero, end)
        out = ReduceSum <keepdims = 0> (part) }> }"""
    (y,) = create_session(model, ["Recorder"]).run(None, {"m": to_int64(50), "x": np.ones(50, np.float32)})
    assert_same(y, np.arange(50, dtype=np.float32))
    assert len(recorder.partitions) < 8


def test_scan_outputs_of_unequal_shapes_are_rejected():
    model = """g (int64 m, float[1] x) => (s, y) { [l] s, y = Loop (m, "", x) <body = b (i, go, s0) => (go, s1, s1) {
        s1 = Concat <axis = 0> (s0, x) }> }"""
    with pytest.raises(tenonrt.InvalidArgument, match=r"Loop 'l': shapes \[2\] and \[3\] cannot be stacked"):
        create_session(model).run(None, {"m": to_int64(2), "x": generate_normal_floats(1)})


def test_a_loop_can_build_a_sequence():
    model = """g (int64 m, float[n] x) => (seq(float[]) y) { e = SequenceEmpty()
        y = Loop (m, "", e) <body = b (int64 i, bool go, seq(float[]) s) => (bool again, seq(float[]) t) {
            again = Identity(go)  f = Cast <to = 1> (i)  p = Mul(x, f)  t = SequenceInsert(s, p) }> }"""
    assert_matches_onnxruntime(model, *({"m": to_int64(count), "x": generate_normal_floats(2)} for count in (3, 0)))


def build_scan_model(attributes, inputs="float[3] s, float[a, b] x, float[a, b] z", operands="s, x, z", opset=21):
    body = """b (float[3] p, float[3] u, float[3] v) => (float[3] q, float[3] r) {
        m = Mul(p, u)  q = Add(m, v)  r = Neg(q) }"""
    node = f"t, y = Scan <num_scan_inputs = 2, {attributes} body = {body}> ({operands})"
    return parse_model(f"g ({inputs}) => (float[] t, float[] y) {{ {node} }}", opset)


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("", (4, 3)),
        ("scan_input_directions = [1, 0], scan_output_directions = [1],", (4, 3)),
        ("scan_input_axes = [1, -1], scan_output_axes = [-1],", (3, 5)),
    ],
)
def test_scan_follows_its_axes_and_directions(attributes, shape):
    assert_matches_onnxruntime(
        build_scan_model(attributes),
        {"s": generate_normal_floats(3), "x": generate_normal_floats(*shape), "z": 1 + generate_normal_floats(*shape)},
    )


def test_a_scan_of_no_steps():
    results = create_session(build_scan_model("scan_output_axes = [1],")).run(
        None, {"s": generate_normal_floats(3), "x": generate_normal_floats(0, 3), "z": generate_normal_floats(0, 3)}
    )
    assert_same(results, [generate_normal_floats(3), generate_normal_floats(3, 0)])


def test_scanned_inputs_must_be_of_one_length():
    with pytest.raises(tenonrt.InvalidArgument, match=r"Scan.*lengths of the scanned inputs must be equal"):
        create_session(build_scan_model("")).run(
            None, {"s": generate_normal_floats(3), "x": generate_normal_floats(2, 3), "z": generate_normal_floats(4, 3)}
        )


@pytest.mark.parametrize("attributes", ["", "directions = [1, 0],"])
def test_the_scan_of_opset_8_has_a_batch_axis_and_lengths(attributes):
    model = build_scan_model(
        attributes, "int64[2] n, float[2, 3] s, float[2, 4, 3] x, float[2, 4, 3] z", "n, s, x, z", opset=8
    )
    assert_matches_onnxruntime(
        model,
        {
            "n": to_int64([4, 2]),
            "s": generate_normal_floats(2, 3),
            "x": generate_normal_floats(2, 4, 3),
            "z": 1 + generate_normal_floats(2, 4, 3),
        },
    )


@pytest.mark.parametrize("provider", tenonrt.get_available_providers())
def test_sequence_map_takes_sequences_and_tensors(provider):
    model = """g (seq(float[]) s, float[1] k, float[1] outer) => (seq(float[]) y, seq(int64[]) z) {
        y, z = SequenceMap (s, k) <body = b (float[] p, float[1] q) => (float[] u, int64[] v) {
            u = Sum(p, q, outer)  v = Shape(p) }> }"""
    sequence = [generate_normal_floats(2), generate_normal_floats(2, 3)]
    other_feeds = {"k": generate_normal_floats(1), "outer": generate_normal_floats(1)}
    expected = [[part + 2 * generate_normal_floats(1) for part in sequence], [to_int64([2]), to_int64([2, 3])]]
    assert_same(create_session(model, [provider]).run(None, {"s": sequence} | other_feeds), expected)
    assert create_session(model).run(None, {"s": []} | other_feeds) == [[], []]


@pytest.mark.parametrize("provider", [REFERENCE, "CPUExecutionProvider"])
def test_an_unbacked_symbol_in_a_branch_adds_no_outer_guard(provider):
    text = """g (bool c, float[n] x, int64[1,m] k) => (int64[] y) {
        y = If(c) <then_branch = a () => (int64[] sums) { found = NonZero(x)  sums = Add(found, k) },
                   else_branch = b () => (int64[] same) { same = Identity(k) }> }"""
    x = np.float32([0, 3, 0, 5])
    feeds = [
        {"c": np.array(c), "x": x, "k": to_int64([k])} for c, k in [(True, [1, 2]), (True, [7]), (False, [1, 2, 3])]
    ]
    assert_matches_onnxruntime(text, *feeds, providers=[provider])
