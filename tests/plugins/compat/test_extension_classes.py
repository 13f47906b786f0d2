"""Code that uses onnxruntime's private attributes behaves the same on onnxruntime and on the stand-in."""

from importlib import import_module

import numpy as np
import pytest

from tests.plugins.compat.api_comparison import COMPAT_PACKAGE
from tests.support.models import parse_model

MODEL = parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString()
CPU = "CPUExecutionProvider"
X = np.float32([1, 2])


@pytest.fixture(params=["onnxruntime", COMPAT_PACKAGE])
def runtime(request):
    return import_module(request.param)


@pytest.fixture
def extension(runtime):
    return import_module(f"{runtime.__name__}.capi._pybind_state")


@pytest.fixture
def session(runtime):
    return runtime.InferenceSession(MODEL, providers=[CPU])


@pytest.fixture
def device(extension):
    return extension.OrtDevice(extension.OrtDevice.cpu(), extension.OrtDevice.default_memory(), 0)


def test_the_session_handle_runs_and_describes_the_model(runtime, session):
    assert session._sess.run(["y"], {"x": X}, None)[0].tolist() == [-1, -2]
    feeds = {"x": runtime.OrtValue.ortvalue_from_numpy(X)._get_c_value()}
    assert session._sess.run_with_ort_values(feeds, ["y"], None)[0].numpy().tolist() == [-1, -2]
    assert [arg.name for arg in session._sess.inputs_meta + session._sess.outputs_meta] == ["x", "y"]
    assert session._sess.get_providers() == [CPU]
    assert not hasattr(session._sess, "absent")
    session._sess = None
    assert session._sess is None
    del session._sess


def test_a_subclass_can_delegate_run_to_the_handle(runtime):
    class DelegatingSession(runtime.InferenceSession):
        def run(self, output_names, input_feed, run_options=None):
            return self._sess.run(output_names, input_feed, run_options)

    assert DelegatingSession(MODEL).run(["y"], {"x": X})[0].tolist() == [-1, -2]


def test_a_session_io_binding_takes_pointers(extension, session, device):
    y = np.zeros(2, np.float32)
    binding = extension.SessionIOBinding(session._sess)
    binding.bind_input("x", device, np.float32, X.shape, X.ctypes.data)
    binding.bind_output("y", device, np.float32, y.shape, y.ctypes.data)
    session._sess.run_with_iobinding(binding, None)
    assert y.tolist() == [-1, -2]


def test_a_session_io_binding_takes_values(extension, session, device):
    y = extension.OrtValue.ortvalue_from_shape_and_type([2], np.float32, device)
    binding = extension.SessionIOBinding(session._sess)
    binding.bind_ortvalue_input("x", extension.OrtValue.ortvalue_from_numpy(X, device))
    binding.bind_ortvalue_output("y", y)
    session._sess.run_with_iobinding(binding, None)
    assert y.numpy().tolist() == [-1, -2]
    assert isinstance(binding.get_outputs(), extension.OrtValueVector)


def test_the_private_binding_shares_the_state_of_the_public_one(runtime, session):
    binding = session.io_binding()
    binding._iobinding.bind_input("x", X)
    binding._iobinding.bind_output("y", runtime.OrtDevice.make("cpu", 0)._get_c_device())
    session.run_with_iobinding(binding)
    (output,) = binding.get_outputs()
    assert runtime.OrtValue.from_dlpack(output._ortvalue.to_dlpack()).numpy().tolist() == [-1, -2]


def test_provider_arguments_are_normalized(runtime):
    collection = import_module(f"{runtime.__name__}.capi.onnxruntime_inference_collection")
    normalize = collection.check_and_normalize_provider_args
    assert normalize(None, None, ["A"]) == ([], [])
    assert normalize([("A", {"id": 1}), "B"], None, ["A", "B"]) == (["A", "B"], [{"id": "1"}, {}])
    with pytest.warns(UserWarning, match="'B'"):
        assert normalize(["B"], [{2: True}], ["A"]) == (["B"], [{"2": "True"}])
    with pytest.raises(ValueError, match="same length"):
        normalize(["A"], [{}, {}], ["A"])


def test_the_build_info_has_the_prefix(runtime):
    assert runtime.get_build_info().startswith("ORT Build Info: ")


def test_the_converter_writes_an_adapter(runtime, tmp_path):
    np.savez(tmp_path / "weights.npz", a=X)
    path = str(tmp_path / "weights.onnx_adapter")
    converter = import_module(f"{runtime.__name__}.capi.convert_npz_to_onnx_adapter")
    converter.export_lora_parameters(tmp_path / "weights.npz", 3, 4, path)
    adapter = runtime.AdapterFormat.read_adapter(path)
    assert (adapter.get_adapter_version(), adapter.get_model_version()) == (3, 4)
    assert adapter.get_parameters()["a"].numpy().tolist() == [1, 2]
