"""A session pickles with its model, options and providers."""

import pickle

import pytest

import tenonrt
from tests.support.compiler import REFERENCE, build_options
from tests.support.models import assert_same, create_session, generate_normal_floats, parse_model

W = generate_normal_floats(1, 500)
X = {"x": generate_normal_floats(2, 500)}
MODEL = parse_model("g (float[n,500] x) => (y) { k = Neg(w) y = Mul(x, k) }", w=W)


@pytest.mark.parametrize("name", ["m.onnx", "m.ort"])
def test_an_unpickled_session_reads_and_writes_no_file(tmp_path, name):
    external = {"external_data": "data"} if name == "m.onnx" else {}
    tenonrt.save_model(tenonrt.load_model(MODEL), tmp_path / name, **external)
    entries = {"session.load_model_format": name[2:]}
    settings = build_options(entries, intra_op_num_threads=1, optimized_model_filepath=tmp_path / "out.onnx")
    settings.add_free_dimension_override_by_name("n", 2)
    session = create_session(tmp_path / name, [(REFERENCE, {"a": "b"})], settings)
    session.label = "mine"
    pickled = pickle.dumps(session)
    for path in tmp_path.iterdir():
        path.unlink()
    restored = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert_same(restored.run(["y", "k"], X), [-W * X["x"], -W])
    assert (restored.get_session_options(), restored.label, list(tmp_path.iterdir())) == (settings, "mine", [])
    for getter in ("get_provider_options", "get_inputs", "get_outputs", "get_modelmeta"):
        assert getattr(restored, getter)() == getattr(session, getter)()


def test_an_added_initializer_is_serialized_once():
    settings = build_options()
    settings.add_initializer("w", W + 1)
    pickled = pickle.dumps(create_session(MODEL, settings=settings))
    assert_same(pickle.loads(pickled).run(["k"], X), [-(W + 1)])
    assert pickled.count((W + 1).tobytes()) == 1


def test_disabled_passes_stay_disabled(recorder):
    pickle.loads(pickle.dumps(create_session(MODEL, ["Recorder"], disabled_optimizers=["ConstantFolding"])))
    assert recorder.compiled_op_types == [["Neg", "Mul"]] * 2
