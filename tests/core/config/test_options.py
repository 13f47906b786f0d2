"""Options that change the model or its plans, and the validation of options."""

import copy
import json
import weakref

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt import ExecutionMode, ExecutionOrder, InvalidArgument, RunOptions, SessionOptions
from tenonrt.plugin import ProviderFactory
from tests.support.compiler import LEVELS, build_options, build_unoptimized_options
from tests.support.models import RecordingProvider, assert_same, create_session, generate_normal_floats, parse_model

SCALED = "g (float[n,m] x) => (float[n,m] y) { y = Mul(x, w) }"
W = generate_normal_floats(1, 300)


@pytest.mark.parametrize(
    ("options_class", "name", "value"),
    [
        (SessionOptions, "inter_op_num_threads", 1 << 31),
        (SessionOptions, "intra_op_num_threads", 1.5),
        (SessionOptions, "execution_mode", 2),
        (SessionOptions, "execution_order", "DEFAULT"),
        (SessionOptions, "enable_profiling", "no"),
        (SessionOptions, "enable_mem_reuse", None),
        (SessionOptions, "profile_file_prefix", 3),
        (SessionOptions, "logid", b"id"),
        (RunOptions, "terminate", 2),
        (RunOptions, "log_verbosity_level", -1),
    ],
)
def test_an_invalid_value_is_rejected_and_changes_nothing(options_class, name, value):
    settings = options_class()
    with pytest.raises(InvalidArgument, match=name):
        setattr(settings, name, value)
    assert settings == options_class()


def test_a_misspelt_option_is_an_error():
    with pytest.raises(AttributeError):
        SessionOptions().enable_profilling = True


def test_options_of_the_wrong_class_are_rejected():
    with pytest.raises(TypeError, match="SessionOptions"):
        create_session(parse_model(SCALED, w=W), settings=RunOptions())
    with pytest.raises(TypeError, match="RunOptions"):
        create_session(parse_model(SCALED, w=W)).run(None, {"x": W}, SessionOptions())


def test_providers_see_the_options_and_the_run_entries(plug):
    received = []
    provider = RecordingProvider()
    compile_part = provider.compile
    provider.compile = lambda part: lambda x, call: received.append(call.run.options) or compile_part(part)(x, call)
    plug(providers=[ProviderFactory("A", lambda settings: received.append(settings.session) or provider)])
    run = RunOptions(only_execute_path_to_fetches=True, training_mode=True)
    run.add_run_config_entry("gpu_graph_id", "3")
    session = create_session(parse_model(SCALED, w=W), "A", build_options(use_deterministic_compute=True))
    assert_same(session.run(None, {"x": W}, run), [W * W])
    assert (received[0].use_deterministic_compute, received[1].get_run_config_entry("gpu_graph_id")) == (True, "3")
    with pytest.raises(RuntimeError, match="absent"):
        run.get_run_config_entry("absent")


def test_a_copy_of_run_options_has_its_own_terminate_flag():
    original = RunOptions()
    copy.copy(original).terminate = True
    assert_same(create_session(parse_model(SCALED, w=W)).run(None, {"x": W}, original), [W * W])


def build_denoted_model(text=SCALED):
    model = parse_model(text, w=W)
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    return model


@pytest.mark.parametrize(("by", "key"), [("name", "n"), ("denotation", "Data_Batch")])
def test_an_overridden_dimension_is_static(recorder, by, key):
    settings = SessionOptions()
    getattr(settings, f"add_free_dimension_override_by_{by}")(key, 4)
    settings.add_free_dimension_override_by_name("unknown", 1)
    session = create_session(build_denoted_model(), ["Recorder"], settings)
    assert (session.get_inputs()[0].shape, session.get_outputs()[0].shape[0]) == ([4, "m"], 4)
    assert recorder.partitions[0].nodes[0].input_types[0].shape[0] == 4
    with pytest.raises(InvalidArgument, match="expects size 4"):
        session.run(None, {"x": W})


def test_an_override_must_not_contradict_the_model():
    settings = SessionOptions()
    with pytest.raises(InvalidArgument, match="0 or more"):
        settings.add_free_dimension_override_by_name("n", -1)
    settings.add_free_dimension_override_by_denotation("DATA_BATCH", 4)
    with pytest.raises(InvalidArgument, match=r"has size 2.*with 4"):
        create_session(build_denoted_model(SCALED.replace("n,", "2,")), settings=settings)


def test_an_added_initializer_is_used_and_not_copied(recorder):
    settings = SessionOptions()
    replacement = W + 1
    settings.add_initializer("w", tenonrt.OrtValue.ortvalue_from_numpy(replacement))
    settings.add_initializer("of another model", W)
    assert_same(create_session(parse_model(SCALED, w=W), ["Recorder"], settings).run(None, {"x": W}), [W * replacement])
    (weight,) = recorder.partitions[0].weights.values()
    assert np.shares_memory(weight.numpy(), replacement)
    with pytest.raises(InvalidArgument, match="already"):
        settings.add_initializer("w", replacement)


@pytest.mark.parametrize(("wrong", "message"), [(W.T, r"\[300, 1\]"), (W.astype("f8"), "double"), (3, "not int")])
def test_an_added_initializer_must_have_the_declared_type(wrong, message):
    settings = SessionOptions()
    with pytest.raises(InvalidArgument, match=message):
        settings.add_initializer("w", wrong)
        create_session(parse_model(SCALED, w=W), settings=settings)


def test_external_initializers_need_no_file(tmp_path):
    onnx.save(parse_model(SCALED, w=W), tmp_path / "m.onnx", save_as_external_data=True, location="data")
    (tmp_path / "data").unlink()
    settings = SessionOptions()
    settings.add_external_initializers(["w"], [W + 1])
    for source in (tmp_path / "m.onnx", (tmp_path / "m.onnx").read_bytes()):
        assert_same(create_session(source, settings=settings).run(None, {"x": W}), [W * (W + 1)])
    with pytest.raises(InvalidArgument, match="2 names"):
        settings.add_external_initializers(["a", "b"], [W])
    settings.add_external_initializers(["stray"], [W])
    with pytest.raises(InvalidArgument, match="no initializer 'stray'"):
        create_session(tmp_path / "m.onnx", settings=settings)


@pytest.mark.parametrize(
    ("order", "nodes"),
    [
        (ExecutionOrder.DEFAULT, "Neg Abs Exp Sin Shape"),
        (ExecutionOrder.PRIORITY_BASED, "Neg Shape Abs Exp Sin"),
        (ExecutionOrder.MEMORY_EFFICIENT, "Neg Exp Shape Abs Sin"),
    ],
)
def test_execution_order_sorts_the_nodes(recorder, order, nodes):
    graph = "g (float[n] x) => (c, d, s) { a = Neg(x) b = Abs(x) c = Exp(a) d = Sin(b) s = Shape(a) }"
    settings = build_unoptimized_options()
    feeds = {"x": generate_normal_floats(3)}
    settings.execution_order = order
    assert_same(create_session(graph, ["Recorder"], settings).run(None, feeds), create_session(graph).run(None, feeds))
    assert recorder.compiled_op_types == [nodes.split()]


def build_model_with_config(config):
    model = parse_model("g (float x) => (y) { y = Neg(x) }")
    model.metadata_props.add(key="ort_config", value=config if isinstance(config, str) else json.dumps(config))
    return model


def test_a_model_sets_five_options_only_when_allowed(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    allowed = {"intra_op_num_threads": 3, "inter_op_num_threads": 2, "execution_mode": 1, "enable_profiling": 1}
    allowed["graph_optimization_level"] = 1
    model = build_model_with_config(
        {"session_options": {**allowed, "optimized_model_filepath": "out.onnx", "logid": "theirs"}}
    )
    assert create_session(model).get_session_options() == SessionOptions()
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    assert create_session(model, read_config_from_model=False).get_session_options() == SessionOptions()
    requested = build_options(logid="mine")
    session = create_session(model, settings=requested)
    effective = session.get_session_options()
    assert effective == build_options(logid="mine", **allowed) != requested
    assert (effective.execution_mode, effective.graph_optimization_level) == (
        ExecutionMode.ORT_PARALLEL,
        LEVELS.ORT_ENABLE_BASIC,
    )
    assert [session.end_profiling()] == [path.name for path in tmp_path.iterdir()]


@pytest.mark.parametrize("config", ["{", "[]", {"session_options": 1}, {"session_options": {"execution_mode": 5}}])
def test_an_invalid_config_in_a_model_is_rejected(config):
    with pytest.raises(InvalidArgument, match="ort_config"):
        create_session(build_model_with_config(config), read_config_from_model=True)


def test_the_model_config_variable_is_0_or_1(monkeypatch):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "yes")
    with pytest.raises(InvalidArgument, match="0 or 1"):
        create_session(build_model_with_config({}))


def test_a_session_is_freed_with_its_last_reference():
    session = create_session(parse_model(SCALED, w=W))
    session.run(["w"], {"x": W})
    reference = weakref.ref(session)
    del session
    assert reference() is None
