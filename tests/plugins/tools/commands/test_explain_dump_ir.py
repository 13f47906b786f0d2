from pathlib import Path

from tests.plugins.tools.cli_runner import run_command, run_for_error, run_for_json, write_model


def test_the_stages_are_written_beside_the_report():
    write_model()
    result = run_command("explain model.onnx --runs 1 --dump-ir stages")
    assert "4 nodes ran as 1 kernel" in result.stdout
    assert "Wrote the compiler stages to stages, from 000-onnx-graph.txt on." in result.stderr
    assert "= Gemm(x, w, b)" in Path("stages/000-onnx-graph.txt").read_text()
    assert {path.suffix for path in Path("stages/001-cpu-partition").iterdir()} == {".txt", ".ll", ".s"}


def test_a_second_dump_is_numbered_after_the_first():
    write_model()
    for _ in range(2):
        assert run_for_json("explain model.onnx --runs 1 --dump-ir .")["kernels"]
    assert sorted(path.name for path in Path().iterdir()) == [
        "000-onnx-graph.txt",
        "001-cpu-partition",
        "002-onnx-graph.txt",
        "003-cpu-partition",
        "model.onnx",
    ]


def test_a_file_is_not_a_dump_directory():
    write_model()
    model_bytes = Path("model.onnx").read_bytes()
    assert "'model.onnx': it is not a directory" in run_for_error("explain model.onnx --dump-ir model.onnx")
    assert Path("model.onnx").read_bytes() == model_bytes


def test_an_empty_dump_is_reported():
    write_model()
    result = run_command("explain model.onnx --runs 1 --provider reference --dump-ir stages")
    assert "Wrote nothing to stages" in result.stderr
