"""The entry of a large model is written by a background thread, after the first run."""

import errno
import gc
import os
import shutil
import sys
import threading
import weakref
from unittest import mock

import numpy as np
import pytest

import tenonrt
from tenonrt._cache import write_queue
from tenonrt._cache.entry_file import EntryWriter
from tests.support.compiler import build_model, generate_floats
from tests.support.plan_cache import is_served_by_cache, load_from_cache
from tests.support.plugin_installation import run_python

WEIGHT = generate_floats(512, 1024)
X = generate_floats(2, 512)
TEXT = "(float[n,512] x) => (float[n,1024] y, float[n,512] z) { y = MatMul(x, w)  z = Neg(x) }"


@pytest.fixture
def path(tmp_path, plans_directory, monkeypatch):
    """A model of 2 MiB. No write starts because of the timeout."""
    monkeypatch.setattr(write_queue, "_MAX_DELAY_SECONDS", 600)
    model_path = tmp_path / "model.onnx"
    model_path.write_bytes(build_model(TEXT, w=WEIGHT))
    yield model_path
    write_queue.flush_writes()


def assert_computes(session, names=None):
    np.testing.assert_allclose(session.run(names, {"x": X})[0], X @ WEIGHT, atol=1e-3)


def join_writer():
    """Unlike `flush_writes`, it does not start the write."""
    for thread in threading.enumerate():
        if thread.name == "tenonrt-cache-writer":
            thread.join(60)
            assert not thread.is_alive()


@pytest.mark.parametrize("names", [None, ["y"]])
def test_one_write_follows_the_first_run_and_includes_its_plans(path, plans_directory, monkeypatch, names):
    write = mock.create_autospec(EntryWriter.write, side_effect=EntryWriter.write)
    monkeypatch.setattr(EntryWriter, "write", write)
    session = tenonrt.InferenceSession(path)
    assert not list(plans_directory.iterdir())
    assert_computes(session, names)
    join_writer()
    assert write.call_count == 1
    warm = load_from_cache(path)
    assert_computes(warm, names)
    assert is_served_by_cache(warm)


def test_a_session_that_never_runs_is_written_after_the_timeout_and_freed(path, plans_directory, monkeypatch):
    monkeypatch.setattr(write_queue, "_MAX_DELAY_SECONDS", 0.05)
    reference = weakref.ref(tenonrt.InferenceSession(path)._prepared)
    join_writer()
    assert len(list(plans_directory.iterdir())) == 1
    gc.collect()
    assert reference() is None


def test_the_next_load_uses_the_pending_entry(path):
    tenonrt.InferenceSession(path)
    assert_computes(load_from_cache(path))


def test_the_entry_has_the_directory_and_the_packages_of_the_load(path, tmp_path, monkeypatch):
    (tmp_path / "acme-1.dist-info").mkdir()
    tenonrt.InferenceSession(path)
    with monkeypatch.context() as patch:
        patch.setenv("TENONRT_CACHE_DIR", str(tmp_path / "other"))
        patch.setattr(sys, "path", [*sys.path, str(tmp_path)])
        write_queue.flush_writes()
    assert not (tmp_path / "other" / "plans").exists()
    load_from_cache(path)


def test_a_deleted_directory_is_not_created_again(path, plans_directory):
    session = tenonrt.InferenceSession(path)
    shutil.rmtree(plans_directory)
    assert_computes(session)
    join_writer()
    assert not plans_directory.exists()


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_leaves_no_file(path, plans_directory, monkeypatch):
    monkeypatch.setattr(EntryWriter, "write", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    assert_computes(tenonrt.InferenceSession(path))
    join_writer()
    assert EntryWriter.write.called
    assert not list(plans_directory.iterdir())


def test_the_caller_writes_if_no_thread_can_start(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError("can't start new thread")))
    write = mock.Mock()
    write_queue.enqueue_write("name", write)
    write.assert_called_once()


@pytest.mark.parametrize(
    "ending", ["pass", pytest.param("os.fork() and os.wait(); os._exit(0)", marks=pytest.mark.full)]
)
def test_an_exit_or_a_fork_waits_for_the_entry(path, ending):
    script = f"""
import os, tenonrt
from tenonrt._cache import write_queue
write_queue._MAX_DELAY_SECONDS = 600
tenonrt.InferenceSession({os.fspath(path)!r})
{ending}
"""
    run_python("-c", script)
    assert_computes(load_from_cache(path))
