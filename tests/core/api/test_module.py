"""Build information, operator schemas, model metadata, and the `onnx.backend` interface."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_state

import tenonrt
from tenonrt import backend
from tenonrt.plugin import Array, Formal, ProviderFactory, like_input, operator
from tests.support.models import (
    assert_same,
    create_onnxruntime_session,
    create_session,
    generate_normal_floats,
    parse_model,
)

DIFFERENCE = "g (float[n] a, float[n] b) => (y) { y = Sub(a, b) }"
A = generate_normal_floats(3)
B = generate_normal_floats(3) * 3


@pytest.mark.parametrize("is_populated", [False, True])
def test_metadata_matches_onnxruntime(is_populated):
    model = parse_model(DIFFERENCE)
    if is_populated:
        model.producer_name, model.domain, model.doc_string, model.graph.doc_string = "abcd"
        model.model_version = 7
        model.metadata_props.add(key="labels", value="cat,dog")
    session = create_session(model)
    expected = create_onnxruntime_session(model).get_modelmeta()
    session.get_modelmeta().custom_metadata_map["changed"] = "by the caller"
    actual = dataclasses.asdict(session.get_modelmeta())
    assert actual == {name: getattr(expected, name) for name in actual}


def test_an_unknown_keyword_is_a_warning(caplog):
    create_session(DIFFERENCE, sess_option=None)
    assert "sess_option" in caplog.text


def test_build_information_reflects_the_installed_plugins(plug, capsys):
    plug()
    assert (tenonrt.get_device(), backend.supports_device("CUDA")) == ("CPU", False)
    plug(providers=[ProviderFactory("CUDAExecutionProvider", print, priority=90)])
    assert (tenonrt.get_device(), backend.supports_device("CUDA:1")) == ("GPU", True)
    assert tenonrt.get_all_providers() == ["CUDAExecutionProvider", "ReferenceExecutionProvider"]
    tenonrt.print_debug_info()
    printed = capsys.readouterr().out
    assert f"tenonrt {tenonrt.get_version_string()}" in tenonrt.get_build_info() in printed
    assert "trial (tenonrt_on_trial): loaded" in printed


def summarize_schema(schema):
    parameters = [
        (x.name, x.typeStr, x.types, x.option.name, x.isHomogeneous) for x in [*schema.inputs, *schema.outputs]
    ]
    attributes = {name: (x.type.name, x.required, x._default_value) for name, x in schema.attributes.items()}
    constraints = [(x.type_param_str, set(x.allowed_type_strs)) for x in schema.type_constraints]
    counts = schema.min_input, schema.max_input, schema.min_output, schema.max_output
    return parameters, attributes, constraints, counts, schema.deprecated


def test_schemas_match_onnxruntime():
    actual = {(entry.domain, entry.name, entry.since_version): entry for entry in tenonrt.get_all_operator_schema()}
    op_types = {"LeakyRelu", "Concat", "LSTM", "Scatter", "LinearRegressor"}
    compared = [
        entry
        for entry in onnxruntime_state.get_all_operator_schema()
        if entry.name in op_types and "com." not in entry.domain
    ]
    assert len(compared) > len(op_types)
    for schema in compared:
        assert summarize_schema(actual[schema.domain, schema.name, schema.since_version]) == summarize_schema(schema)
    assert {name for name in dir(schema) if name[0] != "_"} <= set(dir(actual["com.microsoft", "FusedMatMul", 1]))


def test_a_plugins_operator_has_a_schema(plug):
    @operator("Blend", domain="local", since=2, shape=like_input)
    def blend(
        xp,
        x: Annotated[Array, Formal("float32", "T")],
        mask=None,
        *rest,
        mode: str,
        gain: float = 2,
        axes: Sequence[int] = (),
    ):
        """Blends."""

    plug(operators=[blend])
    (schema,) = [entry for entry in tenonrt.get_all_operator_schema() if entry.domain == "local"]
    assert (schema.name, schema.since_version, schema.doc, schema.min_input) == ("Blend", 2, "Blends.", 1)
    assert schema.is_infinite(schema.max_input)
    assert [entry.option.name for entry in schema.inputs] == ["Single", "Optional", "Variadic"]
    assert summarize_schema(schema)[2] == [("T", {"tensor(float)"})]
    attributes = {name: (entry.type.name, entry.required) for name, entry in schema.attributes.items()}
    assert attributes == {"mode": ("STRING", True), "gain": ("FLOAT", False), "axes": ("INTS", False)}
    assert schema.attributes["gain"].default_value.f == 2


def test_the_backend_runs_models_and_nodes():
    model = parse_model(DIFFERENCE)
    for source in (model, model.SerializeToString(), create_session(model)):
        assert_same(backend.run(source, [A, B]), [A - B])
    assert_same(backend.prepare(model).run({"b": A, "a": B}), [B - A])
    assert_same(backend.run(parse_model("g (float[n] x) => (y) { y = Neg(x) }"), A), [-A])
    assert_same(backend.run_node(onnx.helper.make_node("Clip", ["x", "", "top"], ["y"]), [A, A[0]]), [A.clip(max=A[0])])


def test_backend_keywords_set_options():
    prepared = backend.prepare(parse_model(DIFFERENCE), "CPU", intra_op_num_threads=1, rtol=0.1)
    assert prepared.session.get_session_options().intra_op_num_threads == 1
    with pytest.raises(tenonrt.Fail, match="terminate"):
        prepared.run([A, B], terminate=True)
    with pytest.raises(tenonrt.InvalidArgument, match="3 inputs"):
        prepared.run([A, B, A])


def test_is_compatible_rejects_an_unknown_device_or_operator():
    assert backend.is_compatible(parse_model(DIFFERENCE))
    assert not backend.is_compatible(parse_model(DIFFERENCE), "TPU")
    assert not backend.is_compatible(parse_model("g (float x) => (y) { y = local.Unknown(x) }"))
