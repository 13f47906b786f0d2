"""A library that these tests build. onnxruntime runs it too, which checks the order and meaning of the API slots."""

import gc
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import tenonrt
from tenonrt_native.api_layout import SLOTS
from tenonrt_native.ffi import get_handle_count
from tests.custom_ops.native.test_extensions import create_session, to_strings
from tests.support.models import assert_same, generate_normal_floats, parse_model, to_int64
from tests.support.plugin_installation import run_python

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="it needs a C++ compiler")
X = {"x": generate_normal_floats(2, 3)}
ERROR_PREFIX = r"'it', from the plugin .*tiny\.so: "


def compile_library(directory, source, name):
    subprocess.run(
        ["c++", "-std=c++17", "-shared", "-fPIC", "-I", directory, source, "-o", directory / name], check=True
    )
    return str(directory / name)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    (directory / "slots.h").write_text(f"enum Slot : int {{ {', '.join(SLOTS)} }};")
    return compile_library(directory, Path(__file__).with_name("tiny.cpp"), "tiny.so")


def build_model(call, inputs="float[n, 3] x", output="float[]", version=1, **weights):
    proto = parse_model(f"g ({inputs}) => ({output} y) {{ [it] y = local.{call} }}", **weights)
    proto.opset_import[1].version = version
    return proto.SerializeToString()


DESCRIBE = 'Describe <text = "é", count = -5, gain = 0.5, sizes = [1, 2], gains = [1.0, 3.0], table = float[2] {6, 7}>'
CASES = {
    "omitted input": (build_model("Add(x, , x)"), X),
    "strided": (build_model("Typed(x)"), {"x": generate_normal_floats(3, 4).T}),
    "empty": (build_model("Typed(x)"), {"x": generate_normal_floats(0, 3)}),
    "scalar": (build_model("Typed(x)", "float x"), {"x": np.array(2, np.float32)}),
    "variadic": (build_model("Sum(x, x, x)"), X),
    "floats": (build_model("Typed(x)"), X),
    "integers": (build_model("Typed(x)", "int64[n] x", "int64[]"), {"x": to_int64([1, 2])}),
    "attributes": (build_model(f"{DESCRIBE} (x, x)", output="string[]"), X),
    "constant": (build_model(f"{DESCRIBE} (x, w)", output="string[]", w=np.float32([9])), X),
    "strings": (build_model("Reverse(x)", "string[n] x", "string[]"), {"x": to_strings("abc", "", "a\0b")}),
}


@pytest.mark.parametrize(("source", "feeds"), CASES.values(), ids=CASES)
def test_outputs_match_onnxruntime_and_no_handle_leaks(library, source, feeds):
    session = create_session(tenonrt, source, library)
    assert_same(session.run(None, feeds), create_session(onnxruntime, source, library).run(None, feeds))
    gc.collect()
    handles = get_handle_count()
    session.run(None, feeds)
    assert get_handle_count() == handles


@pytest.mark.parametrize(("op_type", "version", "factor"), [("Add", 1, 1), ("Versioned", 2, 4), ("Versioned", 3, 5)])
def test_trailing_inputs_may_be_omitted_and_the_opset_selects_the_version(library, op_type, version, factor):
    """onnxruntime cannot be the oracle: it aborts on omitted trailing inputs, and always takes the first version."""
    assert_same(
        create_session(tenonrt, build_model(f"{op_type}(x)", version=version), library).run(None, X), [factor * X["x"]]
    )


def test_invalid_utf8_passes_between_nodes(library):
    source = parse_model("g (string[n] x) => (string[n] y) { a = local.Reverse(x)  y = local.Reverse(a) }")
    assert_same(
        create_session(tenonrt, source.SerializeToString(), library).run(None, {"x": ["é世"]}), [to_strings("é世")]
    )


def test_a_custom_op_runs_in_a_loop_between_compiled_nodes(library):
    nodes = "d = Identity(c)  s = local.Add(a, , x)  z = Tanh(s)"
    body = f"b (int64 i, bool c, float[n, 3] a) => (bool d, float[n, 3] z) {{ {nodes} }}"
    source = parse_model(f"g (float[n, 3] x) => (float[n, 3] y) {{ y = Loop <body = {body}> (k, , x) }}", k=to_int64(3))
    session, oracle = (
        create_session(runtime, source.SerializeToString(), library) for runtime in (tenonrt, onnxruntime)
    )
    assert_same(session.run(None, X), oracle.run(None, X))


def test_library_messages_are_logged(library, caplog):
    create_session(tenonrt, CASES["attributes"][0], library).run(None, X)
    assert "100%s described" in caplog.messages


@pytest.mark.parametrize("op_type", ["Throwing", "Reporting"])
@pytest.mark.parametrize(
    ("failure_mode", "cause"),
    [
        (1, "thrown on purpose"),
        (2, "the library threw an exception that has no message"),
        (3, "OrtApi::CreateRunOptions: tenonrt does not implement"),
        (4, "OrtApi::GetTrainingApi: tenonrt does not implement"),
        (5, "OrtApi::slot 600: tenonrt does not implement"),
        (6, "its kernel did not produce output 0"),
        (7, "OrtApi::KernelContext_GetOutput: .*negative size"),
        (8, "OrtApi::KernelContext_GetOutput: there is not enough memory"),
        (9, "OrtApi::GetTensorTypeAndShape: .*not a valid Tensor handle"),
    ],
)
def test_a_kernel_failure_is_reported_and_the_session_stays_usable(library, op_type, failure_mode, cause):
    session = create_session(tenonrt, build_model(f"{op_type}(x)", "int64 x", "int64"), library)
    with pytest.raises(tenonrt.errors.Error, match=op_type + " " + ERROR_PREFIX + cause):
        session.run(None, {"x": to_int64(failure_mode)})
    assert session.run(None, {"x": to_int64(0)})[0] > 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (build_model("RequiresAttribute(x)"), "no attribute 'needed'"),
        (build_model("RequiresAttribute <needed = 1> (x)"), "'needed' is INT, but must be FLOAT"),
        (build_model("Add(x, x, x, x)"), "4 inputs, but may have at most 3"),
        (build_model("Add()"), "its input 0 is required"),
        (build_model("Sum()"), "must have at least 1"),
        (build_model("Sum(x, w)", w=to_int64([1])), r"input 1 is tensor\(int64\), but must be tensor\(float\)"),
        (build_model("Typed(x)", "double x"), r"must be tensor\(float\); or .* must be tensor\(int64\)"),
        (build_model("Sum(x)", "seq(float) x"), "takes only tensors"),
        (build_model("Sum(x)", "int4[2] x"), r"cannot be given tensor\(int4\)"),
        (build_model("Versioned(x)", version=5), "its version is 5, but must be 3 to 4"),
        (build_model("CudaOnly(x)"), "its kernels are for CUDAExecutionProvider"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_an_invalid_node_is_rejected_at_session_creation(library, source, cause):
    with pytest.raises(tenonrt.errors.Error, match=f"{ERROR_PREFIX}.*{cause}"):
        create_session(tenonrt, source, library)


def test_a_node_has_one_kernel_which_is_destroyed_with_its_session(library):
    counter = create_session(tenonrt, build_model("Throwing(x)", "int64 x", "int64"), library)

    def count_live_kernels():
        gc.collect()
        return counter.run(None, {"x": to_int64(0)})[0]

    before = count_live_kernels()
    session = create_session(tenonrt, build_model("Add(x)"), library)
    for rows in (1, 2, 3):
        session.run(None, {"x": generate_normal_floats(rows, 3)})
    assert count_live_kernels() == before + 1
    del session
    assert count_live_kernels() == before


def test_a_pickled_session_loads_its_library_and_its_process_ends_cleanly(library, tmp_path):
    (tmp_path / "session").write_bytes(pickle.dumps(create_session(tenonrt, build_model("Typed(x)"), library)))
    script = "import pickle; s = pickle.load(open('session', 'rb')); print(s.run(None, {'x': [[1, 2, 3]]})[0].tolist())"
    assert run_python("-c", script, cwd=tmp_path) == "[[2.0, 4.0, 6.0]]\n"


def test_without_onnxruntime_a_modules_library_calls_back_into_python_and_the_process_ends_cleanly(library, tmp_path):
    """The callback is in a static variable, so the session must use the copy of the library that is already loaded."""
    (tmp_path / "model.onnx").write_bytes(build_model("Callback(x)", "int64 x", "int64"))
    script = """
import ctypes, sys, types
sys.modules["onnxruntime"] = None
import numpy as np, tenonrt

callback = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda number: int(str(number)[::-1]))
ctypes.CDLL(sys.argv[1]).set_callback(callback)
module = types.ModuleType("tiny")
module.__file__ = sys.argv[1]

options = tenonrt.SessionOptions()
options.register_custom_ops_library(module)
session = tenonrt.InferenceSession("model.onnx", options)
print(session.run(None, {"x": np.array(123)})[0])
"""
    assert run_python("-c", script, library, cwd=tmp_path) == "321\n"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("int unrelated;", "with the symbol RegisterCustomOps|PyInit_other"),
        ('extern "C" void* RegisterCustomOps() { return nullptr; }', "has no operators"),
        ('extern "C" void* RegisterCustomOps() { throw 1; }', "threw an exception"),
    ],
)
def test_a_library_that_registers_nothing_is_rejected(tmp_path, source, cause):
    (tmp_path / "other.cpp").write_text(source)
    with pytest.raises(tenonrt.Fail, match=rf"other\.so' .*({cause})"):
        tenonrt.SessionOptions().register_custom_ops_library(
            compile_library(tmp_path, tmp_path / "other.cpp", "other.so")
        )
