"""Profiles and logs."""

import json
import logging
import time
from pathlib import Path

import numpy as np
import pytest

import tenonrt
from tests.support.compiler import LEVELS, REFERENCE, build_options
from tests.support.models import RecordingProvider, create_session, format_function, generate_normal_floats, parse_model

CPU = "CPUExecutionProvider"
LAYER = "g (float[n,8] x) => (y) { [product] p = MatMul(x, w) [bias] s = Add(p, b) [relu] y = Relu(s) }"
X = {"x": generate_normal_floats(3, 8)}


def build_dense_layer():
    return parse_model(LAYER, w=generate_normal_floats(8, 8), b=generate_normal_floats(8))


@pytest.fixture
def profiling_options(tmp_path):
    level = LEVELS.ORT_DISABLE_ALL
    return build_options(enable_profiling=True, profile_file_prefix=tmp_path / "trace", graph_optimization_level=level)


def read_events(session, category="Node"):
    return [
        event for event in json.loads(Path(session.end_profiling()).read_text()) if category in (None, event["cat"])
    ]


def read_kernel_nodes(session):
    return [sorted(event["args"]["nodes"]) for event in read_events(session)]


def test_each_kernel_of_each_run_names_the_nodes_fused_into_it(profiling_options):
    before = time.time_ns()
    session = create_session(build_dense_layer(), [CPU], profiling_options)
    for _ in range(3):
        session.run(None, X)
    events = read_events(session, None)
    assert all(event.keys() == {"cat", "pid", "tid", "dur", "ts", "ph", "name", "args"} for event in events)
    runs = [event for event in events if event["name"] == "model_run"]
    kernels = [event for event in events if event["cat"] == "Node"]
    assert len(runs) == 3
    for run, kernel in zip(runs, kernels, strict=True):
        assert run["ts"] <= kernel["ts"] < kernel["ts"] + kernel["dur"] <= run["ts"] + run["dur"]
        assert kernel["name"] == "product+bias+relu_kernel_time"
        weights = kernel["args"]["weight_bytes"]
        assert weights in (4 * 72, 4 * 136)  # A panel is 8 or 16 columns wide.
        assert kernel["args"] == {
            "nodes": ["product", "bias", "relu"],
            "op_name": "MatMul+Add+Relu",
            "provider": CPU,
            "kernel": "TiledGemm",
            "multiply_adds": 3 * 8 * 8,
            "bytes": weights + 2 * X["x"].nbytes,
            "weight_bytes": weights,
        }
    assert before <= session.get_profiling_start_time_ns() <= time.time_ns()


def test_nodes_that_a_pass_merged_keep_their_names(profiling_options):
    profiling_options.graph_optimization_level = LEVELS.ORT_ENABLE_ALL
    session = create_session(build_dense_layer(), settings=profiling_options)
    session.run(None, X)
    assert read_kernel_nodes(session) == [["bias", "product"], ["relu"]]


def test_a_long_list_of_nodes_is_shortened_only_in_the_name(profiling_options):
    profiling_options.graph_optimization_level = LEVELS.ORT_ENABLE_ALL
    body = "k = Constant <value_float = 3.0> () a = Mul(x, k) b = Exp(a) c = Identity(b) d = Exp(c) y = Sin(d)"
    session = create_session(f"g (float[n,8] x) => (y) {{ {body} }}", [CPU], profiling_options)
    session.run(None, X)
    (event,) = read_events(session)
    assert (event["name"], event["args"]["nodes"]) == ("a+...+y_kernel_time", list("abcdy"))


def test_attention_names_its_softmax(profiling_options):
    graph = "g (float[n,8] x, float[8,n] k) => (y) { s = MatMul(x, k) p = Softmax(s) y = MatMul(p, x) }"
    session = create_session(graph, [CPU], profiling_options)
    session.run(None, X | {"k": generate_normal_floats(8, 3)})
    assert ["p", "s", "y"] in read_kernel_nodes(session)


@pytest.mark.parametrize("provider", [CPU, REFERENCE])
def test_the_profile_includes_subgraphs_and_functions(profiling_options, provider):
    graph = """g (int64 n, float[3] x) => (y) { [call] t = local.Twice(x)  [loop] y = Loop (n, "", t)
        <body = b (int64 i, bool c, float[3] a) => (c, z) { [inner] z = Exp(a) }> }"""
    session = create_session(
        graph + format_function("Twice (v) => (u) { h = Softplus(v) u = Add(h, h) }"), [provider], profiling_options
    )
    session.run(None, {"n": np.array(2), "x": generate_normal_floats(3) / 9})
    assert {name for names in read_kernel_nodes(session) for name in names} - {"loop"} == {"call", "inner"}


def test_node_names_are_escaped(profiling_options):
    model = build_dense_layer()
    name = 'a", "b\\\n</script>\u2028é, in its %s {0}'
    model.graph.node[0].name = name
    session = create_session(model, settings=profiling_options)
    session.run(None, X)
    assert read_kernel_nodes(session) == [[name], ["bias"], ["relu"]]


def test_a_provider_that_records_nothing_counts_as_one_kernel(plug, profiling_options):
    provider = RecordingProvider()
    provider.compile = lambda part: lambda inputs, call: inputs
    plug(providers=[provider.build_factory("A")])
    session = create_session(build_dense_layer(), "A", profiling_options)
    session.run(None, X)
    assert read_kernel_nodes(session) == [["bias", "product", "relu"]]


def test_the_trace_is_written_once_by_end_profiling_or_when_the_session_is_freed(profiling_options, tmp_path):
    first = create_session(build_dense_layer(), settings=profiling_options)
    second = create_session(build_dense_layer(), settings=profiling_options)
    plain = create_session(build_dense_layer())
    assert Path(first.end_profiling()).name.startswith("trace_")
    first.run(None, X)
    assert (first.end_profiling(), plain.end_profiling(), plain.get_profiling_start_time_ns()) == ("", "", 0)
    del first, second
    assert len(list(tmp_path.iterdir())) == 2


def test_a_profile_that_cannot_be_written_is_kept(profiling_options, tmp_path):
    profiling_options.profile_file_prefix = tmp_path / "absent" / "trace"
    session = create_session(build_dense_layer(), settings=profiling_options)
    session.run(None, X)
    with pytest.raises(tenonrt.Fail, match="absent"):
        session.end_profiling()
    (tmp_path / "absent").mkdir()
    assert len(read_kernel_nodes(session)) == 3


def test_the_event_count_is_limited(profiling_options, monkeypatch, caplog):
    monkeypatch.setattr("tenonrt._runtime.profile.MAX_EVENTS", 5)
    session = create_session(build_dense_layer(), settings=profiling_options)
    session.run(None, X)
    assert (len(read_events(session, None)), caplog.text.count("drops further events")) == (5, 1)


def test_a_run_may_have_its_own_log_level_and_name(caplog):
    session = create_session(build_dense_layer(), [CPU], build_options(logid="model"))
    session.run(None, X)
    session.run(None, X, tenonrt.RunOptions(log_severity_level=0, logid="request"))
    session.run(None, X, tenonrt.RunOptions(logid="quiet"))
    (record,) = caplog.records
    assert record.name == "tenonrt.session.model.request"
    assert "Relu 'relu'" in record.getMessage()


@pytest.fixture
def default_log(monkeypatch):
    monkeypatch.setattr(tenonrt._config.logging, "_default_verbosity", 0)
    yield
    logging.getLogger("tenonrt").setLevel(logging.NOTSET)


def test_the_default_severity_reaches_sessions_that_have_none(default_log, caplog):
    session = create_session(build_dense_layer())
    quiet = create_session(build_dense_layer(), settings=build_options(log_severity_level=2))
    session.run(None, X)
    tenonrt.set_default_logger_severity(0)
    quiet.run(None, X)
    assert not caplog.records
    session.run(None, X)
    assert [record.levelno for record in caplog.records] == [logging.DEBUG] * len(caplog.records) != []
    with pytest.raises(tenonrt.InvalidArgument, match="0 to 4"):
        tenonrt.set_default_logger_severity(-1)


@pytest.mark.parametrize("scope", ["default", "session", "run", None])
def test_verbosity_adds_the_shapes_of_the_feeds(default_log, caplog, scope):
    tenonrt.set_default_logger_verbosity(scope == "default")
    session = create_session(
        build_dense_layer(), settings=build_options(log_severity_level=0, log_verbosity_level=scope == "session")
    )
    session.run(None, X, tenonrt.RunOptions(log_verbosity_level=scope == "run"))
    assert ("{'x': [3, 8]}" in caplog.text) == bool(scope)
