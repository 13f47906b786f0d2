"""Whichever runtime writes or reads a `.ort` file, the outputs equal those of onnxruntime on the ONNX model."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_state
from onnxruntime.tools.ort_format_model.ort_flatbuffers_py.fbs import InferenceSession as ort_schema

import tenonrt
import tenonrt_contrib
from tenonrt_ort_format.kernel_type_resolver import get_operator_signature
from tenonrt_testing import node_cases
from tenonrt_testing.comparison import assert_matches
from tests.benchmarks.accuracy import measure_float_accuracy, measure_quantized_accuracy
from tests.benchmarks.cases import make_padded_token_generator
from tests.benchmarks.models import get_model_path
from tests.plugins.ort_format.writers import (
    ONNXRUNTIME_LEVELS,
    write_with_onnxruntime,
    write_with_save_model,
    write_with_session,
)
from tests.support.compiler import build_options
from tests.support.models import (
    assert_same,
    create_onnxruntime_session,
    create_session,
    format_function,
    generate_normal_floats,
    parse_model,
    to_int64,
)

CONTRIB = "com.microsoft"
X = {"x": generate_normal_floats(2, 3)}
SIGNATURE = "g(float[N, 3] x) => (float[N, 3] y)"


def build_sparse_model():
    model = parse_model(f"{SIGNATURE} {{y = MatMul(x, w)}}")
    values = numpy_helper.from_array(generate_normal_floats(2), "w")
    indices = numpy_helper.from_array(to_int64([1, 8]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3, 3]))
    return model


def build_contrib_model(text, **tensors):
    model = parse_model(text, **tensors)
    model.opset_import.add(domain=CONTRIB, version=1)
    return model


MODELS = {
    "weights": (
        parse_model(
            f"{SIGNATURE} {{h = MatMul(x, w) i = Add(h, b) y = Relu(i)}}",
            w=generate_normal_floats(3, 3),
            b=generate_normal_floats(3),
        ),
        X,
    ),
    "constants": (f"{SIGNATURE} {{a = Constant<value_floats = [1.0, 2.0, 3.0]>() y = Mul(x, a)}}", X),
    "zeros": (f"{SIGNATURE} {{h = LeakyRelu<alpha = 0.0>(x) y = Softmax<axis = 0>(h)}}", X),
    "optional": (f"{SIGNATURE} <float top = {{0.5}}> {{y = Clip(x, , top)}}", X),
    "variadic": ("g(float[N, 3] x) => (float[?, 3] y, z) {y = Concat<axis = 0>(x, x, x) z = Sum(x, x)}", X),
    "function_body": (f"{SIGNATURE} {{h = HardSwish(x) i = Mish(h) y = CastLike(i, x)}}", X),
    "function": (f"{SIGNATURE} {{y = local.Twice(x)}} {format_function('Twice(a) => (b) {b = Add(a, a)}')}", X),
    "sparse": (build_sparse_model(), X),
    "overridable": (
        parse_model("g(float[N, 3] x, float[3] b) => (y) {y = Add(x, b)}", b=generate_normal_floats(3)),
        X | {"b": X["x"][0]},
    ),
    "strings": (
        parse_model("g(int64[N] x) => (string[N] y) {y = Gather(w, x)}", w=np.array(["", "né", "a\0b"], object)),
        {"x": to_int64([2, 0, 1])},
    ),
    "sequence": ("g(float[N, 3] x) => (seq(float[?, 3]) y) {s = SplitToSequence(x) y = SequenceErase(s)}", X),
    "map": (
        """g(float[N, 3] x) => (seq(map(string, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "c"]>(x)
        }""",
        X,
    ),
    "subgraphs": (
        parse_model(
            """g(float[N, 3] x, int64 n, bool c) => (float[N, 3] y) {
                far = Neg(x)
                y = Loop(n, , x)<body = step(int64 i, bool go, float[N, 3] a) => (bool on, float[N, 3] b) {
                    on = Identity(go)
                    b = If(c)<
                        then_branch = yes() => (float[N, 3] p) <float k = {2.0}> {m = Mul(a, k) p = Add(m, far)},
                        else_branch = no() => (float[N, 3] q) {q = Add(a, w)}
                    >
                }>
            }""",
            w=generate_normal_floats(3),
        ),
        X | {"n": to_int64(3), "c": np.array(True)},
    ),
    "contrib": (
        build_contrib_model("g(int32[N] x) => (y) {h = com.microsoft.MurmurHash3<positive = 0>(x) y = Neg(h)}"),
        {"x": np.arange(4, dtype=np.int32)},
    ),
    "old_opset": (
        parse_model(f"{SIGNATURE} {{y = LayerNormalization(x, w, w)}}", opset=14, w=generate_normal_floats(3)),
        X,
    ),
}
parametrize_writers = pytest.mark.parametrize(
    "write", [write_with_onnxruntime, write_with_save_model, write_with_session]
)


@parametrize_writers
@pytest.mark.parametrize("name", MODELS)
def test_both_runtimes_run_the_file(name, write, tmp_path):
    model, feeds = MODELS[name]
    path = tmp_path / "model.ort"
    expected = create_onnxruntime_session(model).run(None, feeds)
    assert write(model, path).read_bytes()[4:8] == b"ORTM"
    for session in (create_session(path), create_onnxruntime_session(path)):
        actual = session.run(None, feeds)
        if name == "map":
            np.testing.assert_equal(actual, expected)
        else:
            assert_same(actual, expected)


@pytest.mark.parametrize(
    ("write", "read"),
    [(write_with_onnxruntime, tenonrt.InferenceSession), (write_with_session, onnxruntime.InferenceSession)],
    ids=["onnxruntime-to-tenonrt", "tenonrt-to-onnxruntime"],
)
@pytest.mark.parametrize("model", ["minilm", pytest.param("minilm_int8", marks=pytest.mark.full)])
def test_minilm_at_the_extended_level(model, write, read, tmp_path):
    feeds = make_padded_token_generator(3, 17)(np.random.default_rng(0))
    path = write(get_model_path(model), tmp_path / "minilm.ort")
    actual = read(path).run(None, feeds)
    expected = create_onnxruntime_session(get_model_path(model)).run(None, feeds)
    if model == "minilm":
        assert measure_float_accuracy([actual], [expected]).error_ratio < 1
    else:
        unquantized = create_onnxruntime_session(get_model_path("minilm")).run(None, feeds)
        assert measure_quantized_accuracy([actual], [expected], [unquantized]).error_ratio < 1


@parametrize_writers
def test_metadata_and_signature_round_trip(write, tmp_path):
    model = parse_model("g(float[N, 0, ?] x, float s) => (float[N, 0, ?] y) {y = Mul(x, s)}")
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    fields = {"producer_name": "p", "producer_version": "1", "domain": "d", "model_version": 7, "doc_string": "é"}
    model.MergeFrom(onnx.ModelProto(**fields, metadata_props=[{"key": "k", "value": "v"}], graph={"doc_string": "g"}))
    path = write(model, tmp_path / "model.ort")
    loaded = tenonrt.to_proto(tenonrt.load_model(path))
    metadata = create_onnxruntime_session(path).get_modelmeta()
    assert {name: getattr(loaded, name) for name in fields} == fields
    assert (loaded.metadata_props, loaded.graph.doc_string) == (model.metadata_props, "g")
    assert loaded.graph.input == model.graph.input
    assert (metadata.version, metadata.graph_description, metadata.custom_metadata_map) == (7, "g", {"k": "v"})


@parametrize_writers
def test_packed_weights_are_read_although_onnxruntime_only_writes_them(write, tmp_path):
    model = "g(float x) => (float[3] y) <int4[3] w = {225, 7}> {y = DequantizeLinear(w, x)}"
    session = create_session(write(model, tmp_path / "model.ort"))
    assert session.run(None, {"x": np.array(2, np.float32)})[0].tolist() == [2, -4, 14]


def test_sparse_weights_stay_sparse(tmp_path):
    graph = (
        ort_schema.InferenceSession.GetRootAs(
            write_with_save_model(build_sparse_model(), tmp_path / "m.ort").read_bytes()
        )
        .Model()
        .Graph()
    )
    assert (graph.InitializersLength(), graph.SparseInitializersLength()) == (0, 1)


@pytest.mark.parametrize("name", ["optional", "variadic", "subgraphs", "sequence"])
def test_the_file_has_what_a_minimal_build_cannot_infer(name, tmp_path):
    """The installed full build would infer these fields, so they are compared with the file that it writes."""

    def describe_graph(graph):
        nodes = sorted((graph.Nodes(i) for i in range(graph.NodesLength())), key=lambda node: node.Outputs(0))
        edges = {edge.NodeIndex(): edge for edge in map(graph.NodeEdges, range(graph.NodeEdgesLength()))}
        values = [graph.NodeArgs(i) for i in range(graph.NodeArgsLength())]
        yield {value.Name(): value.Type().ValueType() for value in values if value.Name()}
        for node in nodes:
            edge = edges[node.Index()]
            attributes = [node.Attributes(i) for i in range(node.AttributesLength())]
            yield (
                node.SinceVersion(),
                node.InputArgCountsAsNumpy().tolist(),
                {attribute.Name() for attribute in attributes},
            )
            yield {node.ImplicitInputs(i) for i in range(node.ImplicitInputsLength())}
            yield edge.InputEdgesLength(), edge.OutputEdgesLength()
            yield {attribute.Name(): list(describe_graph(attribute.G())) for attribute in attributes if attribute.G()}

    model = MODELS[name][0]
    paths = (
        write_with_save_model(model, tmp_path / "a.ort"),
        write_with_onnxruntime(model, tmp_path / "b.ort", ONNXRUNTIME_LEVELS.ORT_DISABLE_ALL),
    )
    actual, expected = (
        list(describe_graph(ort_schema.InferenceSession.GetRootAs(p.read_bytes()).Model().Graph())) for p in paths
    )
    assert actual == expected


def test_the_resolver_lists_each_type_variable_of_onnxruntimes_contrib_kernels():
    schemas = {
        schema.name: schema for schema in onnxruntime_state.get_all_operator_schema() if schema.domain == CONTRIB
    }
    op_types = {operator.op_type for operator in tenonrt_contrib.tenonrt_operators() if operator.domain == CONTRIB}
    kernels = [
        kernel
        for kernel in onnxruntime_state.get_all_opkernel_def()
        if kernel.domain == CONTRIB and kernel.op_name in op_types
    ]
    assert len(kernels) > 20
    for kernel in kernels:
        schema = schemas[kernel.op_name]
        variables = get_operator_signature(CONTRIB, kernel.op_name, 1).variables
        for name in kernel.type_constraints:
            formals = [
                (schema.inputs, schema.outputs)[is_output][index] for is_output, index in variables.get(name, ())
            ]
            assert formals, (kernel.op_name, name)
            assert all(name in (formal.typeStr, formal.name) for formal in formals), (kernel.op_name, name)


@pytest.mark.parametrize(
    ("name", "entry", "is_ort"),
    [("m.ORT", "", True), ("m.onnx", "", False), ("m.onnx", "ORT", True), ("m.ort", "ONNX", False)],
)
def test_the_config_entry_or_else_the_extension_selects_the_format(name, entry, is_ort, tmp_path):
    model = MODELS["weights"][0]
    path = tmp_path / name
    create_session(model, settings=build_options({"session.save_model_format": entry}, optimized_model_filepath=path))
    assert (path.read_bytes()[4:8] == b"ORTM") == is_ort
    for session in (
        create_session(path, settings=build_options({"session.load_model_format": entry})),
        create_session(path.read_bytes()),
    ):
        assert_same(session.run(None, X), create_onnxruntime_session(model).run(None, X))


def test_saving_does_not_modify_the_model(tmp_path):
    model = tenonrt.load_model(parse_model(MODELS["function"][0]))
    before = tenonrt.to_proto(model)
    tenonrt.save_model(model, tmp_path / "model.ort")
    assert tenonrt.to_proto(model) == before


def assert_passes_case(session, case):
    inputs, outputs = case.data_sets[0]
    feeds = [np.asarray(value) if isinstance(value, np.generic) else value for value in inputs]
    results = session.run(None, dict(zip([arg.name for arg in session.get_inputs()], feeds)))
    for result, expected in zip(results, outputs, strict=True):
        assert_matches(result, expected, case.tolerance, case.name)


@pytest.mark.full
def test_node_cases_pass_in_both_directions(tmp_path):
    """Covers the cases that onnxruntime passes from its own file. It has few float16 kernels, and casts only ONNX."""
    passed_count = 0
    for case in node_cases():
        if any(part in case.name for part in ("expanded", "float16", "fp16", "linear_attention")):
            continue
        try:
            assert_passes_case(
                create_onnxruntime_session(
                    write_with_onnxruntime(onnx.load_from_string(case.model), tmp_path / "onnxruntime.ort")
                ),
                case,
            )
        except Exception:
            continue
        assert_passes_case(create_session(tmp_path / "onnxruntime.ort"), case)
        assert_passes_case(
            create_onnxruntime_session(
                write_with_save_model(onnx.load_from_string(case.model), tmp_path / "tenonrt.ort")
            ),
            case,
        )
        passed_count += 1
    assert passed_count > 1000
