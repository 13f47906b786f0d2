"""The providers of an existing session: their options, `set_providers`, and fallback."""

import pytest

import tenonrt
from tenonrt.plugin import ProviderFactory
from tests.support.compiler import REFERENCE, build_no_fallback_options
from tests.support.models import RecordingProvider, assert_same, create_session, generate_normal_floats, parse_model

MODEL = parse_model("g (float[n] x) => (y) { y = Add(x, w) }", w=generate_normal_floats(3))
X = {"x": generate_normal_floats(3)}
Y = [2 * generate_normal_floats(3)]


def test_provider_options_are_returned_as_strings(plug):
    configured = RecordingProvider()
    configured.options = {"device_id": 0}
    plug(providers=[RecordingProvider().build_factory("A"), configured.build_factory("B")])
    session = create_session(MODEL, ["A", "B"], provider_options=[{"limit": 5}, {}])
    assert session.get_provider_options() == {"A": {"limit": "5"}, "B": {"device_id": "0"}}


def test_set_providers_needs_no_file_and_changes_nothing_if_it_fails(recorder, tmp_path):
    (tmp_path / "m.onnx").write_bytes(MODEL.SerializeToString())
    session = create_session(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").unlink()
    session.set_providers(["Recorder"], [{"a": 1}])
    with pytest.raises(tenonrt.EPFail, match="Absent"):
        session.set_providers(["Absent"])
    assert (session.get_provider_options(), recorder.compiled_op_types) == ({"Recorder": {"a": "1"}}, [["Add"]])
    assert_same(session.run(None, X), Y)


def test_packed_weights_survive_a_change_of_providers():
    w = generate_normal_floats(40, 40)
    session = create_session(
        parse_model("g (float[n,40] x) => (y) { y = MatMul(x, w) }", w=w), ["CPUExecutionProvider"]
    )
    session.run(None, {"x": w})
    session.set_providers([REFERENCE])
    assert_same(session.run(None, {"x": w}), [w @ w])


@pytest.fixture
def failing_provider(plug):
    def fail(inputs, call):
        raise tenonrt.EPFail("The device is lost")

    provider = RecordingProvider()
    provider.compile = lambda part: fail
    plug(providers=[provider.build_factory("A")])


def test_a_run_falls_back_with_a_warning_unless_fallback_is_disabled(failing_provider, caplog):
    session = create_session(MODEL, "A")
    session.disable_fallback()
    for strict_session in (
        session,
        create_session(MODEL, "A", enable_fallback=0),
        create_session(MODEL, "A", build_no_fallback_options()),
    ):
        with pytest.raises(tenonrt.EPFail):
            strict_session.run(None, X)
    session.enable_fallback()
    assert_same(session.run(None, X), Y)
    assert "A" not in session.get_providers() and "The device is lost" in caplog.text


def test_release_captured_graph_reaches_the_providers_that_implement_it(plug):
    provider = RecordingProvider()
    released = []
    provider.release_captured_graph = released.append
    plug(providers=[provider.build_factory("A"), ProviderFactory("B", lambda settings: RecordingProvider())])
    session = create_session(MODEL, "AB")
    session.release_captured_graph()
    session.release_captured_graph(7)
    assert released == [0, 7]
