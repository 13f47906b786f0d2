"""Which nodes share a kernel. Each fusion rule also has a negative case, in which fusing would be wrong or slow."""

import numpy as np
import pytest

import tenonrt
from tests.support.compiler import (
    assert_matches_reference,
    build_model,
    create_compiled_session,
    generate_floats,
    list_scheduled_kernels,
)
from tests.support.kernel_cases.attention import build_attention_case

FEEDS = {"x": generate_floats(5, 24)}
WEIGHTS = {"w": (24, 24), "v": (24, 24), "b": (24,)}


def list_kernels(outputs, body, feeds=FEEDS, inputs="float[n,24] x", **weights):
    """Also checks the results against the reference provider."""
    declared_outputs = ", ".join(f"float[] {name}" for name in outputs.split())
    source = build_model(f"({inputs}) => ({declared_outputs}) {body}", **(weights or WEIGHTS))
    assert_matches_reference(source, [feeds])
    return list_scheduled_kernels(source, feeds)


def get_schedule_names(kernels):
    return [schedule_name for schedule_name, _ in kernels]


def test_bias_activation_and_residual_are_a_gemm_epilogue():
    body = "{ p = MatMul(x, w) q = Add(p, b) e = Erf(q) g = Mul(q, e) y = Add(g, x) }"
    assert list_kernels("y", body) == [("TiledGemm", {"MatMul", "Add", "Erf", "Mul"})]


def test_a_gemm_result_that_is_an_output_is_materialized():
    assert list_kernels("p y", "{ p = MatMul(x, w) y = Relu(p) }") == [
        ("TiledGemm", {"MatMul"}),
        ("LoopNestKernel", {"Relu"}),
    ]


def test_a_kernel_holds_one_gemm():
    kernels = list_kernels("y", "{ p = MatMul(x, w) q = MatMul(x, v) y = Add(p, q) }")
    assert kernels == [("TiledGemm", {"MatMul"}), ("TiledGemm", {"MatMul", "Add"})]


def test_a_decomposed_normalization_is_one_kernel_after_the_gemm():
    body = """<int64[1] last = {-1}> { p = MatMul(x, w) r = Add(p, x) m = ReduceMean(r, last) c = Sub(r, m)
        s = Mul(c, c) u = ReduceMean(s, last) d = Sqrt(u) y = Div(c, d) }"""
    assert list_kernels("y", body) == [
        ("TiledGemm", {"MatMul", "Add"}),
        ("LoopNestKernel", {"ReduceMean", "Sub", "Mul", "Sqrt", "Div"}),
    ]


def test_reductions_along_different_axes_do_not_share_rows():
    body = (
        "<int64[1] a = {0}, int64[1] c = {1}> { m = ReduceMax(x, a) s = ReduceSum(x, c) p = Sub(x, m) y = Mul(p, s) }"
    )
    assert len(list_kernels("y", body)) == 2


def test_a_reduction_to_a_scalar_is_not_repeated_by_each_thread():
    assert list_kernels("y", "{ m = ReduceMax(x) y = Div(x, m) }") == [
        *[("LoopNestKernel", {"ReduceMax"})] * 2,
        ("LoopNestKernel", {"Div"}),
    ]


def test_a_broadcast_operand_is_computed_once():
    kernels = list_kernels(
        "y", "{ e = Exp(z) y = Mul(x, e) }", FEEDS | {"z": generate_floats(24)}, "float[n,24] x, float[24] z"
    )
    assert kernels == [("LoopNestKernel", {"Exp"}), ("LoopNestKernel", {"Mul"})]


def test_views_and_shape_arithmetic_make_no_kernel():
    body = """<int64[2] tail = {4, 6}> { s = Shape <end=1> (x) t = Concat <axis=0> (s, tail) r = Reshape(x, t)
        u = Transpose <perm=[2,0,1]> (r) y = Relu(u) }"""
    assert list_kernels("y", body) == [("LoopNestKernel", {"Reshape", "Transpose", "Relu"})]


def test_a_long_chain_is_split_into_kernels_of_bounded_depth():
    chain = " ".join(f"x{n + 1} = Add(x{n or ''}, b)" for n in range(1500))
    assert 10 < len(list_kernels("x1500", f"{{ {chain} }}")) < 50


@pytest.mark.parametrize(
    ("weights", "is_fused"),
    [("Identity(soft)", True), ("Where(bad, zero, soft)", True), ("Where(bad, soft, zero)", False)],
)
def test_attention_is_one_kernel(weights, is_fused):
    source, runs = build_attention_case(16, 16, weights=weights)
    schedule_names = get_schedule_names(list_scheduled_kernels(source, runs[0]))
    assert (schedule_names == ["Attention", "MergeKeySegments"]) == is_fused


@pytest.mark.parametrize(("outputs", "axis"), [("y p", -1), ("y", 0)], ids=["weights are an output", "other axis"])
def test_a_softmax_that_is_not_attention_stays_a_separate_kernel(outputs, axis):
    body = f"{{ s = MatMul(x, w) p = Softmax <axis={axis}> (s) y = MatMul(p, v) }}"
    assert get_schedule_names(list_kernels(outputs, body)) == ["TiledGemm", "LoopNestKernel", "TiledGemm"]


def test_scores_that_are_an_output_are_read_by_the_attention():
    body = "{ t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x) }"
    assert list_kernels("s y", body)[-1][0] == "Attention"


@pytest.mark.parametrize(
    ("attributes", "channels", "uses_winograd"),
    [("", 64, True), ("<strides=[2,1]>", 64, False), ("<dilations=[1,2]>", 64, False), ("", 3, False)],
)
def test_winograd_is_selected_only_for_eligible_convolutions(attributes, channels, uses_winograd):
    feeds = {"x": generate_floats(1, channels, 13, 14)}
    inputs = f"float[n,{channels},h,w] x"
    schedule_names = get_schedule_names(
        list_kernels("y", f"{{ y = Conv {attributes} (x, f) }}", feeds, inputs, f=(48, channels, 3, 3))
    )
    assert ("WinogradInputTransform" in schedule_names) == uses_winograd


def test_scores_of_another_dtype_are_materialized_first():
    body = """{ s = MatMul(x, w) d = Cast <to=11> (s) p = Softmax(d)
        u = Cast <to=11> (v) o = MatMul(p, u) y = Cast <to=1> (o) }"""
    assert get_schedule_names(list_kernels("y", body)) == ["TiledGemm", "Attention"]


def test_a_concatenated_tensor_is_written_only_to_the_concat_buffer():
    body = "{ p = MatMul(x, w) q = MatMul(p, v) c = Concat <axis=1> (p, q) y = Softmax(c) }"
    assert get_schedule_names(list_kernels("y", body)) == ["TiledGemm", "TiledGemm", "LoopNestKernel"]


@pytest.mark.parametrize("concat_operand", ["Neg(p)", "Slice(p, last, first, axis, last)"], ids=["negated", "reversed"])
def test_a_tensor_that_is_modified_before_a_concat_keeps_its_own_buffer(concat_operand):
    body = f"""<int64[1] last = {{-1}}, int64[1] first = {{-99}}, int64[1] axis = {{1}}> {{
        p = MatMul(x, w) q = MatMul(p, v) r = {concat_operand} c = Concat <axis=1> (r, q) y = Softmax(c) }}"""
    assert len(list_kernels("y", body)) == 4


@pytest.mark.parametrize(
    ("node", "invalid_value", "message"),
    [("Gather(x, i)", 9, "index 9 is outside"), ("Div(x, i)", 0, "division 7 / 0")],
)
def test_an_invalid_element_raises_though_a_slice_drops_its_result(node, invalid_value, message):
    text = f"(int64[n] x, int64[n] i) => (y) {{ g = {node} a = Abs(g) y = Slice(a, start, end) }}"
    session = create_compiled_session(build_model(text, start=np.array([0]), end=np.array([1])))
    x = np.array([5, 5, 7])
    with pytest.raises(tenonrt.InvalidArgument, match=message):
        session.run(None, {"x": x, "i": np.array([1, 1, invalid_value])})
    assert session.run(None, {"x": x, "i": np.array([1, 1, 1])})[0].tolist() == [5]


@pytest.mark.parametrize(("outputs", "kernel_count"), [("y", 4), ("y z", 5)])
def test_branches_write_to_the_first_output_that_holds_their_result(outputs, kernel_count):
    """Two kernels store the conditions, and each branch has one."""
    body = """{
        y = If(c) <
            then_branch = a() => (float[n,24] p) { p = Relu(x) },
            else_branch = b() => (float[n,24] q) { q = Neg(x) }
        >
        z = Flatten <axis = 0> (y)
    }"""
    if "z" not in outputs:
        body = body.replace("z = Flatten <axis = 0> (y)", "")
    for condition in (True, False):
        kernels = list_kernels(outputs, body, FEEDS | {"c": np.array(condition)}, "float[n,24] x, bool c")
        assert len(kernels) == kernel_count
