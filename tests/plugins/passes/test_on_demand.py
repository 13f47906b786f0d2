import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import tenonrt
from tenonrt_testing import Tolerance, assert_matches
from tests.plugins.passes.harness import (
    apply_and_check,
    assert_rewrites_to,
    assert_same_results,
    assert_unchanged,
    build_model,
    create_oracle,
    format_op_types,
    generate_feeds,
    generate_floats,
    parametrize_cases,
    to_checked_proto,
)

FLOAT16_TOLERANCE = Tolerance(1e-2, 1e-2)
BRANCHES = "then_branch=t () => (float[n,4] p) { p=Add(a,w) }, else_branch=e () => (float[n,4] q) { q=Abs(x) }"


def get_declared_types(proto):
    graph = proto.graph
    values = [*graph.input, *graph.value_info, *graph.output]
    return {value.name: onnx.helper.printable_type(value.type).replace(", ", " ") for value in values}


def test_inferred_shapes_are_declared():
    body = "a=Add(x,z) b=Concat<axis=0>(a,a) c=NonZero(b) y=Cast<to=7>(a)"
    before = build_model("float[n,4] x, float[n,1] z", body, "float[9] y, int64[?,found] c")
    types = get_declared_types(apply_and_check(before, "ShapeAnnotation"))
    assert [types[name] for name in "abcy"] == ["FLOAT nx4", "FLOAT 2*nx4", "INT64 2xfound", "INT64 nx4"]


def test_annotation_keeps_what_it_cannot_infer():
    assert_unchanged(build_model("float[n] x", "y=local.Draw(x)", "float[n,2] y"), "ShapeAnnotation")


DYNAMIC_MODEL = build_model("float[n,m] x, float[n,1] z", "a=Add(x,z) y=Transpose(a)")


@parametrize_cases(
    by_name=({"dims": {"n": 3}}, ["FLOAT 3xm", "FLOAT 3x1", "FLOAT mx3"]),
    by_shape=({"shapes": {"x": [3, 5]}}, ["FLOAT 3x5", "FLOAT 3x1", "FLOAT 5x3"]),
)
def test_dims_are_fixed(case):
    parameters, expected = case
    after = apply_and_check(DYNAMIC_MODEL, ("InputDimFixing", parameters))
    assert [get_declared_types(after)[name] for name in "xzy"] == expected
    assert_same_results(DYNAMIC_MODEL, after, [{"n": 3, "m": 5}])


def test_dims_are_made_dynamic():
    static = apply_and_check(DYNAMIC_MODEL, ("InputDimFixing", {"dims": {"n": 3, "m": 5}}))
    after = apply_and_check(static, ("InputDimOpening", {"axes": {"x": {0: "n", -1: "m"}, "z": {0: "n"}}}))
    assert [get_declared_types(after)[name] for name in "xay"] == ["FLOAT nxm", "FLOAT nxm", "FLOAT mxn"]
    assert_same_results(DYNAMIC_MODEL, after)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("InputDimFixing", {"dims": {"batch": 1}}, r"no input has a dim named 'batch'. The names are \['m', 'n'\]"),
        ("InputDimFixing", {"dims": {"n": -1}}, "non-negative integer, not -1"),
        ("InputDimFixing", {"shapes": {"q": [1]}}, "no input 'q'"),
        ("InputDimFixing", {"shapes": {"z": [2, 2]}}, r"'z' of shape \['n', 1\] cannot be \[2, 2\]"),
        ("InputDimFixing", {"shapes": {"z": [2]}}, "cannot be"),
        ("InputDimFixing", {"shapes": {"x": [2, 2], "z": [3, 1]}}, "cannot be"),
        ("InputDimOpening", {"axes": {"x": {2: "k"}}}, "axis 2 is outside"),
        ("InputDimOpening", {"axes": {"x": {0: 3}}}, "needs a name"),
        ("InputDimOpening", {}, r"takes \['axes'\]"),
        ("FloatConversion", {"dtype": "int8"}, "dtype must be one of"),
        ("FunctionExtraction", {"scopes": "/decoder/"}, "no node's name starts with '/decoder/'"),
    ],
)
def test_invalid_parameters_are_reported(name, parameters, message):
    with pytest.raises(tenonrt.InvalidArgument, match=message):
        tenonrt.apply_passes(DYNAMIC_MODEL, (name, parameters))


def test_a_dim_that_invalidates_the_model_is_rejected():
    before = build_model("float[n,m] x", "y=MatMul(x,w)", w=generate_floats(4, 2))
    with pytest.raises(tenonrt.InvalidArgument, match=r"MatMul.*inner sizes"):
        tenonrt.apply_passes(before, ("InputDimFixing", {"dims": {"m": 5}}))


LAYER = build_model(
    "float[n,4] x", "k=Constant<value_float=2.0>() a=MatMul(x,w) b=Mul(a,k) y=Softmax(b)", w=generate_floats(4, 4)
)


@parametrize_cases(
    plain=(LAYER, {}, "Cast MatMul Mul Softmax Cast"),
    kept=(LAYER, {"keep": ["Softmax"]}, "Cast MatMul Mul Cast Softmax"),
    output_has_a_consumer=(build_model("float[n] x", "y=Abs(x) z=Greater(y,x)", "y, z"), {}, "Cast Abs Cast Greater"),
    float_only_input=(
        build_model("float[1,1,2,2] x", 'y=Resize(x,"",s)', s=np.float32([1, 1, 2, 2])),
        {},
        "Cast Resize Cast",
    ),
    shape_arithmetic=(
        build_model(
            "float[4099] x", "s=Size(x) f=Cast<to=1>(s) h=Mul(f,k) y=Cast<to=7>(h) z=Abs(x)", "y, z", k=np.float32(3)
        ),
        {},
        "Size Cast Mul Cast Cast Abs Cast",
    ),
    shape_of_a_result=(build_model("float[n] x", "a=Abs(x) y=Shape(a)"), {}, "Cast Abs Shape"),
    overridable=(build_model("float[n,4] x, float[4] w", "y=Add(x,w)", w=generate_floats(4)), {}, "Cast Cast Add Cast"),
    branches=(
        build_model("float[n,4] x, bool c", f"a=Neg(x) y=If<{BRANCHES}>(c)", w=generate_floats(4)),
        {},
        "Cast Neg If[Add Cast][Cast Abs Cast]",
    ),
)
def test_floats_are_converted(case):
    before, parameters, expected = case
    assert_rewrites_to(before, expected, ("FloatConversion", parameters), tolerance=FLOAT16_TOLERANCE)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_interface_is_converted_on_request(dtype):
    after = apply_and_check(LAYER, ("FloatConversion", {"dtype": np.dtype(dtype).name, "keep_io_types": False}))
    assert format_op_types(after.graph) == "MatMul Mul Softmax"
    feeds = generate_feeds(LAYER, {"n": 3})
    results = tenonrt.InferenceSession(after.SerializeToString()).run(["y"], {"x": feeds["x"].astype(dtype)})
    assert_matches(results, [create_oracle(LAYER).run(None, feeds)[0].astype(dtype)])


def test_kept_nodes_get_casts_at_a_converted_interface():
    after = apply_and_check(LAYER, ("FloatConversion", {"keep_io_types": False, "keep": ["MatMul", "Softmax"]}))
    assert format_op_types(after.graph) == "Cast MatMul Cast Mul Cast Softmax Cast"
    assert [get_declared_types(after)[name] for name in "xy"] == ["FLOAT16 nx4"] * 2


def test_extreme_constants_are_clamped():
    before = build_model("float[5] x", "y=Add(x,w)", w=np.float32([-3e38, 1e-12, 0, -np.inf, 0.5]))
    (constant,) = apply_and_check(before, "FloatConversion").graph.initializer
    assert onnx.numpy_helper.to_array(constant).tolist() == [-65504, 2.0**-24, 0, -np.inf, 0.5]


def test_bfloat16_needs_an_opset_that_has_it():
    with pytest.raises(tenonrt.InvalidArgument, match="opset 11 has no bfloat16"):
        tenonrt.apply_passes(
            build_model("float[n] x", "y=Abs(x)", opset=11), ("FloatConversion", {"dtype": "bfloat16"})
        )


def test_a_model_without_standard_operators_gets_their_opset_for_its_casts():
    header = '<ir_version: 10, opset_import: ["ai.onnx.ml": 1]>'
    before = onnx.parser.parse_model(header + "test (float[n] x) => (float[n] y) { y=ai.onnx.ml.Binarizer(x) }")
    assert (
        format_op_types(apply_and_check(before, ("FloatConversion", {"keep_io_types": False})).graph)
        == "Cast Binarizer Cast"
    )


def test_other_types_are_not_converted():
    assert_unchanged(build_model("double[n] x, int64[n] i", "y=Abs(x) z=Abs(i)", "y, z"), "FloatConversion")


def test_parameters_are_listed():
    body = "k=Constant<value=float[1] {2.0}>() a=MatMul(x,w) c=Add(a,b) y=Mul(c,k)"
    before = build_model(
        "float[n,4] x, float[3] b", body, w=generate_floats(4, 3), b=generate_floats(3), q=np.zeros(5, ml_dtypes.int4)
    )
    result = tenonrt.apply_passes(before, "ParameterListing")
    assert result.changes == []
    assert result.findings["ParameterListing"] == [
        ("w", "float", (4, 3), 12, 48, False, ("MatMul",)),
        ("b", "float", (3,), 3, 12, True, ("Add",)),
        ("q", "int4", (5,), 5, 3, False, ()),
        ("k", "float", (1,), 1, 4, False, ("Mul",)),
    ]


def assign_node_names(proto, *names):
    for node, name in zip(proto.graph.node, names):
        node.name = name
    return proto


def test_names_become_unique_and_scoped():
    body = f'k=Neg(x) j=Abs(k) a,"",s=LayerNormalization(j,w) y=If<{BRANCHES}>(c)'
    before = assign_node_names(
        build_model("float[n,4] x, bool c", body, w=generate_floats(4)), "/block/Neg", "", "/top", "/top"
    )
    loaded = tenonrt.load_model(before)
    loaded.graph[1].outputs[0].name = None
    after = to_checked_proto(tenonrt.apply_passes(loaded, "UniqueNaming"))
    assert [node.name for node in after.graph.node] == ["/block/Neg", "/block/Abs_0", "/top", "/top_1"]
    assert after.graph.node[1].output == ["/block/Abs_0_output_0"]
    assert after.graph.node[2].output == ["a", "", "s"]
    assert after.graph.node[3].attribute[0].g.node[0].name == "/top/t/Add_0"
    assert_same_results(assign_node_names(before, *"1234"), after)
    assert_unchanged(after, "UniqueNaming")


def build_layered_model(activations=("Relu", "Relu", "Tanh"), outputs="x3"):
    body = " ".join(
        f"a{i}=MatMul(x{i},w{i}) b{i}={activation}(a{i}) x{i + 1}=Add(b{i},x{i})"
        for i, activation in enumerate(activations)
    )
    proto = build_model("float[n,4] x0", body, outputs, **{f"w{i}": generate_floats(4, 4, seed=i) for i in range(3)})
    return assign_node_names(
        proto, *(f"/encoder/layer.{i}/{name}" for i in range(3) for name in ("dense/MatMul", "act", "Add"))
    )


def request_extraction(scopes):
    return "FunctionExtraction", {"scopes": scopes}


def test_equal_scopes_share_a_function():
    after = assert_rewrites_to(
        build_layered_model(),
        "encoder_layer_0 encoder_layer_0 encoder_layer_2",
        request_extraction("/encoder/layer.*/"),
    )
    assert [format_op_types(function) for function in after.functions] == ["MatMul Relu Add", "MatMul Tanh Add"]
    assert not assert_rewrites_to(after, format_op_types(build_layered_model().graph), "FunctionInlining").functions


def test_a_value_used_outside_the_scope_becomes_an_output():
    before = build_layered_model(outputs="x3, b1")
    assert_rewrites_to(
        before, "encoder_layer_0 encoder_layer_1 encoder_layer_2", request_extraction("/encoder/layer.*/")
    )


def test_scopes_nest_and_are_inlined_selectively():
    after = assert_rewrites_to(build_layered_model(), "encoder", request_extraction(["/encoder/layer.*/", "/encoder/"]))
    expected = "encoder_layer_0 encoder_layer_0 MatMul Tanh Add"
    assert_rewrites_to(after, expected, ("FunctionInlining", {"keep": ["encoder_layer_0"]}))


def test_subgraphs_are_extracted_with_their_scope():
    before = build_model("float[n,4] x, bool c", f"a=Neg(x) y=If<{BRANCHES}>(c)", w=generate_floats(4))
    assert_rewrites_to(assign_node_names(before, "/block/Neg", "/block/If"), "block", request_extraction("/block/"))


def test_a_non_convex_scope_is_rejected():
    before = assign_node_names(build_layered_model(), "/encoder/layer.0/MatMul", "stray")
    with pytest.raises(tenonrt.InvalidArgument, match=r"Relu 'stray' lies between nodes of '/encoder/layer\.0/'"):
        tenonrt.apply_passes(ir.from_proto(before), request_extraction("/encoder/layer.*/"))
