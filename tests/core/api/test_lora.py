"""Adapter files are interchangeable with onnxruntime's, and runs feed their parameters."""

import copy
import pickle
import struct

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import tenonrt
from tests.support.models import assert_same, create_session, parse_model

MODEL = parse_model("""g (float[1, 2] x, float[2, r] a, float[r, 2] b) => (float[1, 2] y)
    <float[2, 0] a = {}, float[0, 2] b = {}> { h = MatMul(x, a)  d = MatMul(h, b)  y = Add(x, d) }""")
X = np.float32([[1, 2]])
WEIGHTS = {"a": np.float32([[1], [3]]), "b": np.float32([[10, 100]])}
DTYPES = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float64"]
PARAMETERS = {dtype: np.arange(3).astype(dtype) for dtype in DTYPES} | {
    "größe": np.arange(6, dtype=np.float32).reshape(2, 3),
    "empty": np.zeros((4, 0), np.float32),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.onnx_adapter"


def write_adapter(runtime, path, parameters):
    adapter = runtime.AdapterFormat()
    adapter.set_adapter_version(3)
    adapter.set_model_version(-4)
    adapter.set_parameters({name: runtime.OrtValue.ortvalue_from_numpy(array) for name, array in parameters.items()})
    adapter.export_adapter(str(path))


def create_run_options(runtime, directory, *parameter_sets):
    """Returns the adapters too, since onnxruntime's options do not keep them alive."""
    options = runtime.RunOptions()
    adapters = []
    for index, parameters in enumerate(parameter_sets):
        path = directory / f"{runtime.__name__}{index}.onnx_adapter"
        write_adapter(tenonrt, path, parameters)
        adapters.append(runtime.LoraAdapter())
        adapters[-1].Load(str(path))
        options.add_active_adapter(adapters[-1])
    return options, adapters


@pytest.mark.parametrize(("writer", "reader"), [(tenonrt, onnxruntime), (onnxruntime, tenonrt), (tenonrt, tenonrt)])
@pytest.mark.parametrize("parameters", [PARAMETERS, {}])
def test_each_runtime_reads_what_the_other_writes(writer, reader, parameters, path):
    write_adapter(writer, path, parameters)
    adapter = reader.AdapterFormat.read_adapter(str(path))
    assert (adapter.get_format_version(), adapter.get_adapter_version(), adapter.get_model_version()) == (1, 3, -4)
    values = adapter.get_parameters()
    assert values.keys() == parameters.keys()
    assert_same([values[name].numpy() for name in parameters], list(parameters.values()))


@pytest.mark.parametrize("writer", [tenonrt, onnxruntime])
def test_scalars_and_booleans_are_read_although_onnxruntime_only_writes_them(writer, path):
    parameters = {"scalar": np.array(7, np.float32), "flags": np.array([True, False])}
    write_adapter(writer, path, parameters)
    values = tenonrt.AdapterFormat.read_adapter(path).get_parameters()
    assert_same([values[name].numpy() for name in parameters], list(parameters.values()))


def test_bfloat16_survives_a_round_trip_through_onnxruntime(path):
    array = np.array([1.5, -2, 3], ml_dtypes.bfloat16)
    write_adapter(tenonrt, path, {"w": array})
    adapter = onnxruntime.AdapterFormat.read_adapter(str(path))
    assert adapter.get_parameters()["w"].element_type() == onnx.TensorProto.BFLOAT16
    adapter.export_adapter(str(path))
    assert_same(tenonrt.AdapterFormat.read_adapter(path).get_parameters()["w"].numpy(), array)


@pytest.mark.parametrize(
    ("parameter_sets", "feeds"),
    [
        ([WEIGHTS], {"x": X}),
        ([WEIGHTS], {"x": X, "a": -WEIGHTS["a"]}),
        ([WEIGHTS, {"b": np.float32([[5, 6]])}], {"x": X}),
    ],
)
def test_a_run_with_adapters_matches_onnxruntime(parameter_sets, feeds, tmp_path):
    results = []
    for runtime in (tenonrt, onnxruntime):
        options, _adapters = create_run_options(runtime, tmp_path, *parameter_sets)
        session = runtime.InferenceSession(MODEL.SerializeToString(), providers=["CPUExecutionProvider"])
        results.append([session.run(None, feeds, options), session.run(None, {"x": X})])
    assert_same(*results)
    assert results[0][0][0].tolist() != results[0][1][0].tolist()


def test_an_adapter_run_leaves_the_fast_path_to_default_runs(tmp_path):
    options, _ = create_run_options(tenonrt, tmp_path, WEIGHTS)
    session = create_session(MODEL, ["CPUExecutionProvider"])
    session.run(None, {"x": X}, options)
    session.run(None, {"x": X})
    assert session._runner.fast_paths[()].run({"x": X})


def test_copied_options_share_their_adapters_and_pickled_ones_keep_them(tmp_path):
    options, adapters = create_run_options(tenonrt, tmp_path, WEIGHTS)
    assert copy.copy(options).active_adapters[0] is adapters[0]
    data = pickle.dumps(options)
    assert b"tenonrt._" not in data
    assert create_session(MODEL).run(None, {"x": X}, pickle.loads(data))[0].tolist() == [[71, 702]]


def test_a_bound_run_warns_that_it_ignores_adapters(tmp_path, caplog):
    options, _ = create_run_options(tenonrt, tmp_path, WEIGHTS)
    session = create_session(MODEL)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding, options)
    assert_same(binding.copy_outputs_to_cpu(), [X])
    assert "ignores active adapters" in caplog.text


def test_a_parameter_that_the_model_lacks_is_rejected(tmp_path):
    options, _ = create_run_options(tenonrt, tmp_path, {"c": X})
    with pytest.raises(tenonrt.InvalidArgument, match="no input 'c'"):
        create_session(MODEL).run(None, {"x": X}, options)


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        (b"TORT", b"ORTM", "is not an adapter file"),
        (struct.pack("<ii", 1, 3), struct.pack("<ii", 2, 3), "has format version 2"),
        (struct.pack("<qq", 2, 1), struct.pack("<qq", 2, 9), r"'a' is float32\[2, 9\], but has 8 bytes"),
        (struct.pack("<qq", 2, 1), struct.pack("<qq", -2, -1), r"'a' is float32\[-2, -1\]"),
        (b"\1\0\0\0b", b"\1\0\0\0a", "two parameters named 'a'"),
        (b"\1\0\0\0b", b"\1\0\0\0\xff", "can't decode"),
    ],
)
def test_a_corrupt_file_is_rejected_with_the_cause(original, replacement, message, path):
    write_adapter(tenonrt, path, WEIGHTS)
    path.write_bytes(path.read_bytes().replace(original, replacement))
    with pytest.raises(tenonrt.InvalidProtobuf, match=message) as raised:
        tenonrt.LoraAdapter().Load(path)
    assert isinstance(raised.value, RuntimeError) and str(path) in str(raised.value)


def test_a_truncated_file_is_rejected(path):
    write_adapter(tenonrt, path, WEIGHTS)
    contents = path.read_bytes().rstrip(b"\0")
    for size in range(len(contents)):
        path.write_bytes(contents[:size])
        with pytest.raises(tenonrt.InvalidProtobuf):
            tenonrt.AdapterFormat.read_adapter(path)


def test_a_changed_byte_raises_no_other_class(path):
    write_adapter(tenonrt, path, WEIGHTS)
    contents = path.read_bytes()
    rejected_count = 0
    for index in range(len(contents)):
        path.write_bytes(contents[:index] + b"\xff" + contents[index + 1 :])
        try:
            tenonrt.AdapterFormat.read_adapter(path)
        except tenonrt.InvalidProtobuf:
            rejected_count += 1
    assert rejected_count > len(contents) // 2


def test_invalid_arguments_are_rejected_and_leave_the_file_unchanged(path):
    with pytest.raises(tenonrt.NoSuchFile, match="cannot be read"):
        tenonrt.LoraAdapter().Load(path)
    with pytest.raises(tenonrt.Fail, match="cannot be written"):
        write_adapter(tenonrt, path / "child", {})
    path.write_bytes(b"previous")
    with pytest.raises(RuntimeError, match="'w' is of type INT4"):
        write_adapter(tenonrt, path, {"w": np.zeros(2, ml_dtypes.int4)})
    assert path.read_bytes() == b"previous"
    with pytest.raises(RuntimeError, match="32-bit"):
        tenonrt.AdapterFormat().set_model_version(1 << 31)
    with pytest.raises(RuntimeError, match="not 'w' to ndarray"):
        tenonrt.AdapterFormat().set_parameters({"w": X})
    with pytest.raises(TypeError, match="must be a LoraAdapter"):
        tenonrt.RunOptions().add_active_adapter(path)
