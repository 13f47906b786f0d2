import contextlib

import flatbuffers
import numpy as np
import pytest

import tenonrt
from tenonrt.errors import Error
from tenonrt_ort_format.encoder import encode
from tests.plugins.ort_format.writers import write_with_onnxruntime, write_with_save_model
from tests.support.compiler import build_options
from tests.support.models import create_onnxruntime_session, create_session, generate_normal_floats, parse_model

MODEL = parse_model(
    """g(float[N, 3] x, bool c) => (float[N, 3] y) {
        h = Gemm<alpha = 2.0>(x, w)
        y = If(c)<then_branch = a() => (float[N, 3] p) {p = Relu(h)}, else_branch = b() => (float[N, 3] q) {q = Neg(h)}>
    }""",
    w=generate_normal_floats(3, 3),
)
ENCODED_VERSION = b"\1\0\0\0006\0"
CORRUPTIONS = {
    "empty": (lambda data: b"", "identifier"),
    "header only": (lambda data: data[:8], "has only 8"),
    "half": (lambda data: data[: len(data) // 2], "has only"),
    "all but the end": (lambda data: data[:-20], "has only"),
    "another identifier": (lambda data: data.replace(b"ORTM", b"TFL3"), "identifier"),
    "ONNX": (lambda data: MODEL.SerializeToString(), "identifier"),
    "root outside": (lambda data: b"\xff\xff\xff\x7f" + data[4:], "has only"),
    "a later version": (lambda data: data.replace(ENCODED_VERSION, ENCODED_VERSION.replace(b"6", b"7")), "version 7"),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_with_onnxruntime(MODEL, tmp_path_factory.mktemp("ort") / "model.ort").read_bytes()


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_corrupt_file_raises_the_same_error_as_onnxruntime(name, data, tmp_path):
    corrupt, cause = CORRUPTIONS[name]
    path = tmp_path / "damaged.ort"
    path.write_bytes(corrupt(data))
    with pytest.raises(Error, match=rf"damaged\.ort.*{cause}") as actual:
        create_session(path)
    with pytest.raises(Exception, match="ONNXRuntimeError") as expected:
        create_onnxruntime_session(path)
    assert actual.type.__name__ == expected.type.__name__


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.full)])
def test_random_corruption_either_loads_or_raises_a_tenonrt_error(data, count):
    rng = np.random.default_rng(count)
    loaded_count = 0
    for _ in range(count):
        corrupted = np.frombuffer(data, np.uint8).copy()
        corrupted[rng.integers(8, len(data), rng.integers(1, 4))] = rng.choice([0, 1, 4, 128, 255, rng.integers(256)])
        with contextlib.suppress(Error):
            create_session(corrupted.tobytes())
            loaded_count += 1
    assert 0 < loaded_count < count


def build_nested_file(depth, width):
    """Nests `depth` graphs. In each, `width` nodes share one table, whose attribute holds the next graph."""
    builder = flatbuffers.Builder()

    def write_table(slot, offset):
        builder.StartObject(slot + 1)
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return builder.EndObject()

    def write_vector(offset, count):
        builder.StartVector(4, count, 4)
        for _ in range(count):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    graph = write_table(2, write_vector(0, 0))
    for _ in range(depth):
        graph = write_table(2, write_vector(write_table(10, write_vector(write_table(7, graph), 1)), width))
    builder.Finish(write_table(1, write_table(7, graph)), b"ORTM")
    return bytes(builder.Output())


@pytest.mark.parametrize(("depth", "width", "cause"), [(15, 100, "overlap"), (2000, 1, "nest over")])
def test_decoding_work_is_bounded_by_the_file_size(depth, width, cause):
    with pytest.raises(tenonrt.Fail, match=cause):
        create_session(build_nested_file(depth, width))


def test_a_processor_specific_layout_is_rejected_with_a_hint():
    graph = {"node": [{"name": "first", "op_type": "Conv", "domain": "com.microsoft.nchwc"}]}
    with pytest.raises(tenonrt.NotImplemented, match=r"Conv 'first'.*one processor.*ORT_ENABLE_EXTENDED"):
        create_session(bytes(encode({"version": "6", "model": {"graph": graph}}, "File", b"ORTM")))


def test_the_config_entry_overrides_format_detection(data):
    with pytest.raises(tenonrt.InvalidProtobuf):
        create_session(data, settings=build_options({"session.load_model_format": "ONNX"}))
    with pytest.raises(tenonrt.Fail, match="identifier"):
        create_session(MODEL, settings=build_options({"session.load_model_format": "ORT"}))


@pytest.mark.parametrize("key", ["session.load_model_format", "session.save_model_format"])
def test_an_unknown_format_is_rejected(key, tmp_path):
    with pytest.raises(tenonrt.InvalidArgument, match=r"'TFLITE'.*\['ort', 'onnx'\]"):
        create_session(MODEL, settings=build_options({key: "TFLITE"}, optimized_model_filepath=tmp_path / "model"))


def test_a_failed_save_preserves_the_existing_file(tmp_path):
    path = tmp_path / "model.ort"
    path.write_bytes(b"old")
    with pytest.raises(tenonrt.InvalidArgument, match=r"'x' is optional.*Save the model as ONNX"):
        write_with_save_model("g(optional(float[2]) x) => (bool y) {y = OptionalHasElement(x)}", path)
    with pytest.raises(tenonrt.InvalidArgument, match="has no data file"):
        tenonrt.save_model(tenonrt.load_model(MODEL), path, external_data="weights")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
