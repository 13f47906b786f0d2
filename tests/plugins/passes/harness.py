"""Builds small models from text, and checks a pass's result against onnx's checker and onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tenonrt
from tenonrt_testing import assert_matches

DIM_SIZES = ({"n": 3, "m": 5}, {"n": 1, "m": 1}, {"n": 0, "m": 2})


def build_model(inputs, body, outputs="y", opset=21, **constants):
    """Constants that are lists are int64. Outputs without a type get the one that onnx infers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    proto = onnx.parser.parse_model(f"{header} test ({inputs}) => ({outputs}) {{ {body} }}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    for output, inferred in zip(proto.graph.output, onnx.shape_inference.infer_shapes(proto).graph.output):
        output.type.CopyFrom(output.type if output.HasField("type") else inferred.type)
    return proto


def generate_floats(*shape, seed=0, low=-1, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(low, 1, shape), dtype)


def generate_feeds(proto, dim_sizes):
    rng = np.random.default_rng(1)
    feeds = {}
    for value in proto.graph.input:
        tensor = value.type.tensor_type
        shape = [dim_sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype == np.bool_:
            feeds[value.name] = np.full(shape, dim_sizes["n"] == 3)
        else:
            is_integer = dtype.kind in "iu"
            feeds[value.name] = np.asarray(rng.integers(0, 128, shape) if is_integer else rng.normal(size=shape), dtype)
    return feeds


def create_oracle(proto):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def to_checked_proto(rewritten):
    """Validates the rewritten model with tenonrt's and onnx's checkers, and returns it as a ModelProto."""
    tenonrt.check_model(rewritten.model)
    proto = tenonrt.to_proto(rewritten.model)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def apply_and_check(proto, *passes):
    """Applies `passes`, or a session's default passes if there are none, and validates the model after each."""
    if not passes:
        return to_checked_proto(tenonrt.optimize_model(proto))
    for request in passes:
        proto = to_checked_proto(tenonrt.apply_passes(proto, request))
    return proto


def format_op_types(graph):
    """The nodes' operators, with each subgraph's in brackets."""
    return " ".join(
        node.op_type
        + "".join(f"[{format_op_types(attribute.g)}]" for attribute in node.attribute if attribute.HasField("g"))
        for node in graph.node
    )


def assert_same_results(before, after, dim_sizes=DIM_SIZES, tolerance=None):
    assert [value.name for value in after.graph.output] == [value.name for value in before.graph.output]
    original = create_oracle(before)
    rewritten = create_oracle(after)
    for sizes in dim_sizes:
        feeds = generate_feeds(before, sizes)
        assert_matches(rewritten.run(None, feeds), original.run(None, feeds), tolerance)


def assert_rewrites_to(before, expected, *passes, dim_sizes=DIM_SIZES, tolerance=None):
    after = apply_and_check(before, *passes)
    assert format_op_types(after.graph) == expected, format_op_types(after.graph)
    assert_same_results(before, after, dim_sizes, tolerance)
    return after


def assert_unchanged(proto, request):
    onnx.checker.check_model(proto)
    loaded = tenonrt.load_model(proto)
    before = tenonrt.to_proto(loaded)
    assert tenonrt.apply_passes(loaded, request).changes == []
    assert tenonrt.to_proto(loaded) == before


def parametrize_cases(**cases_by_id):
    """Parametrizes a test's argument `case`, with each keyword as the test id."""
    return pytest.mark.parametrize("case", cases_by_id.values(), ids=list(cases_by_id))
