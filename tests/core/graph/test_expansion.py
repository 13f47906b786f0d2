"""Node expansion by a model's function, a schema's body, or a Python function."""

import numpy as np
import pytest

import tenonrt
from tenonrt.plugin import Claim, like_input, operator
from tests.support.compiler import LEVELS, build_no_fallback_options, build_options, build_unoptimized_options
from tests.support.models import (
    RecordingProvider,
    assert_matches_onnxruntime,
    assert_same,
    create_session,
    format_function,
    generate_normal_floats,
    parse_model,
    to_int64,
)

LEAK_FUNCTION = format_function(
    "Leak <slope: float = 0.5> (x) => (y) { n = Neg(x)  y = LeakyRelu <alpha: float = @slope> (n) }"
)
LEAK_MODEL = "g (float[n] x) => (float[n] y) { y = local.Leak(x) }" + LEAK_FUNCTION
INPUT = generate_normal_floats(6)
FEEDS = {"x": INPUT}


@pytest.mark.parametrize("level", [LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_ALL])
def test_calls_take_attributes_and_defaults(level):
    outer = format_function("Outer <s> (x) => (y) { a = local.Leak <slope: float = @s> (x)  y = local.Leak(a) }")
    plain = format_function("Plain <s> (x) => (y) { y = LeakyRelu <alpha: float = @s> (x) }")
    graph = """g (float[n] x) => (float[n] a, float[n] b, float[n] c) {
        a = local.Outer <s = 3.0> (x)  b = local.Leak <slope = 0.1> (x)  c = local.Plain(x) }"""
    assert_matches_onnxruntime(
        graph + outer + plain + LEAK_FUNCTION, FEEDS, settings=build_options(graph_optimization_level=level)
    )


def test_overloads_are_distinguished():
    bodies = [format_function(f"F (x) => (y) {{ y = {op}(x) }}", header=f'overload: "{op}",') for op in ("Neg", "Abs")]
    session = create_session("g (float[n] x) => (a, b) { a = local.F:Neg(x)  b = local.F:Abs(x) }" + "".join(bodies))
    assert_same(session.run(None, FEEDS), [-INPUT, abs(INPUT)])


def test_a_call_may_omit_inputs_and_outputs():
    body = format_function("F (x, low, high) => (n, y, m) { n = Neg(x)  y = Clip(x, low, high)  m = Abs(x) }")
    model = parse_model(
        'g (float[n] x) => (a, b) { "", a = local.F(x, "", one)  u, b = local.F(x, one) }' + body, one=np.float32(1)
    )
    assert_same(create_session(model).run(None, FEEDS), [INPUT.clip(None, 1), INPUT.clip(1)])


def test_a_function_may_return_its_input_or_one_value_twice():
    body = format_function("F (x) => (x, y, y) { y = Neg(x) }")
    session = create_session("g (float[n] x) => (a, b, c) { a, b, c = local.F(x) }" + body)
    assert_same(session.run(None, FEEDS), [INPUT, -INPUT, -INPUT])


def test_a_function_has_its_own_opset():
    body = format_function("F (x) => (y) { y = Softmax <axis = 0> (x) }", opset=11)
    (y,) = create_session("g (float[2, 3] x) => (y) { y = local.F(x) }" + body).run(
        None, {"x": generate_normal_floats(2, 3)}
    )
    assert y.sum() == pytest.approx(1)


def test_subgraphs_capture_the_values_of_each_call():
    body = format_function("""F <k> (c, x) => (y) { n = Neg(x)  y = If (c) <
        then_branch = t () => (float[n] a) { a = LeakyRelu <alpha: float = @k> (n) },
        else_branch = e () => (float[n] b) { b = Add(x, x) }> }""")
    graph = """g (bool c, bool d, float[n] x) => (float[n] y) {
        a = local.F <k = 2.0> (c, x)  y = local.F <k = 5.0> (d, a) }"""
    assert_matches_onnxruntime(
        graph + body, *(FEEDS | {"c": np.array(c), "d": np.array(d)} for c in (True, False) for d in (True, False))
    )


def test_a_function_may_contain_a_graph_break(recorder):
    body = format_function("F (x) => (y) { a = Relu(x)  i = NonZero(a)  y = Neg(i) }")
    session = create_session("g (float[n] x) => (y) { a = local.F(x)  y = Abs(a) }" + body, ["Recorder"])
    assert_same(session.run(None, {"x": [1, -1, 2]}), [to_int64([[0, 2]])])
    assert recorder.compiled_op_types == [["Relu"], ["Neg", "Abs"]]


@pytest.mark.parametrize(
    "bodies",
    [["F (x) => (y) { y = local.F(x) }"], ["F (x) => (y) { y = local.G(x) }", "G (x) => (y) { y = local.F(x) }"]],
)
def test_recursion_is_rejected(bodies):
    with pytest.raises(tenonrt.InvalidGraph, match=r"may not call itself.*F -> (G -> )?F"):
        create_session("g (float[n] x) => (y) { y = local.F(x) }" + "".join(map(format_function, bodies)))


def test_recursion_through_a_branch_is_rejected():
    body = format_function("""F (c) => (y) { y = If (c) <
        then_branch = t () => (a) { a = local.F(c) }, else_branch = e () => (b) { b = Not(c) }> }""")
    with pytest.raises(tenonrt.InvalidGraph, match="may not call itself"):
        create_session("g (bool c) => (y) { y = local.F(c) }" + body)


def test_a_call_with_too_many_inputs_is_rejected():
    with pytest.raises(tenonrt.InvalidGraph, match=r"Leak.*has 2 inputs and 1 outputs, but its function has 1 and 1"):
        create_session("g (float[n] x) => (y) { y = local.Leak(x, x) }" + LEAK_FUNCTION)


@pytest.mark.parametrize("provider", ["CPUExecutionProvider", "ReferenceExecutionProvider"])
def test_an_error_names_the_call(provider):
    body = format_function("F (x, i) => (y) { y = Gather(x, i) }")
    session = create_session("g (float[n] x, int64[k] i) => (y) { [lookup] y = local.F(x, i) }" + body, [provider])
    with pytest.raises(tenonrt.InvalidArgument, match=r"F 'lookup', in its Gather: index 9"):
        session.run(None, FEEDS | {"i": [9]})


def test_shapes_are_inferred_through_a_call():
    session = create_session(
        "g (float[2, 3] x) => (y) { y = local.F(x) }" + format_function("F (x) => (y) { y = Transpose(x) }")
    )
    assert str(session.get_outputs()[0]) == "NodeArg(name='y', type='tensor(float)', shape=[3, 2])"


@pytest.mark.parametrize("size", [3, 1000])
def test_constants_are_folded_through_a_call(recorder, size):
    session = create_session(
        parse_model(
            "g (float[n] x) => (y) { c = local.Leak(w)  y = Add(x, c) }" + LEAK_FUNCTION, w=generate_normal_floats(size)
        ),
        ["Recorder"],
    )
    assert recorder.compiled_op_types == [["Add"]]
    assert_same(session.run(None, {"x": generate_normal_floats(size)}), [generate_normal_floats(size).clip(0) / 2])


def test_the_nodes_of_a_function_are_partitioned_among_providers(plug):
    provider = RecordingProvider("Neg")
    plug(providers=[provider.build_factory("A")])
    create_session(LEAK_MODEL, "A", build_unoptimized_options())
    assert provider.compiled_op_types == [["Neg"]]


def test_a_provider_is_offered_the_call_before_its_body(plug):
    provider = RecordingProvider()
    provider.claim = lambda node: Claim()
    plug(providers=[provider.build_factory("A")])
    create_session(LEAK_MODEL, "A", build_unoptimized_options())
    assert provider.compiled_op_types == [["Leak"]]


@pytest.mark.parametrize(
    ("claimed", "expected_first", "expected_second"),
    [(["HardSigmoid", "Mul"], [["HardSigmoid", "Mul"]], []), (["Mul"], [], [["HardSwish"]])],
)
def test_a_provider_that_claims_a_whole_schema_body_precedes_the_next(plug, claimed, expected_first, expected_second):
    first_provider = RecordingProvider(*claimed)
    second_provider = RecordingProvider()
    plug(providers=[first_provider.build_factory("A"), second_provider.build_factory("B")])
    assert_matches_onnxruntime("g (float[n] x) => (float[n] y) { y = HardSwish(x) }", FEEDS, providers="AB")
    assert first_provider.compiled_op_types == expected_first
    assert second_provider.compiled_op_types == expected_second


def test_a_body_that_depends_on_types_and_attributes(plug):
    provider = RecordingProvider("Constant", "ReduceMax", "Sub", "Exp", "ReduceSum", "Div")
    plug(providers=[provider.build_factory("A")])
    model = "g (float[n, 3] x) => (float[n, 3] y) { y = Softmax <axis = 0> (x) }"
    assert_matches_onnxruntime(
        model, {"x": generate_normal_floats(4, 3)}, providers="A", settings=build_no_fallback_options()
    )
    assert "Exp" in provider.compiled_op_types[0]


@operator("Halves", domain="local")
def split_scaled(op, x, *, scale=0.5):
    scaled = op.Mul(x, op.constant(scale, op.type_of(x).dtype))
    return op.Split(scaled, num_outputs=2, outputs=2)


def test_an_expansion_needs_no_shape_rule(plug):
    plug(operators=[split_scaled], providers=[RecordingProvider().build_factory("A")])
    session = create_session(
        parse_model("g (double[6] x) => (a, b) { a, b = local.Halves <scale = 2.0> (x) }", opset=9),
        "A",
        build_no_fallback_options(),
    )
    assert [(arg.type, arg.shape) for arg in session.get_outputs()] == [("tensor(double)", [3])] * 2
    assert_same(session.run(None, {"x": np.arange(6.0)}), np.split(np.arange(6.0) * 2, 2))


def test_an_expansion_that_builds_an_invalid_node_is_named(plug):
    plug(operators=[operator("Bad", domain="local")(lambda op, x: op.Relu(x, slope=1))])
    with pytest.raises(tenonrt.InvalidGraph, match=r"Bad 'mine', in its Relu: it has no attribute 'slope'"):
        create_session("g (float[n] x) => (y) { [mine] y = local.Bad(x) }")


def test_an_infinitely_recursive_expansion_is_rejected(plug):
    plug(operators=[operator("Again", domain="local")(lambda op, x: op.Again(x, domain="local"))])
    with pytest.raises(tenonrt.InvalidGraph, match="nest over"):
        create_session("g (float[n] x) => (y) { y = local.Again(x) }")


def test_an_operator_takes_precedence_over_the_models_function(plug):
    plug(operators=[operator("Leak", domain="local", shape=like_input)(lambda xp, x: x + 1)])
    assert_same(create_session(LEAK_MODEL).run(None, FEEDS), [INPUT + 1])
