"""Data files in a configured directory, and in the shared blob store of the Hugging Face cache."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import tenonrt
from tests.core.formats.test_loader import EXPECTED, FEEDS, save_external_model
from tests.support.models import assert_same, create_session, generate_normal_floats

DATA_DIRECTORY = "session.model_external_initializers_file_folder_path"
MODEL_DIGEST = "1b" * 32
DATA_DIGEST = "7c" * 32


def create_options(data_directory):
    options = tenonrt.SessionOptions()
    options.add_session_config_entry(DATA_DIRECTORY, str(data_directory))
    return options


def write_file(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
    return path


def create_link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


@pytest.fixture
def model_path(tmp_path):
    """The data file beside it holds zeros, and the one in `tuned` holds the weights that give `EXPECTED`."""
    path = tmp_path / "model" / "model.onnx"
    data = save_external_model(path, "weights")
    write_file(tmp_path / "model" / "weights", bytes(len(data)))
    write_file(tmp_path / "tuned" / "weights", data)
    return path


@pytest.mark.parametrize("get_source", [Path, Path.read_bytes])
def test_the_configured_directory_is_used_in_every_read(model_path, tmp_path, monkeypatch, get_source):
    monkeypatch.chdir(tmp_path)
    session = create_session(get_source(model_path), settings=create_options("tuned"))
    monkeypatch.chdir(model_path.parent)
    (model_path.parent / "weights").unlink()
    assert_same(session.run(None, FEEDS), EXPECTED)
    assert_same(pickle.loads(pickle.dumps(session)).run(None, FEEDS), EXPECTED)
    assert_same(session.run(["a"], FEEDS), [FEEDS["x"] + generate_normal_floats(4)])
    assert session.get_session_options().get_session_config_entry(DATA_DIRECTORY) == "tuned"


def test_optimize_model_uses_the_configured_directory(model_path, tmp_path):
    model = tenonrt.optimize_model(model_path, create_options(tmp_path / "tuned")).model
    assert_same(create_session(tenonrt.to_proto(model)).run(None, FEEDS), EXPECTED)


def test_an_empty_entry_means_the_models_directory(model_path):
    assert not np.any(create_session(model_path, settings=create_options("")).run(None, FEEDS))


def test_a_change_in_the_configured_directory_is_detected(model_path, tmp_path):
    session = create_session(model_path, settings=create_options(tmp_path / "tuned"))
    write_file(tmp_path / "tuned" / "weights", bytes(64))
    with pytest.raises(tenonrt.Fail, match="tuned/weights' has changed"):
        session.run(["a"], FEEDS)


def test_there_is_no_fallback_to_the_models_directory(model_path, tmp_path):
    with pytest.raises(tenonrt.NoSuchFile, match=f"absent/weights' does not exist.*{DATA_DIRECTORY}"):
        create_session(model_path, settings=create_options(tmp_path / "absent"))


@pytest.mark.parametrize("location", ["../model/weights", "{root}/model/weights", "link"])
def test_a_location_may_not_leave_the_configured_directory(model_path, tmp_path, location):
    save_external_model(model_path, location.format(root=tmp_path))
    create_link(tmp_path / "tuned" / "link", tmp_path / "model" / "weights")
    with pytest.raises(tenonrt.InvalidGraph, match="outside the configured data directory"):
        create_session(model_path, settings=create_options(tmp_path / "tuned"))


def create_snapshot(root, shared_names):
    """Lays out huggingface_hub's cache, with the files in `shared_names` in the shared store."""
    data = save_external_model(root / "download" / "model.onnx", "model.onnx_data")
    model = (root / "download" / "model.onnx").read_bytes()
    repository = root / "hub" / "models--org--name"
    snapshot = repository / "snapshots" / ("a" * 40) / "onnx"
    for name, digest, contents in (("model.onnx", MODEL_DIGEST, model), ("model.onnx_data", DATA_DIGEST, data)):
        blob = repository / "blobs" / digest[:40]
        if name in shared_names:
            create_link(blob, write_file(root / "hub" / "blobs" / digest[:2] / digest, contents))
        else:
            write_file(blob, contents)
        create_link(snapshot / name, blob)
    return snapshot


@pytest.mark.parametrize("shared_names", [["model.onnx", "model.onnx_data"], ["model.onnx_data"], ["model.onnx"], []])
def test_a_snapshot_loads_wherever_its_blobs_are(tmp_path, shared_names):
    path = create_snapshot(tmp_path, shared_names) / "model.onnx"
    linked_cache = create_link(tmp_path / "linked", tmp_path / "hub")
    assert_same(create_session(path).run(None, FEEDS), EXPECTED)
    assert_same(create_session(linked_cache / path.relative_to(tmp_path / "hub")).run(None, FEEDS), EXPECTED)
    assert_same(create_session(path.read_bytes(), settings=create_options(path.parent)).run(None, FEEDS), EXPECTED)


@pytest.mark.parametrize("shared_names", [["model.onnx", "model.onnx_data"], ["model.onnx_data"], []])
def test_links_to_a_snapshots_files_load(tmp_path, shared_names):
    for path in create_snapshot(tmp_path, shared_names).iterdir():
        create_link(tmp_path / "project" / path.name, path)
    assert_same(create_session(tmp_path / "project" / "model.onnx").run(None, FEEDS), EXPECTED)


@pytest.mark.parametrize(
    "link_name",
    [
        f"hub/models--org--name/snapshots/{'a' * 40}/onnx/model.onnx_data",
        f"hub/models--org--name/blobs/{DATA_DIGEST[:40]}",
        f"hub/blobs/7c/{DATA_DIGEST}",
    ],
    ids=["snapshot", "repository blob", "shared blob"],
)
@pytest.mark.parametrize(
    "target_name",
    [
        "token",
        "hub/token",
        "hub/blobs/token",
        f"hub/blobs/7c/{DATA_DIGEST}.refs",
        f"hub/blobs/00/{DATA_DIGEST}",
        f"other/blobs/7c/{DATA_DIGEST}",
        f"hub/models--org--other/blobs/{DATA_DIGEST}",
        "hub/models--org--name/refs/main",
    ],
)
def test_a_link_may_not_leave_the_blobs(tmp_path, link_name, target_name):
    snapshot = create_snapshot(tmp_path, ["model.onnx", "model.onnx_data"])
    target = write_file(tmp_path / target_name, (snapshot / "model.onnx_data").read_bytes())
    create_link(tmp_path / link_name, target)
    with pytest.raises(tenonrt.InvalidGraph, match="outside the model's directory"):
        create_session(snapshot / "model.onnx")


def test_a_model_outside_the_cache_may_not_link_into_it(tmp_path):
    snapshot = create_snapshot(tmp_path, ["model.onnx_data"])
    create_link(tmp_path / "download" / "model.onnx_data", snapshot / "model.onnx_data")
    with pytest.raises(tenonrt.InvalidGraph, match="outside the model's directory"):
        create_session(tmp_path / "download" / "model.onnx")
