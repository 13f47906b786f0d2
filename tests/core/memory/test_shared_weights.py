"""Weights that several sessions hold once."""

import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest

from tenonrt import OrtValue
from tenonrt_cpu.kernels.packing import PanelLayout
from tests.benchmarks.models import get_model_path
from tests.support.compiler import build_options
from tests.support.models import RecordingProvider, assert_same, create_session, generate_normal_floats, parse_model

SHARE = {"session.share_weights": "1"}
MATMUL = "g (float[n, 64] x) => (y) { y = MatMul(x, w) }"
_GROWTH = """
import gc, json, os, sys, numpy as np, tenonrt
options, sessions, resident = tenonrt.SessionOptions(), [], []
options.add_session_config_entry("session.share_weights", "1")
options.add_session_config_entry("session.use_env_allocators", "1")
tenonrt.create_and_register_allocator(tenonrt.OrtMemoryInfo("Cpu"))
for _ in range(3):
    sessions.append(session := tenonrt.InferenceSession(sys.argv[1], options))
    shapes = {arg: np.ones(shape, dtype) for arg, (shape, dtype) in json.loads(sys.argv[2]).items()}
    session.run(None, shapes)
    gc.collect()
    resident.append(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
print(max(np.diff(resident)))
"""
needs_proc = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="it reads resident memory from /proc")


@pytest.fixture
def weight_in(plug):
    """Makes a session, and gives it with the array that its provider got."""
    plug(providers=[(provider := RecordingProvider()).build_factory("A")])

    def make(weight, settings):
        session = create_session(parse_model(MATMUL, w=weight), "A", settings)
        return session, next(iter(provider.partitions.pop().weights.values())).numpy()

    return make


def test_only_equal_weights_of_sessions_that_ask_are_shared(weight_in):
    w = generate_normal_floats(64, 64)
    changed = generate_normal_floats(64, 64)
    changed[-1, -1] += 1
    session, first = weight_in(w, build_options(SHARE))
    assert weight_in(w, build_options(SHARE))[1] is first
    assert weight_in(w, build_options())[1] is not first
    assert_same(weight_in(changed, build_options(SHARE))[1], changed)
    watched = weakref.ref(first)
    del session, first
    gc.collect()
    assert watched() is None


def test_an_added_initializer_is_not_copied_and_reaches_no_other_session(weight_in):
    array = generate_normal_floats(64, 64)
    settings = build_options(SHARE)
    settings.add_initializer("w", OrtValue.ortvalue_from_numpy(array))
    borrower = weight_in(array * 0, settings)
    other = weight_in(generate_normal_floats(64, 64), build_options(SHARE))
    assert np.shares_memory(borrower[1], array) and not np.shares_memory(other[1], array)


@pytest.mark.parametrize("how", ["entry", "initializer"])
def test_a_weight_is_packed_once_and_outlives_the_session_that_packed_it(how, monkeypatch):
    w = generate_normal_floats(64, 96)
    x = generate_normal_floats(9, 64)
    settings = build_options(SHARE if how == "entry" else {})
    if how == "initializer":
        settings.add_initializer("w", w)
    packed = []
    pack = PanelLayout.pack
    monkeypatch.setattr(PanelLayout, "pack", lambda *arguments: packed.append(1) or pack(*arguments))
    sessions = [create_session(parse_model(MATMUL, w=w), ["CPUExecutionProvider"], settings) for _ in range(2)]
    assert len(packed) == 1
    del sessions[0]
    gc.collect()
    np.testing.assert_allclose(sessions[0].run(None, {"x": x})[0], x @ w, atol=1e-4)


def measure_session_growth(path, feeds):
    """The most that a further session adds to resident memory, as a share of the model's size."""
    command = [sys.executable, "-c", _GROWTH, str(path), json.dumps(feeds)]
    return int(subprocess.run(command, check=True, capture_output=True).stdout) / Path(path).stat().st_size


@needs_proc
def test_each_further_session_adds_under_a_tenth_of_the_model(tmp_path):
    graph = """g (float[1, 256, 12, 12] x) => (y) <int64[2] rows = {-1, 256}> {
        a = Conv<pads = [1, 1, 1, 1]>(x, filters)  b = Reshape(a, rows)  c = MatMul(b, plain)
        t = Transpose(turned)  d = MatMul(c, t)  wide = Cast<to = 1>(narrow)  y = MatMul(d, wide) }"""
    weights = {
        "plain": generate_normal_floats(256, 2048),
        "turned": generate_normal_floats(1024, 2048),
        "narrow": generate_normal_floats(1024, 1024).astype("f2"),
    }
    onnx.save(parse_model(graph, filters=generate_normal_floats(256, 256, 3, 3), **weights), tmp_path / "m.onnx")
    assert measure_session_growth(tmp_path / "m.onnx", {"x": ([1, 256, 12, 12], "f4")}) < 0.1


@needs_proc
@pytest.mark.full
def test_each_further_session_of_minilm_adds_under_a_tenth():
    feeds = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], ([1, 16], "i8"))
    assert measure_session_growth(get_model_path("minilm"), feeds) < 0.1
