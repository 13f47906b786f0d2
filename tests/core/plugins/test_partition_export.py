"""The models that a provider exports from its partitions pass onnx's checker, and run on onnxruntime."""

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt.plugin import HOST, Claim, ProviderFactory, node_model, partition_model
from tenonrt_testing import assert_matches
from tenonrt_testing.random_graphs import GRAPH_TOLERANCE, build_random_graph
from tests.support.compiler import build_unoptimized_options
from tests.support.models import (
    assert_same,
    create_onnxruntime_session,
    create_session,
    format_function,
    generate_normal_floats,
    parse_model,
)

X = {"x": generate_normal_floats(2, 3, 4)}


class Delegate:
    device = HOST

    def __init__(self):
        self.unsupported_op_types = ()
        self.partitions = []
        self.models = []
        self.nodes = []

    def claim(self, node):
        self.nodes.append(node)
        return Claim("it is on the list") if node.op_type in self.unsupported_op_types else Claim()

    def compile(self, part):
        model = tenonrt.to_proto(partition_model(part))
        self.partitions.append(part)
        self.models.append(model)
        session = create_onnxruntime_session(model)
        names = [value.name for value in model.graph.input]
        return lambda inputs, call: session.run(None, dict(zip(names, inputs, strict=True)))


@pytest.fixture
def delegate(plug):
    provider = Delegate()
    plug(providers=[ProviderFactory("Delegate", lambda settings: provider)])
    return provider


def assert_delegated(delegate, model, feeds=X):
    assert_same(
        create_session(model, ["Delegate"], build_unoptimized_options()).run(None, feeds),
        create_session(model).run(None, feeds),
    )
    for exported in delegate.models:
        onnx.checker.check_model(exported, full_check=True)
    return [[node.op_type for node in exported.graph.node] for exported in delegate.models]


def test_each_partition_has_its_own_inputs_outputs_and_weights(delegate):
    delegate.unsupported_op_types = ["Abs"]
    model = parse_model(
        "g (float[n,3,4] x) => (y) { a = MatMul(x, w)  b = Abs(a)  y = Sub(b, a) }", w=generate_normal_floats(4, 5)
    )
    assert assert_delegated(delegate, model) == [["MatMul"], ["Sub"]]
    first, second = (exported.graph for exported in delegate.models)
    assert [entry.name for entry in (*first.initializer, *second.input, *second.initializer)] == ["w", "b", "a"]
    assert [dim.dim_value or bool(dim.dim_param) for dim in second.input[0].type.tensor_type.shape.dim] == [True, 3, 5]


def test_weights_are_shared_and_the_sessions_graph_is_unchanged(delegate):
    create_session(
        parse_model("g (float[n,4] x) => (y) { y = MatMul(x, w) }", w=generate_normal_floats(4, 500)), ["Delegate"]
    )
    (part,) = delegate.partitions
    ((value, weight),) = part.weights.items()
    model = partition_model(part)
    assert model.graph.initializers["w"].const_value is weight
    assert [use.node for use in value.uses()] == [part.nodes[0].source]


def test_calls_are_inlined_with_their_own_attributes(delegate):
    body = format_function("F <slope> (a) => (b) { t = LeakyRelu <alpha: float = @slope> (a)  b = Neg(t) }")
    text = "g (float[n,3,4] x) => (y) { t = local.F <slope = 0.5> (x)  y = local.F <slope = 3.0> (t) }"
    assert assert_delegated(delegate, parse_model(text + body)) == [["LeakyRelu", "Neg"] * 2]


@pytest.mark.parametrize("old", ["Softmax <axis = 1> (a)", "ReduceSum <axes = [1]> (a)", "Unsqueeze <axes = [0]> (a)"])
def test_a_node_of_an_older_opset_keeps_its_semantics(delegate, old):
    body = format_function(f"F (a) => (b) {{ b = {old} }}", opset=11)
    model = parse_model(
        "g (float[n,3,4] x) => (y, z) { t = Erf(x)  y = local.F(t)  u = local.F(x)  z = Mish(u) }" + body
    )
    assert len(assert_delegated(delegate, model)) == 1
    assert [(entry.domain, entry.version) for entry in delegate.models[0].opset_import] == [("", 18)]


def test_subgraphs_keep_their_captured_values_and_weights(delegate):
    body = format_function("F (a) => (b) { t = Exp(a)  b = Neg(t) }")
    branches = "then_branch = a () => (float[n,3,4] t) { t = Mul(v, w) }, "
    branches += "else_branch = b () => (float[n,3,4] t) <float k = {2.0}> { s = local.F(v)  t = Add(s, k) }"
    text = f"g (float[n,3,4] x, bool c) => (float[n,3,4] y) {{ v = Abs(x)  y = If <{branches}> (c) }}"
    for condition in (True, False):
        operators = assert_delegated(
            delegate, parse_model(text + body, w=generate_normal_floats(4)), X | {"c": np.array(condition)}
        )
        assert operators[-1] == ["Abs", "If"]


def test_sequences_and_omitted_inputs(delegate):
    delegate.unsupported_op_types = ["SequenceAt"]
    text = 'g (float[n,3,4] x) => (y) { c = Clip(x, "", top)  s = SequenceConstruct(c, x)  y = SequenceAt(s, i) }'
    assert_delegated(delegate, parse_model(text, top=np.float32(0.1), i=np.int64(0)))
    assert delegate.models[0].graph.output[0].type.sequence_type.elem_type.tensor_type.elem_type == 1


def test_the_inputs_of_a_node_model_are_its_non_constant_operands(delegate):
    text = "g (float[n,4] x, float[5] b) => (y) { y = Gemm(x, w, b) }"
    create_session(parse_model(text, w=generate_normal_floats(4, 5), b=generate_normal_floats(5)), ["Delegate"])
    model = tenonrt.to_proto(node_model(delegate.nodes[-1]))
    assert [entry.name for entry in model.graph.input] == ["x", "b"]
    feeds = {"x": generate_normal_floats(2, 4), "b": np.ones(5, np.float32)}
    assert_same(create_onnxruntime_session(model).run(None, feeds), [feeds["x"] @ generate_normal_floats(4, 5) + 1])


def test_passes_add_no_guards_even_while_a_plan_is_built(delegate):
    inner = parse_model("g (float[n] a, float[n] b) => (y) { s = Shape(b)  y = Expand(a, s) }")
    changes_per_claim = []
    delegate.claim = lambda node: changes_per_claim.append(tenonrt.optimize_model(inner).changes) or Claim()
    assert_delegated(delegate, parse_model("g (float[n,3,4] x) => (y) { y = Neg(x) }"))
    assert changes_per_claim == [[]]


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_split_between_providers(delegate, seed):
    graph = build_random_graph(seed)
    delegate.unsupported_op_types = ["Add", "Transpose", "Concat"]
    actual = create_session(graph.model, ["Delegate"]).run(None, graph.feeds[3])
    assert_matches(actual, create_session(graph.model).run(None, graph.feeds[3]), GRAPH_TOLERANCE)
    assert delegate.models
