"""Files that each release wrote still open, and give the results that were stored with them. Never regenerate them."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import tenonrt
from tests.support.models import assert_same

RELEASE_DIRECTORIES = sorted(Path(__file__).with_name("released").iterdir())
pytestmark = pytest.mark.parametrize("directory", RELEASE_DIRECTORIES, ids=lambda directory: directory.name)


def assert_stored_results(session, directory):
    with np.load(directory / "dense.npz") as stored:
        assert_same(session.run(None, {"x": stored["x"]}), [stored["y"]])


@pytest.mark.parametrize("file_name", ["dense.onnx", "dense.ort"])
def test_a_saved_model_gives_the_stored_results(directory, file_name):
    assert_stored_results(tenonrt.InferenceSession(directory / file_name), directory)


def test_a_pickled_session_keeps_its_options_and_needs_no_other_file(directory, tmp_path, monkeypatch):
    shutil.copy(directory / "dense.pickle", tmp_path)
    monkeypatch.chdir(tmp_path)
    session = pickle.loads(Path("dense.pickle").read_bytes())
    assert_stored_results(session, directory)
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert session.get_session_options().data_files == {}
    assert session.get_providers()[0] == "CPUExecutionProvider"
    assert_stored_results(pickle.loads(pickle.dumps(session)), directory)


def test_a_pickled_session_reloads_its_operator_library_and_overrides(directory, monkeypatch):
    monkeypatch.syspath_prepend(directory)
    session = pickle.loads((directory / "library.pickle").read_bytes())
    assert session.get_inputs()[0].shape == [2]
    assert session.get_session_options().execution_order is tenonrt.ExecutionOrder.MEMORY_EFFICIENT
    assert_same(session.run(None, {"x": np.float32([1, 2])}), [np.float32([4, 8])])


def test_a_new_pickle_names_no_private_module(directory, monkeypatch):
    """Private modules may move, and a stored pickle must keep opening."""
    monkeypatch.syspath_prepend(directory)
    session = pickle.loads((directory / "library.pickle").read_bytes())
    data = pickle.dumps((session, tenonrt.RunOptions()))
    assert b"tenonrt.libraries" in data
    assert b"tenonrt._" not in data
