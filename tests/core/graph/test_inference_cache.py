"""Caching across equal nodes, and reading Constant nodes as initializers, must not change any result."""

from unittest import mock

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt._graph import rewriter
from tenonrt._graph.expansion import walk_nested_nodes
from tenonrt._graph.shape_inference import TypedGraph, infer_graph
from tenonrt._shapes.guards import has_shape_env
from tenonrt.dims import UnbackedSymbol, format_dim
from tenonrt.plugin import operator, require_equal
from tenonrt_cpu.provider import CpuProvider
from tests.support.compiler import build_unoptimized_options
from tests.support.models import (
    assert_matches_onnxruntime,
    assert_same,
    create_session,
    generate_normal_floats,
    parse_model,
)


def test_nodes_that_differ_in_an_attribute_or_a_small_input_keep_their_own_types():
    model = """g (float[2, 3, n] x) => (a, b, c, d) <int64[1] i = {0}, int64[1] j = {1}> {
        a = Transpose <perm = [1, 0, 2]> (x)  b = Transpose <perm = [2, 1, 0]> (x)
        c = ReduceSum(x, i)  d = ReduceSum(x, j) }"""
    assert_matches_onnxruntime(parse_model(model), {"x": generate_normal_floats(2, 3, 4)})


def test_equal_nodes_have_distinct_unbacked_symbols():
    model = parse_model(
        "g (float[3] x, float[3] y) => (z) { a = NonZero(x)  b = NonZero(y)  z = Concat <axis = 1> (a, b) }"
    )
    assert_matches_onnxruntime(model, {"x": np.float32([1, 0, 0]), "y": np.float32([0, 2, 3])})


@pytest.mark.parametrize(
    ("claims_by_types", "expected_op_types"), [(True, ["Exp", "Sin"]), (False, ["Exp", "Sin", "Exp", "Sin"])]
)
def test_equal_nodes_are_offered_once_if_the_provider_allows(monkeypatch, claims_by_types, expected_op_types):
    offered_op_types = []
    original_claim = CpuProvider.claim
    monkeypatch.setattr(CpuProvider, "claims_by_types", claims_by_types)
    monkeypatch.setattr(
        CpuProvider, "claim", lambda self, node: offered_op_types.append(node.op_type) or original_claim(self, node)
    )
    create_session("g (float[3] x) => (y) { a = Exp(x)  b = Sin(a)  c = Exp(b)  y = Sin(c) }", ["CPUExecutionProvider"])
    assert offered_op_types == expected_op_types


@pytest.mark.parametrize("settings", [None, build_unoptimized_options()])
def test_a_constant_node_can_be_fetched_but_not_fed(settings):
    constants = "c = Constant <value = float[2] {1, 2}> ()  d = Constant <value = float[1] {3}> ()"
    session = create_session(f"g (float[2] x) => (y, d) {{ {constants}  y = Add(x, c) }}", settings=settings)
    expected = [np.float32([1, 2]), np.float32([3]), generate_normal_floats(2) + np.float32([1, 2])]
    assert_same(session.run(["c", "d", "y"], {"x": generate_normal_floats(2)}), expected)
    with pytest.raises(tenonrt.InvalidArgument, match="no input 'c'"):
        session.run(None, {"x": generate_normal_floats(2), "c": generate_normal_floats(2)})


@pytest.mark.parametrize("name", ["x", "c"])
def test_a_constant_node_cannot_redefine_a_name(name):
    constants = "".join(f"{output_name} = Constant <value = float[2] {{1, 2}}> ()  " for output_name in ("c", name))
    with pytest.raises(tenonrt.InvalidGraph):
        create_session(f"g (float[2] x) => (y) {{ {constants} y = Add(x, c) }}")


def build_layers(op_type, layer_count):
    nodes = "  ".join(f"x{index + 1} = test.{op_type}(x{index})" for index in range(layer_count))
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21, "test" : 1]> g (float[n, 3] x0) => (x{layer_count}) {{ {nodes} }}'
    )


def run_with_operators(model, operators, x):
    options = tenonrt.SessionOptions()
    for definition in operators:
        options.register_custom_ops_library(definition)
    session = tenonrt.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, {"x0": x})


@pytest.mark.parametrize("layer_count", [2, 12])
def test_each_equal_layer_adds_one_trace(layer_count):
    namespaces = []

    @operator("Halve", domain="test")
    def halve(xp, x):
        namespaces.append(xp)
        return x * 0.5

    x = generate_normal_floats(2, 3)
    assert_same(run_with_operators(build_layers("Halve", layer_count), [halve], x), [x * 0.5**layer_count])
    # The first layer is also traced to validate the model, to infer the plan's types, and for the provider's claim.
    assert len(namespaces) == layer_count + 3


@pytest.mark.parametrize("layer_count", [2, 12])
def test_equal_layers_are_expanded_once_for_validation_and_once_for_the_plan(layer_count):
    expanded_op_types = []

    @operator("Double", domain="test")
    def double(op, x):
        expanded_op_types.append("Double")
        return op.Mul(x, op.constant(2, np.float32))

    @operator("Layer", domain="test")
    def layer(op, x):
        expanded_op_types.append("Layer")
        return op.Neg(op.Double(x, domain="test"))

    x = generate_normal_floats(2, 3)
    assert_same(run_with_operators(build_layers("Layer", layer_count), [double, layer], x), [x * (-2) ** layer_count])
    assert expanded_op_types == ["Layer", "Double"] * 2


def test_an_expansion_that_reads_its_node_is_built_for_each():
    @operator("AddIndex", domain="test")
    def add_index(op, x, *, node):
        return op.Add(x, op.constant(int(node.outputs[0].name[1:]), np.float32))

    x = np.zeros((2, 3), np.float32)
    assert_same(run_with_operators(build_layers("AddIndex", 3), [add_index], x), [x + 6])


def test_an_error_in_a_copied_expansion_names_its_own_caller():
    @operator("Lookup", domain="test")
    def lookup(op, x):
        table = op.constant([0, 5], np.float32)
        return op.Gather(table, op.Cast(x, to=onnx.TensorProto.INT64))

    with pytest.raises(tenonrt.InvalidArgument, match="Lookup that makes 'x2', in its Gather"):
        run_with_operators(build_layers("Lookup", 2), [lookup], np.ones((2, 3), np.float32))


def create_cached_layers(cache_shapes, operators):
    """Layer `i` reads `x{i}` and the input `c{i}`, whose dynamic dims are symbols of that layer alone."""
    inputs = ", ".join(f"float[{shape}] c{index}" for index, shape in enumerate(cache_shapes))
    nodes = "  ".join(f"x{index + 1} = test.Layer(x{index}, c{index})" for index in range(len(cache_shapes)))
    graph = f"g (float[?, 3] x0, {inputs}) => (x{len(cache_shapes)}) {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "test" : 1]> {graph}')
    options = build_unoptimized_options()
    for definition in operators:
        options.register_custom_ops_library(definition)
    return tenonrt.InferenceSession(model.SerializeToString(), options, ["ReferenceExecutionProvider"])


@pytest.mark.parametrize("layer_count", [3, 12])
def test_validation_shares_an_expansion_between_layers_with_distinct_symbols(layer_count):
    validated_shapes = []

    @operator("Layer", domain="test")
    def layer(op, x, cache):
        if not has_shape_env():
            validated_shapes.append(op.type_of(cache).shape)
        return op.Add(x, cache)

    session = create_cached_layers(["?, 3"] * layer_count, [layer])
    # The result of the first layer has an unbacked symbol, so the second layer's input types differ from the first's.
    assert len(validated_shapes) == 2
    feeds = {f"c{index}": np.full((1 + index % 2, 3), index, np.float32) for index in range(layer_count)}
    actual = session.run(None, {"x0": np.zeros((1, 3), np.float32), **feeds})
    assert_same(actual, [np.full((2, 3), sum(range(layer_count)), np.float32)])


def test_each_layer_with_distinct_symbols_gets_its_own_guards():
    @operator("Layer", domain="test")
    def layer(op, x, cache):
        require_equal(op.type_of(cache).shape[0], 2, "the row count of the cache and 2")
        return op.Neg(x)

    session = create_cached_layers(["?, 3"] * 2, [layer])
    x = generate_normal_floats(2, 3)
    assert_same(session.run(None, {"x0": x, "c0": x, "c1": x}), [x])
    with pytest.raises(tenonrt.InvalidArgument, match=r"Layer that makes 'x2'.*row count of the cache"):
        session.run(None, {"x0": x, "c0": x, "c1": x[:1]})


def test_a_layer_with_an_invalid_static_dim_is_refused_after_valid_layers():
    @operator("Layer", domain="test")
    def layer(op, x, cache):
        return op.Add(x, cache)

    with pytest.raises(tenonrt.InvalidGraph, match=r"Layer that makes 'x4'.*do not broadcast"):
        create_cached_layers(["?, 3", "?, 3", "?, 3", "?, 4"], [layer])


def test_a_renamed_expansion_has_the_types_that_inference_gives(monkeypatch):
    @operator("Append", domain="test")
    def append(op, x, cache):
        return op.Concat(cache, op.Add(x, cache), axis=0)

    @operator("Layer", domain="test")
    def layer(op, x, cache):
        appended = op.Append(x, cache, domain="test")
        return op.Add(x, op.Reshape(appended, op.Shape(appended)))

    def format_validated_types():
        """Numbers the unbacked symbols in order of first appearance, since their names differ between loads."""
        with mock.patch.object(rewriter, "infer_graph", side_effect=record_graph):
            create_cached_layers(["?, 3"] * 4, [append, layer])
        numbers = {}

        def format_symbol(symbol):
            return f"u{numbers.setdefault(symbol, len(numbers))}" if isinstance(symbol, UnbackedSymbol) else str(symbol)

        formatted_types = []
        for node in walk_nested_nodes(graphs.pop(0).nodes):
            for tensor in filter(None, (*node.input_types, *node.output_types)):
                elements = [] if tensor.static_value is None else tensor.static_value.ravel().tolist()
                formatted_types.append([format_dim(dim, format_symbol) for dim in (*tensor.shape, *elements)])
        graphs.clear()
        return formatted_types

    def record_graph(*arguments, **keywords):
        graphs.append(infer_graph(*arguments, **keywords))
        return graphs[-1]

    graphs = []
    actual = format_validated_types()
    monkeypatch.setattr(TypedGraph, "_expand_by_template", TypedGraph._expand_and_infer)
    assert actual == format_validated_types()
