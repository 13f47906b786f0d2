"""A large model is hashed for its cache entry on another thread, or on the loading thread if that fails."""

import hashlib
import threading

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt._api import session_cache
from tenonrt._support import file_identity
from tests.support.compiler import build_model


@pytest.fixture
def model_path(tmp_path, monkeypatch):
    monkeypatch.setenv("TENONRT_CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "model.onnx"
    onnx.save(build_model("(float[300000] x) => (float[300000] y) { y = Add(x, w) }", w=(300_000,)), path)
    return path


@pytest.mark.parametrize(
    ("failing_thread", "expected_thread"), [(None, "tenonrt-loader"), ("tenonrt-loader", "caller")]
)
def test_the_whole_file_is_hashed_once(model_path, monkeypatch, failing_thread, expected_thread):
    hashes = []

    def record_fingerprint(file):
        thread_name = threading.current_thread().name
        if thread_name == failing_thread:
            raise MemoryError
        completed = file_identity.complete_fingerprint(file)
        hashes.append((thread_name if thread_name == "tenonrt-loader" else "caller", completed.digest))
        return completed

    monkeypatch.setattr(session_cache, "complete_fingerprint", record_fingerprint)
    for _ in range(2):  # The second load is a hit.
        session = tenonrt.InferenceSession(model_path, providers=["CPUExecutionProvider"])
        assert session.run(None, {"x": np.zeros(300_000, np.float32)})[0].shape == (300_000,)
    assert hashes == [(expected_thread, hashlib.sha256(model_path.read_bytes()).digest())]
    assert "tenonrt-loader" not in [thread.name for thread in threading.enumerate()]
