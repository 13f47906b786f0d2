import numpy as np
import onnx
import pytest

import tenonrt
from tests.plugins.passes.harness import (
    apply_and_check,
    assert_same_results,
    assert_unchanged,
    build_model,
    create_oracle,
    format_op_types,
    parametrize_cases,
)

f32 = np.float32


def assert_repaired(broken, expected, name):
    """Asserts that onnxruntime rejects `broken`, and that the pass `name` turns it into `expected`."""
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        create_oracle(broken)
    after = apply_and_check(broken, name)
    assert format_op_types(after.graph) == format_op_types(expected.graph)
    assert_same_results(expected, after)
    assert_unchanged(after, name)
    tenonrt.InferenceSession(after.SerializeToString())


@parametrize_cases(
    tensors=("float[n] x, int64[n] z", "y=Add(x,z)", "c=Cast<to=1>(z) y=Add(x,c)", "float", None, None),
    wider=("float[n] x, double[n] z", "y=Mul(x,z)", "c=Cast<to=11>(x) y=Mul(c,z)", "double", None, None),
    constant_yields=("float[n] x", "y=Add(x,k)", "y=Add(x,k)", "float", 0.5, f32(0.5)),
    constant_node=("int32[n] x", "j=Constant<value_int=3>() y=Add(x,j)", "y=Add(x,k)", "int32", None, np.int32(3)),
    float_constant=("int64[n] x", "y=Mul(x,k)", "c=Cast<to=1>(x) y=Mul(c,k)", "float", f32(0.5), f32(0.5)),
    large_constant=("int32[n] x", "y=Add(x,k)", "c=Cast<to=7>(x) y=Add(c,k)", "int64", 2**40, 2**40),
    not_the_condition=("float[n] x, bool c", "y=Where(c,x,k)", "y=Where(c,x,k)", "float", 2, f32(2)),
    cascade=(
        "int32[n] x, float[n] z",
        "a=Add(x,z) y=Max(x,a)",
        "c=Cast<to=1>(x) a=Add(c,z) d=Cast<to=1>(x) y=Max(d,a)",
        "float",
        None,
        None,
    ),
)
def test_operands_are_cast_to_a_common_dtype(case):
    inputs, broken, expected, dtype, *constants = case
    broken_constants, expected_constants = ({} if k is None else {"k": k} for k in constants)
    models = (
        build_model(inputs, broken, "int32[n] y", **broken_constants),
        build_model(inputs, expected, f"{dtype}[n] y", **expected_constants),
    )
    assert_repaired(*models, "OperandTypeRepair")


@parametrize_cases(
    may_differ=build_model("float[n] x, int64[n] z", "y=Pow(x,z)"),
    indices=build_model("float[n] x, int32[n] z", "y=Gather(x,z)"),
    no_common_type=build_model("uint64[n] x, int64[n] z", "y=Add(x,z)", "int64[n] y"),
    not_allowed=build_model("bool[n] x, float[n] z", "y=And(x,z)", "bool[n] y"),
    strings=build_model("string[n] x, float[n] z", "y=Concat<axis=0>(x,z)", "string[?] y"),
)
def test_other_operands_are_unchanged(case):
    assert_unchanged(case, "OperandTypeRepair")


def build_if_model(
    then="(float[n] a) { a=Neg(x) }", otherwise="(float[n] b) { b=Abs(x) }", c="bool", y="float[n]", prologue=""
):
    branches = f"then_branch=t () => {then}, else_branch=e () => {otherwise}"
    return build_model(f"float[n] x, {c} c", f"{prologue} y=If<{branches}>({'d' if prologue else 'c'})", f"{y} y")


def build_loop_model(dtype, body, prologue=""):
    graph = f"b (int64 i, {dtype} go, float[n] v) => ({dtype} more, float[n] u) {{ {body} }}"
    return build_model(
        "float[n] x",
        f"{prologue} y=Loop<body={graph}>(trips,{'d' if prologue else 'one'},x)",
        "float[n] y",
        trips=5,
        one=1,
    )


def test_the_condition_of_an_if_is_cast():
    assert_repaired(build_if_model(c="int64"), build_if_model(c="int64", prologue="d=Cast<to=9>(c)"), "ConditionRepair")


def test_the_conditions_of_a_loop_are_cast():
    broken = build_loop_model("int64", "more=Sub(go,i) u=Add(v,v)")
    expected = build_loop_model(
        "bool", "g=Cast<to=7>(go) s=Sub(g,i) u=Add(v,v) more=Cast<to=9>(s)", "d=Cast<to=9>(one)"
    )
    assert_repaired(broken, expected, "ConditionRepair")


def test_an_omitted_condition_is_unchanged():
    body = "b (int64 i, bool go, float[n] v) => (bool more, float[n] u) { more=Identity(go) u=Neg(v) }"
    assert_unchanged(build_model("float[n] x", f'y=Loop<body={body}>(k,"",x)', "float[n] y", k=2), "ConditionRepair")


def test_an_outer_value_gets_its_own_identity():
    broken, expected = build_if_model("(float[n] x) {}"), build_if_model("(float[n] a) { a=Identity(x) }")
    assert_repaired(broken, expected, "OuterValueRepair")


def test_a_subgraphs_own_input_needs_no_identity():
    body = "b (int64 i, bool go, float[n] v) => (bool go, float[n] u) { u=Neg(v) }"
    assert_unchanged(build_model("float[n] x", f'y=Loop<body={body}>(k,"",x)', "float[n] y", k=2), "OuterValueRepair")


def test_branches_are_cast_to_a_common_dtype():
    broken = build_if_model("(int64[n] a) { a=Cast<to=7>(x) }", y="int64[n]")
    assert_repaired(broken, build_if_model("(float[n] a) { i=Cast<to=7>(x) a=Cast<to=1>(i) }"), "BranchTypeRepair")


def test_the_shape_of_an_if_covers_both_branches():
    then, otherwise = (
        f"(float[1,2] {x}) {{ {x}=Constant<value=float[1,{n}] {{{','.join('1' * n)}}}>() }}"
        for x, n in (("a", 2), ("b", 3))
    )
    after = apply_and_check(build_if_model(then, otherwise, y="float[1,2]"), "BranchTypeRepair")
    outputs = [after.graph.output[0], *(attribute.g.output[0] for attribute in after.graph.node[0].attribute)]
    shapes = [onnx.helper.printable_type(value.type) for value in outputs]
    assert shapes == ["FLOAT, 1x?", "FLOAT, 1x2", "FLOAT, 1x3"]


def test_matching_branches_are_unchanged():
    assert_unchanged(build_if_model(), "BranchTypeRepair")
