"""Processes share an entry's pages, and users share only what root has built for them."""

import os
import stat
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import tenonrt
from tenonrt._cache.write_queue import flush_writes
from tenonrt._support.cache_root import get_cache_root
from tests.support.compiler import build_model, generate_floats
from tests.support.plan_cache import load_from_cache

TEXT = "(float[n,{0}] x) => (float[n,{1}] y) {{ y = MatMul(x, w) }}"
OTHER_USER_ID = 54321
_SCRIPT = """
import sys, numpy, tenonrt
def read_anonymous_kib():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("RssAnon"))
initial_kib = read_anonymous_kib()
session = tenonrt.InferenceSession(sys.argv[1])
session.run(None, {"x": numpy.ones((1, 2048), numpy.float32)})
print(read_anonymous_kib() - initial_kib, flush=True)
sys.stdin.read()
"""
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root builds files for other users.")


def read_mapping_pss_bytes(process_id, path):
    mapping = Path(f"/proc/{process_id}/smaps").read_text().split(str(path))[1]
    return int(mapping.split("Pss:")[1].split()[0]) << 10


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def public_model_path():
    """Every user can read it, unlike a file in `tmp_path`."""
    previous_mask = os.umask(0o022)
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        path = Path(directory, "model.onnx")
        path.write_bytes(build_model(TEXT.format(4, 4), w=np.eye(4, dtype=np.float32)))
        yield path
    os.umask(previous_mask)


@pytest.mark.parametrize("process_count", [2, pytest.param(8, marks=pytest.mark.full)])
def test_processes_on_one_model_hold_its_weights_once(tmp_path, plans_directory, process_count):
    weight = generate_floats(2048, 4096)
    path = tmp_path / "model.onnx"
    path.write_bytes(build_model(TEXT.format(*weight.shape), w=weight))
    tenonrt.InferenceSession(path)
    flush_writes()
    (entry_path,) = plans_directory.iterdir()
    with ExitStack() as stack:
        process_ids = []
        for _ in range(process_count):
            command = [sys.executable, "-c", _SCRIPT, path]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert int(process.stdout.readline()) << 10 < weight.nbytes / 4
            process_ids.append(process.pid)
        total_bytes = sum(read_mapping_pss_bytes(process_id, entry_path) for process_id in process_ids)
    assert total_bytes == pytest.approx(weight.nbytes, rel=0.1)


@requires_root
def test_every_user_can_read_what_root_builds_from_a_public_model(public_model_path, plans_directory, monkeypatch):
    tenonrt.InferenceSession(public_model_path)
    compiled_path = public_model_path.with_suffix(".tenon")
    tenonrt.compile_model(public_model_path, compiled_path)
    (entry_path,) = plans_directory.iterdir()
    assert list(map(get_mode, [plans_directory, entry_path, compiled_path])) == [0o755, 0o444, 0o644]
    monkeypatch.setattr(os, "geteuid", lambda: OTHER_USER_ID)
    load_from_cache(public_model_path)
    load_from_cache(compiled_path)


def test_the_default_cache_is_private(public_model_path, plans_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("TENONRT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tenonrt.InferenceSession(public_model_path)
    (entry_path,) = (tmp_path / "tenonrt" / "plans").iterdir()
    assert (get_mode(entry_path.parent), get_mode(entry_path)) == (0o700, 0o400)
    load_from_cache(public_model_path)


def test_the_default_cache_is_in_the_home_directory(monkeypatch):
    monkeypatch.delenv("TENONRT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", "/home/user")
    assert get_cache_root() == "/home/user/.cache/tenonrt"
    monkeypatch.setenv("HOME", "relative")
    with pytest.raises(OSError, match="no home directory"):
        get_cache_root()
