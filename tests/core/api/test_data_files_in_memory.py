"""`add_external_initializers_from_files_in_memory`."""

import mmap
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import tenonrt
from tests.support.models import assert_same, parse_model

WEIGHTS = np.arange(8, dtype=np.float32)
FEEDS = {"x": np.ones(4, np.float32)}
EXPECTED = [(1 + WEIGHTS[:4]) * WEIGHTS[4:]]


def build_model(second_location="weights.bin"):
    text = "g (float[4] x) => (float[4] y) { total = Add(x, a)  y = Mul(total, b) }"
    model = parse_model(text, a=WEIGHTS[:4], b=WEIGHTS[4:])
    for tensor, location, offset in zip(model.graph.initializer, ["./weights.bin", second_location], [0, 16]):
        onnx.external_data_helper.set_external_data(tensor, location, offset, 16)
        tensor.ClearField("raw_data")
    return model.SerializeToString()


def build_options(buffer, length=WEIGHTS.nbytes, runtime=tenonrt):
    options = runtime.SessionOptions()
    options.add_external_initializers_from_files_in_memory(["weights.bin"], [buffer], [length])
    return options


@pytest.mark.parametrize("runtime", [tenonrt, onnxruntime])
@pytest.mark.parametrize("buffer", [WEIGHTS.tobytes(), memoryview(WEIGHTS.tobytes()), WEIGHTS.view(np.uint8)])
def test_a_model_reads_its_data_file_from_a_buffer(runtime, buffer):
    session = runtime.InferenceSession(build_model(), build_options(buffer, runtime=runtime))
    assert_same(session.run(None, FEEDS), EXPECTED)


def test_the_buffer_is_not_needed_after_the_session_is_created(tmp_path):
    (tmp_path / "model.onnx").write_bytes(build_model("other.bin"))
    WEIGHTS.tofile(tmp_path / "other.bin")
    with mmap.mmap(-1, WEIGHTS.nbytes) as buffer:
        buffer.write(WEIGHTS.tobytes())
        options = build_options(buffer)
        session = tenonrt.InferenceSession(tmp_path / "model.onnx", options, ["ReferenceExecutionProvider"])
    assert_same(session.run(["total"], FEEDS), [1 + WEIGHTS[:4]])
    assert_same(pickle.loads(pickle.dumps(session)).run(None, FEEDS), EXPECTED)
    assert list(options.data_files) == ["weights.bin"]


def test_a_tensor_beyond_the_length_is_rejected():
    with pytest.raises(tenonrt.InvalidGraph, match=r"needs 16 bytes from byte 16 of 'weights\.bin', which ends at 31"):
        tenonrt.InferenceSession(build_model(), build_options(WEIGHTS, 31))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a"], [], [1]), "1 names, 0 buffers and 1 lengths"),
        ((["a"], ["text"], [1]), "bytes-like object, not str"),
        ((["a"], [WEIGHTS[::2]], [1]), "must be contiguous"),
        ((["a"], [b"12"], [3]), "is 3, but it has 2 bytes"),
        ((["a", "./a"], [b"", b""], [0, 0]), "already been added"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(tenonrt.InvalidArgument, match=message):
        tenonrt.SessionOptions().add_external_initializers_from_files_in_memory(*arguments)
