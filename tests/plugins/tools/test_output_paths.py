"""Commands write through symbolic links, and never replace them."""

import os
from pathlib import Path

import numpy as np
import pytest

from tenonrt.plugin import replacing
from tests.plugins.tools.cli_runner import run_command, run_for_error, run_for_json, write_model

COMMANDS = {
    "out.csv": "batch model.onnx rows.npy out.csv",
    "out.json": "run model.onnx -o out.json",
    "out.html": "explain model.onnx --runs 1 --html out.html",
    "out.onnx": "optimize model.onnx out.onnx",
    "out.ort": "optimize model.onnx out.ort",
}
OPTIMIZE_WITH_DATA_FILE = "optimize model.onnx out.onnx --external-data weights"


@pytest.fixture(autouse=True)
def input_files(working_directory):
    write_model("g (float[n, 512] x) => (float[n, 512] y) { y = Add(x, w) }", w=np.arange(512, dtype=np.float32))
    np.save("rows.npy", np.ones((2, 512), np.float32))
    Path("store").mkdir()


@pytest.mark.parametrize("target_exists", [True, False])
@pytest.mark.parametrize("name", COMMANDS)
def test_the_target_of_a_link_is_written(name, target_exists):
    target = Path("store/target")
    if target_exists:
        target.write_text("previous")
    Path(name).symlink_to(target)
    run_command(COMMANDS[name])
    assert Path(name).readlink() == target
    assert target.stat().st_size > len("previous")
    assert os.listdir("store") == ["target"]


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize(("target", "message"), [("absent/target", "There is no directory"), ("store", "a directory")])
def test_a_link_to_an_unwritable_target_is_rejected(name, target, message):
    Path(name).symlink_to(target)
    assert message in run_for_error(COMMANDS[name])


@pytest.mark.parametrize("name", COMMANDS)
def test_a_link_to_the_model_is_rejected(name):
    Path(name).symlink_to("model.onnx")
    assert "would change the input 'model.onnx'" in run_for_error(COMMANDS[name])


def test_a_link_to_the_data_set_is_rejected():
    Path("out.csv").symlink_to("rows.npy")
    assert "would change the input 'rows.npy'" in run_for_error(COMMANDS["out.csv"])


def test_a_model_and_its_data_file_are_both_written_through_links():
    for name in ("out.onnx", "weights"):
        Path(name).symlink_to(f"store/{name}")
    for _ in range(2):  # The second save replaces an existing pair.
        run_command(OPTIMIZE_WITH_DATA_FILE)
        assert run_for_json("run out.onnx") == run_for_json("run store/out.onnx") == run_for_json("run model.onnx")
    assert Path("out.onnx").is_symlink() and Path("weights").is_symlink()
    assert sorted(os.listdir("store")) == ["out.onnx", "weights"]


@pytest.mark.parametrize("name", ["out.onnx", "weights"])
def test_a_link_may_not_separate_a_model_from_its_data_file(name):
    Path("models").mkdir()
    Path("models", name).symlink_to(f"../store/{name}")
    message = run_for_error("optimize model.onnx models/out.onnx --external-data weights")
    assert "A symbolic link separates the model" in message
    assert not os.listdir("store")


def test_a_failed_write_preserves_the_target_of_a_link():
    Path("store/target").write_text("previous")
    Path("link").symlink_to("store/target")
    with pytest.raises(KeyError), replacing(Path("link")) as stream:
        stream.write(b"new")
        raise KeyError
    assert Path("link").read_text() == "previous"
    assert os.listdir("store") == ["target"]


def test_a_cycle_of_links_is_an_error():
    Path("loop").symlink_to("loop")
    with pytest.raises(OSError, match="symbolic links"), replacing(Path("loop")):
        pass
    assert Path("loop").is_symlink()


def test_a_named_pipe_is_written_and_not_replaced():
    os.mkfifo("pipe")
    Path("link").symlink_to("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with replacing(Path("link")) as stream:
            stream.write(b"data")
        assert reader.read() == b"data"
    assert Path("link").is_fifo()
