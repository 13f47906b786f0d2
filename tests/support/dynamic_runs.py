"""Compares a session's runs with onnxruntime's."""

import numpy as np
import onnx

import tenonrt
from tenonrt_cpu.runtime import dynamic_executable
from tests.support.compiler import CPU
from tests.support.guard_pages import install_guard_pages
from tests.support.models import create_onnxruntime_session


def assert_runs_match_onnxruntime(session, source, runs, relocate=lambda array: array):
    oracle = create_onnxruntime_session(onnx.load_from_string(source))
    for feeds in runs:
        results = session.run(None, {name: relocate(feed) for name, feed in feeds.items()})
        for result, expected in zip(results, oracle.run(None, feeds), strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4, strict=True)
            else:
                np.testing.assert_array_equal(result, expected, strict=True)


def assert_matches_in_each_allocation_mode(source, runs, monkeypatch):
    """With guard pages on each side, and with each region both preallocated and allocated at a pause."""
    for preallocated_bytes in (dynamic_executable.MAX_PREALLOCATED_BYTES, -1):
        monkeypatch.setattr(dynamic_executable, "MAX_PREALLOCATED_BYTES", preallocated_bytes)
        session = tenonrt.InferenceSession(source, providers=[CPU])
        assert_runs_match_onnxruntime(session, source, runs)
        for at_end in (False, True):
            with monkeypatch.context() as patches:
                assert_runs_match_onnxruntime(session, source, runs, install_guard_pages(patches, at_end))
