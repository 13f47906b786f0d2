"""Tests of `install` run in a new interpreter, which has the real onnxruntime installed."""

import subprocess
import sys
from importlib import import_module

import numpy as np
import onnxruntime
import onnxruntime.datasets
import pytest

import tenonrt
from tenonrt_compat import SITE
from tests.plugins.compat.api_comparison import COMPAT_PACKAGE
from tests.support.plugin_installation import run_python

PRINT_ORIGIN_SCRIPT = """
import importlib.metadata, importlib.util, sys
print(importlib.util.find_spec("onnxruntime").origin, importlib.metadata.distribution("onnxruntime").locate_file(""))
print(__name__, sys.argv[1:])
"""
ONNXRUNTIME_CLIENT_SCRIPT = """
import importlib.metadata, importlib.util, pathlib, pickle
import numpy as np
import tenonrt_compat
tenonrt_compat.install()
import onnxruntime as ort, tenonrt
tenonrt_compat.install()
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NotFound
from onnxruntime.capi._pybind_state import Fail, OrtValueVector
from onnxruntime.datasets import get_example
from onnxruntime.transformers.io_binding_helper import TypeHelper
import onnxruntime.backend

assert issubclass(tenonrt.InvalidArgument, InvalidArgument) and issubclass(tenonrt.Fail, Fail)
assert ort.__version__ == ort.get_version_string() == importlib.metadata.version("onnxruntime") >= "1.19"
assert pathlib.Path(ort.__path__[0], "capi", "_ld_preload.py").is_file()
path = get_example("sigmoid.onnx")
session = ort.InferenceSession(pathlib.Path(path))
assert isinstance(session, tenonrt.InferenceSession) and session._model_path == path
x = np.zeros((3, 4, 5), np.float32)
assert (pickle.loads(pickle.dumps(session)).run(None, {"x": x})[0] == ort.backend.run(path, x)[0]).all()
assert importlib.util.find_spec("onnxruntime.training") is None
from onnxruntime.transformers import float16
for line in ("import onnxruntime.capi.onnxruntime_validation", "import onnxruntime.transformers.x", "ort.OrtEpDevice"):
    try:
        exec(line)
    except (ImportError, AttributeError) as error:
        print(type(error).__name__, error)
"""
SPAWN_SCRIPT = """
import importlib.util, multiprocessing

def get_origin():
    return importlib.util.find_spec("onnxruntime").origin

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(get_origin))
"""


def test_after_install_onnxruntime_resolves_to_tenonrt():
    module, submodule, name = run_python("-c", ONNXRUNTIME_CLIENT_SCRIPT).splitlines()
    assert module.startswith(
        "ImportError tenonrt replaces onnxruntime here, and does not support onnxruntime.capi.onnxruntime_validation"
    )
    assert submodule == "ModuleNotFoundError No module named 'onnxruntime.transformers.x'"
    assert name.startswith("AttributeError") and "does not support OrtEpDevice. They serve" in name


def test_importing_the_package_does_not_shadow_onnxruntime():
    assert run_python("-c", f"import tenonrt, tenonrt_compat{PRINT_ORIGIN_SCRIPT}").split()[0] == onnxruntime.__file__


def test_install_works_without_onnxruntime():
    prologue = f"import sys; sys.path.append({str(SITE.parents[1])!r}); import tenonrt_compat; tenonrt_compat.install()"
    assert run_python("-S", "-c", prologue + PRINT_ORIGIN_SCRIPT).split()[:2] == [
        str(SITE / "onnxruntime/__init__.py"),
        str(SITE),
    ]


@pytest.mark.parametrize("program", [["package/script.py"], ["-m", "package.script"]])
def test_the_command_runs_a_program_with_its_own_arguments(program, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/neighbour.py").write_text("")
    (tmp_path / "package/script.py").write_text(
        ("from . " if "-m" in program else "") + f"import neighbour{PRINT_ORIGIN_SCRIPT}"
    )
    origin, arguments = run_python(
        "-m", "tenonrt_compat", *program, "--help", "-m", "--", "x", cwd=tmp_path
    ).splitlines()
    assert origin == f"{SITE / 'onnxruntime/__init__.py'} {SITE}"
    assert arguments == "__main__ ['--help', '-m', '--', 'x']"


def test_spawned_processes_inherit_the_installation(tmp_path):
    (tmp_path / "script.py").write_text(SPAWN_SCRIPT)
    assert run_python("-m", "tenonrt_compat", tmp_path / "script.py").strip() == str(SITE / "onnxruntime/__init__.py")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-m", "tenonrt_compat", "absent.py"], 2, "no script 'absent.py'"),
        (["-m", "tenonrt_compat", "exits.py"], 7, ""),
        (["-c", "import onnxruntime, tenonrt_compat; tenonrt_compat.install()"], 1, "is imported already"),
    ],
)
def test_failures_set_the_exit_status(arguments, status, message, tmp_path):
    (tmp_path / "exits.py").write_text("raise SystemExit(7)")
    process = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == status
    assert message in process.stderr


@pytest.mark.parametrize("name", ["sigmoid.onnx", "mul_1.onnx", "logreg_iris.onnx"])
def test_example_models_match_those_of_onnxruntime(name):
    session = tenonrt.InferenceSession(import_module(f"{COMPAT_PACKAGE}.datasets").get_example(name))
    oracle = onnxruntime.InferenceSession(onnxruntime.datasets.get_example(name))
    (model_input,) = oracle.get_inputs()
    feeds = {model_input.name: np.resize(np.float32([4.6, 3.6, 5.7, 2.4, 7.7, 3.0]), model_input.shape)}
    assert [(arg.name, arg.type) for arg in session.get_outputs()] == [(a.name, a.type) for a in oracle.get_outputs()]
    expected = [0, 1, 2] if "iris" in name else oracle.run(None, feeds)[0]
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, rtol=1e-6)


def test_the_extension_modules_device_and_vector_run_a_model():
    state = import_module(f"{COMPAT_PACKAGE}.capi._pybind_state")
    device = state.OrtDevice(state.OrtDevice.cpu(), state.OrtDevice.default_memory(), 0)
    session = state.InferenceSession(import_module(f"{COMPAT_PACKAGE}.datasets").get_example("mul_1.onnx"))
    x = np.ones((3, 2), np.float32)
    feeds = state.OrtValueVector()
    fetches = state.OrtValueVector()
    feeds.push_back_batch([x], [x.ctypes.data], [np.float32], [x.shape], [device])
    session.run_with_ortvaluevector(state.RunOptions(), ["X"], feeds, ["Y"], fetches, [device])
    assert fetches[0].numpy().tolist() == [[1, 2], [3, 4], [5, 6]]
    second = state.OrtDevice(state.OrtDevice.cuda(), state.OrtDevice.default_memory(), 0x10DE, 1)
    assert (second.device_type(), second.device_id(), second.vendor_id()) == (1, 1, 0x10DE)
