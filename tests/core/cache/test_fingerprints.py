"""A load reads a model's files and the plugins' source only as far as it must, and still notices each change."""

import os
import pickle
import shutil
import time
from unittest import mock

import numpy as np
import pytest

import tenonrt
from tenonrt._api import model_source
from tenonrt._cache import environment
from tenonrt._cache.environment import Installation
from tenonrt._support import file_identity
from tests.support.compiler import build_model, build_options
from tests.support.plan_cache import is_served_by_cache, load_from_cache

pytestmark = pytest.mark.usefixtures("plans_directory")

TEXT = "(int64[n] x) => (float[n] y) { g = Gather(w, x)  y = Neg(g) }"
WEIGHT = np.arange(1 << 20, dtype=np.float32)
EDITED_INDEX = 2000
FEEDS = {"x": np.array([EDITED_INDEX])}
UNCACHED = {"tenonrt.disable_plan_cache": "1"}
TICK_SECONDS = 0.03


@pytest.fixture
def path(tmp_path):
    model_path = tmp_path / "model.onnx"
    model_path.write_bytes(build_model(TEXT, w=WEIGHT))
    return model_path


def overwrite_file(path, contents, *, keeps_mtime):
    status = path.stat()
    time.sleep(TICK_SECONDS)
    path.write_bytes(contents)
    if keeps_mtime:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def build_edited_model():
    weight = WEIGHT.copy()
    weight[EDITED_INDEX] = 7
    return build_model(TEXT, w=weight)


@pytest.mark.parametrize(("entries", "limit", "hash_count"), [({}, "", 1), (UNCACHED, "", 2), ({}, "0", 2)])
def test_a_large_file_is_hashed_once_in_each_load_that_misses_the_cache(path, monkeypatch, entries, limit, hash_count):
    monkeypatch.setenv("TENONRT_PLAN_CACHE_MIB", limit)
    monkeypatch.setattr(file_identity, "_read_blocks", mock.Mock(wraps=file_identity._read_blocks))
    for _ in range(2):
        tenonrt.InferenceSession(path, build_options(entries))
    assert file_identity._read_blocks.call_count == hash_count


def test_an_entry_notices_one_changed_weight(path):
    tenonrt.InferenceSession(path)
    shutil.copy(path, path.with_name("copy")).replace(path)
    load_from_cache(path)
    overwrite_file(path, build_edited_model(), keeps_mtime=True)
    session = tenonrt.InferenceSession(path)
    assert not is_served_by_cache(session)
    assert session.run(None, FEEDS)[0] == -7


@pytest.mark.parametrize("keeps_mtime", [False, True])
@pytest.mark.parametrize("was_pickled", [False, True])
def test_an_uncached_session_notices_one_changed_weight(path, keeps_mtime, was_pickled):
    session = tenonrt.InferenceSession(path, build_options(UNCACHED))
    if was_pickled:
        pickle.dumps(session)
    overwrite_file(path, build_edited_model(), keeps_mtime=keeps_mtime)
    with pytest.raises(tenonrt.Fail, match="has changed"):
        pickle.dumps(session)
    with pytest.raises(tenonrt.Fail, match="has changed"):
        session.run(["g"], FEEDS)


def test_an_uncached_session_accepts_a_chmod(path):
    session = tenonrt.InferenceSession(path, build_options(UNCACHED))
    time.sleep(TICK_SECONDS)
    path.chmod(0o600)
    assert pickle.loads(pickle.dumps(session)).run(None, FEEDS)[0] == -EDITED_INDEX


def test_an_edit_during_the_load_is_noticed(path, monkeypatch):
    load_model = model_source.load_model

    def load_and_edit(*arguments):
        model = load_model(*arguments)
        overwrite_file(path, build_edited_model(), keeps_mtime=True)
        return model

    with monkeypatch.context() as patch:
        patch.setattr(model_source, "load_model", load_and_edit)
        session = tenonrt.InferenceSession(path, build_options(UNCACHED))
    with pytest.raises(tenonrt.Fail, match="has changed"):
        pickle.dumps(session)


@pytest.mark.parametrize(
    ("change", "is_unchanged"),
    [("none", True), ("bytecode", True), ("copy", True), ("edit", False), ("addition", False), ("removal", False)],
)
def test_sources_are_read_only_if_their_identities_differ(tmp_path, monkeypatch, change, is_unchanged):
    source_path = tmp_path / "acme_plugin" / "nested" / "scale.py"
    source_path.parent.mkdir(parents=True)
    source_path.write_text("FACTOR = 2")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(environment, "_find_source_packages", lambda installation: ("acme_plugin",))
    monkeypatch.setattr(environment, "_identify_sources", environment._identify_sources.__wrapped__)
    monkeypatch.setattr(environment, "hash_sources", mock.Mock(wraps=environment.hash_sources.__wrapped__))
    time.sleep(TICK_SECONDS)
    monkeypatch.setattr(environment, "_IMPORT_TIME_NS", time.time_ns())
    fingerprint = environment.fingerprint_loaded_sources(Installation((), frozenset()))
    environment.hash_sources.reset_mock()
    actions = {
        "none": lambda: None,
        "bytecode": source_path.with_name("__pycache__").mkdir,
        "copy": lambda: shutil.copy(source_path, tmp_path / "copy").replace(source_path),
        "edit": lambda: overwrite_file(source_path, b"FACTOR = 3", keeps_mtime=True),
        "addition": source_path.with_name("other.py").touch,
        "removal": source_path.unlink,
    }
    actions[change]()
    assert environment.are_sources_unchanged(fingerprint) == is_unchanged
    assert environment.hash_sources.called == (change not in ("none", "bytecode"))


@pytest.mark.parametrize("name", ["model.onnx", "./a//b/", "../a/./b", "/a/../b", "."])
def test_an_absolute_path_is_that_of_pathlib(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert file_identity.get_absolute_path(name) == str(tmp_path / name)
