"""A save that fails, or whose process is killed, leaves a whole model: the old one or the new."""

import errno
import itertools
import json
import os
import resource
import signal

import numpy as np
import pytest

import tenonrt
from tests.integration.serving.harness import (
    FEEDS,
    MLP_MODEL,
    inject_at_file_operation,
    kill_self,
    raise_read_only_error,
    start_forked_process,
    wait_for_exit_code,
)
from tests.support.compiler import REFERENCE, build_model

FORMATS = {"inline": ("m.onnx", None), "external": ("m.onnx", "weights"), "ort": ("m.ort", None)}
ONES = {"x": np.ones(700, np.float32)}


def build_model_version(number):
    """Its graph and its weights both differ from the other's, so a mixture of the two gives a third answer."""
    weights = {"u": np.full(700, 2 + number, np.float32), "v": np.full(700, 10 + number, np.float32)}
    text = f"(float[700] x) => (float[700] y) {{ p = Mul(x, u) y = {['Add', 'Sub'][number]}(p, v) }}"
    return tenonrt.load_model(build_model(text, **weights))


OLD = 12
NEW = -8


class ModelDirectory:
    def __init__(self, path, file_format):
        self.path = path
        (self._name, self._data) = FORMATS[file_format]

    def save(self, number):
        tenonrt.save_model(build_model_version(number), self.path / self._name, external_data=self._data)

    def run_saved_model(self):
        (y,) = tenonrt.InferenceSession(self.path / self._name, providers=[REFERENCE]).run(None, ONES)
        return set(y.tolist())

    def list_files(self):
        return {path.name: path.read_bytes() for path in self.path.iterdir()}


@pytest.fixture(params=FORMATS)
def model_directory(request, tmp_path):
    saved = ModelDirectory(tmp_path, request.param)
    saved.save(0)
    return saved


@pytest.mark.parametrize("fault", [kill_self, raise_read_only_error])
def test_a_fault_at_each_file_operation(model_directory, fault):
    def save(operation_index):
        reached = []
        inject_at_file_operation(operation_index, lambda: reached.append(True) or fault())
        try:
            model_directory.save(1)
        except tenonrt.Fail as error:
            assert "Read-only file system" in str(error)
        os._exit(3 if reached else 0)

    answers = []
    for operation_index in itertools.count():
        code = wait_for_exit_code(start_forked_process(save, operation_index))
        assert code in (0, 3, -signal.SIGKILL)
        answers += model_directory.run_saved_model()
        if code == 0:
            break
        model_directory.save(0)
    assert set(answers) == {OLD, NEW} and answers[-1] == NEW


def test_a_disk_that_fills_at_any_point(model_directory):
    def save():
        before = model_directory.list_files()
        failures = 0
        for free_bytes in range(0, 20_000, 250):
            resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes, resource.RLIM_INFINITY))
            try:
                model_directory.save(1)
                break
            except tenonrt.Fail as error:
                assert "cannot be written to" in str(error) and "too large" in str(error)
                assert model_directory.list_files() == before
                failures += 1
        assert failures > 20

    assert wait_for_exit_code(start_forked_process(save)) == 0
    assert model_directory.run_saved_model() == {NEW}


def test_a_full_disk_that_is_reported_only_by_fsync(model_directory, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = model_directory.list_files()
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(tenonrt.Fail, match="No space left"):
        model_directory.save(1)
    assert model_directory.list_files() == before


@pytest.mark.parametrize("links", [True, False])
def test_saving_over_a_model_keeps_its_permissions_and_leaves_nothing_else(model_directory, monkeypatch, links):
    if not links:
        monkeypatch.setattr("pathlib.Path.hardlink_to", lambda *paths: raise_read_only_error())
    for path in (paths := set(model_directory.path.iterdir())):
        path.chmod(0o600)
    model_directory.save(1)
    assert model_directory.run_saved_model() == {NEW} and set(model_directory.path.iterdir()) == paths
    assert {(path.stat().st_mode & 0o777, path.stat().st_nlink) for path in paths} == {(0o600, 1)}


def test_a_profile_that_finds_the_disk_full_can_be_written_later(tmp_path):
    def profile():
        options = tenonrt.SessionOptions(enable_profiling=True, profile_file_prefix=tmp_path / "trace")
        session = tenonrt.InferenceSession(MLP_MODEL, options)
        session.run(None, FEEDS)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
        with pytest.raises(tenonrt.Fail, match="profile cannot be written"):
            session.end_profiling()
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        session.end_profiling()

    assert wait_for_exit_code(start_forked_process(profile)) == 0
    (trace,) = tmp_path.iterdir()
    assert "model_run" in [event["name"] for event in json.loads(trace.read_text())]
