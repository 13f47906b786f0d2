"""The CUDA provider's stages in `tenonrt.dump_ir_directory`."""

import pytest

from tests.support.compiler import build_model, build_options
from tests.support.kernel_cases.attention import build_attention_case
from tests.support.simulated_gpu.sessions import create_gpu_session


def dump_stages(source, directory):
    """The text of each of the partition's files, by its name without the number."""
    create_gpu_session(source, build_options({"tenonrt.dump_ir_directory": str(directory)}))
    assert (directory / "000-onnx-graph.txt").exists()
    return {path.name.partition("-")[2]: path.read_text() for path in (directory / "001-cuda-partition").iterdir()}


@pytest.mark.parametrize("cache_state", ["cold", "warm"])
def test_the_dump_has_each_pass_and_the_generated_code(gpu, tmp_path, cache_state):
    source = build_model("(float[n,24] x) => (y) { p = MatMul(x, w) y = Softmax(p) }", w=(24, 16))
    if cache_state == "warm":
        create_gpu_session(source)
    files = dump_stages(source, tmp_path)
    assert {"traced.tensor-ir.txt", "lowered.loop-ir.txt", "merge-sibling-gemms.loop-ir.txt"} < files.keys()
    assert "= extern " in files["kernel-selection.loop-ir.txt"]
    assert "reduce_max" in files["schedules.txt"]
    sources = [name for name in files if name.endswith(".cu")]
    assert sources
    for name in sources:
        assert "__global__" in files[name]
        assert ".entry" in files[name.removesuffix(".cu") + ".ptx"]


def test_an_attention_schedule_is_printed(gpu, tmp_path):
    source, _ = build_attention_case(16, 16)
    assert "softmax_dot" in dump_stages(source, tmp_path)["schedules.txt"]
