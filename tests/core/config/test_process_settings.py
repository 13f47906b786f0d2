"""Settings of the caller's process: NumPy's error state, the home directory, the cache's owner, and log levels."""

import logging
import os
import pickle
import pwd
from unittest import mock

import numpy as np
import pytest

import tenonrt
from tenonrt._support import cache_directory
from tenonrt_loops import disk_cache
from tests.support.compiler import REFERENCE, build_options
from tests.support.models import assert_same, create_session, generate_normal_floats, parse_model, to_int64
from tests.support.plugin_installation import run_python

CPU = "CPUExecutionProvider"
CACHE_KEY = "0" * 64


def build_extreme_model():
    """Its weights underflow in 16 bits and in a Winograd transform. Its plan is made by the first run."""
    graph = """g (float[1, 32, 16, 16] x, int64[2] shape) => (float[] y) {
        c = Conv <pads = [1, 1, 1, 1]> (x, filters)  r = Reshape(c, shape)  p = MatMul(r, matrix)
        infinity = Div(huge, tiny)  y = Min(p, infinity) }"""
    constants = {"huge": np.array(3e38, np.float32), "tiny": np.array(1e-44, np.float32)}
    return parse_model(
        graph,
        filters=generate_normal_floats(32, 32, 3, 3) * 1e-38,
        matrix=generate_normal_floats(256, 64) * 1e-10,
        **constants,
    )


@pytest.mark.parametrize("provider", [CPU, REFERENCE])
def test_numpy_errors_stop_neither_a_load_nor_a_run(provider, tmp_path):
    model = build_extreme_model()
    feeds = {"x": generate_normal_floats(1, 32, 16, 16) * 1e30, "shape": to_int64([32, 256])}
    expected = create_session(model, [provider]).run(None, feeds)
    with np.errstate(all="raise"):
        tenonrt.check_model(model)
        tenonrt.save_model(tenonrt.optimize_model(model).model, tmp_path / "model.onnx")
        tenonrt.apply_passes(model, "ConstantFolding")
        session = create_session(tmp_path / "model.onnx", [provider])
        results = [session.run(None, feeds), pickle.loads(pickle.dumps(session)).run(None, feeds)]
        session.set_providers([provider])
        results.append(session.run(["y", "c"], feeds)[:1])
        assert set(np.geterr().values()) == {"raise"}
    np.testing.assert_allclose(results, [expected] * 3, rtol=1e-3, atol=1e-19)


def test_numpy_errors_do_not_stop_the_conversion_of_a_list():
    session = create_session("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    with np.errstate(all="raise"):
        results = session.run(None, {"x": [1e300, 1e-300]})
    assert_same(results, [np.float32([-np.inf, 0])])


def test_numpy_errors_stop_no_import():
    script = """
import numpy as np
np.seterr(all="raise")
import importlib, pkgutil
for package in ("tenonrt", "tenonrt_ops", "tenonrt_passes", "tenonrt_contrib", "tenonrt_loops", "tenonrt_cpu"):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)
print(np.geterr()["under"])
"""
    assert run_python("-c", script) == "raise\n"


@pytest.fixture
def cache_log(caplog):
    cache_directory._log_once.cache_clear()
    with caplog.at_level(logging.INFO, "tenonrt.cache"):
        yield lambda: [(level, text) for name, level, text in caplog.record_tuples if name == "tenonrt.cache"]


def count_builds():
    build = mock.Mock(return_value=b"code")
    for _ in range(3):
        assert disk_cache.load_or_build(CACHE_KEY, build) == b"code"
    return build.call_count


def test_a_user_without_a_home_directory_runs_without_a_cache(monkeypatch, tmp_path, cache_log):
    for name in ("HOME", "XDG_CACHE_HOME", "TENONRT_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", mock.Mock(side_effect=KeyError))
    monkeypatch.chdir(tmp_path)
    session = create_session("g (float[n, 1237] x) => (float[n, 1237] y) { y = Neg(x) }", [CPU])
    assert_same(session.run(None, {"x": generate_normal_floats(2, 1237)}), [-generate_normal_floats(2, 1237)])
    assert count_builds() == 3
    ((level, message),) = cache_log()
    assert level == logging.INFO
    assert "home directory" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("mode", "user_offset", "cause"), [(0o775, 0, "mode 775"), (0o700, 1, "belongs to user")])
def test_a_cache_that_is_not_private_is_logged_once(monkeypatch, tmp_path, cache_log, mode, user_offset, cause):
    monkeypatch.setenv("TENONRT_CACHE_DIR", str(tmp_path))
    assert count_builds() == 1
    assert cache_log() == []
    (tmp_path / "code").chmod(mode)
    monkeypatch.setattr(os, "geteuid", mock.Mock(return_value=os.geteuid() + user_offset))
    assert count_builds() == 3
    ((level, message),) = cache_log()
    assert level == logging.WARNING
    assert str(tmp_path / "code") in message
    assert cause in message


@pytest.mark.parametrize("logid", ["", "named"])
@pytest.mark.parametrize("route", ["run", "binding", "rebinding"])
def test_a_level_set_through_logging_reaches_a_session_that_has_run(caplog, logid, route):
    session = create_session(
        "g (float[n] x) => (float[n] y) { [negate] y = Neg(x) }", [CPU], build_options(logid=logid)
    )
    binding = session.io_binding()
    binding.bind_cpu_input("x", generate_normal_floats(3))
    binding.bind_output("y")

    def run_and_count_records():
        caplog.clear()
        if route == "rebinding":
            binding.bind_cpu_input("x", generate_normal_floats(3))
        if route == "run":
            session.run(None, {"x": generate_normal_floats(3)})
        else:
            session.run_with_iobinding(binding)
        return sum("negate" in message for message in caplog.messages)

    assert [run_and_count_records() for _ in range(3)] == [0, 0, 0]
    with caplog.at_level(logging.DEBUG, "tenonrt"):
        assert run_and_count_records() == 1
    assert run_and_count_records() == 0
