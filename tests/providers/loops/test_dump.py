"""The config entry `tenonrt.dump_ir_directory`."""

import os

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt_loops import pipeline
from tenonrt_loops.dump import DumpDirectory
from tenonrt_loops.ir.dtypes import INT32
from tests.support.compiler import CPU, build_model, build_options, generate_floats
from tests.support.kernel_cases import CASES

DENSE_LAYER = build_model(
    "(float[n,24] x) => (y) { p = MatMul(x, w) q = Add(p, b) r = Identity(q) y = Relu(r) }", w=(24, 16), b=(16,)
)


def create_dumping_session(source, directory):
    return tenonrt.InferenceSession(source, build_options({"tenonrt.dump_ir_directory": str(directory)}), [CPU])


def read_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in sorted(directory.rglob("*.*"))}


def test_each_stage_is_a_numbered_file(tmp_path):
    session = create_dumping_session(DENSE_LAYER, tmp_path / "new" / "stages")
    files = read_files(tmp_path / "new" / "stages")
    assert list(files) == [
        "000-onnx-graph.txt",
        "001-cpu-partition/000-traced.tensor-ir.txt",
        "001-cpu-partition/001-rounding-elimination.tensor-ir.txt",
        "001-cpu-partition/002-slice-pushdown.tensor-ir.txt",
        "001-cpu-partition/003-attention-fusion.tensor-ir.txt",
        "001-cpu-partition/004-low-precision.tensor-ir.txt",
        "001-cpu-partition/005-lowered.loop-ir.txt",
        "001-cpu-partition/006-constant-folding.loop-ir.txt",
        "001-cpu-partition/007-schedules.txt",
        "001-cpu-partition/008-step0-TiledGemm.ll",
        "001-cpu-partition/009-step0-TiledGemm.optimized.ll",
        "001-cpu-partition/010-step0-TiledGemm.s",
    ]
    graph, traced, *_, loop_ir, schedules, llvm_ir, optimized_llvm_ir, assembly = files.values()
    assert "input x : float[n, 24]\n" in graph
    assert "= Gemm(x, w, b)" in graph
    assert "Identity" not in graph
    assert "= contract " in traced
    assert "= dot for k0 < 24" in loop_ir
    assert "step 0: TiledGemm  // Gemm " in schedules
    assert "= dot for k0 < " in schedules
    assert "alloca" in llvm_ir
    assert "define " in optimized_llvm_ir
    assert optimized_llvm_ir != llvm_ir
    assert "\tret" in assembly

    feeds = {"x": generate_floats(3, 24)}
    np.testing.assert_array_equal(session.run(None, feeds), tenonrt.InferenceSession(DENSE_LAYER).run(None, feeds))


def test_a_warm_code_cache_gives_the_same_files(tmp_path):
    source = build_model("(float[n,1231] x) => (y) { y = Softmax(x) }")
    create_dumping_session(source, tmp_path / "first")
    create_dumping_session(source, tmp_path / "second")
    assert any(name.endswith(".s") for name in read_files(tmp_path / "second"))
    assert read_files(tmp_path / "first") == read_files(tmp_path / "second")


@pytest.mark.parametrize("case", CASES)
def test_every_schedule_can_be_printed(case, tmp_path, monkeypatch):
    class SchedulesWritten(BaseException):
        """Ends the compile before its slow part."""

    write_file = DumpDirectory.write_file

    def write_until_schedules(self, name, text):
        write_file(self, name, text)
        if name == "schedules.txt":
            assert "step 0: " in text
            assert " at 0x" not in text
            raise SchedulesWritten

    monkeypatch.setattr(DumpDirectory, "write_file", write_until_schedules)
    source, runs = CASES[case]()
    with pytest.raises(SchedulesWritten):
        create_dumping_session(source, tmp_path).run(None, runs[0])


def test_the_graph_text_has_subgraphs_and_attributes(tmp_path):
    source = build_model("""(float[n] x, bool c) => (float[] y) { y = If (c) <
        then_branch = t () => (float[] a) { a = LeakyRelu <alpha=0.5> (x) },
        else_branch = e () => (float[] b) { b = Neg(x) }> }""")
    create_dumping_session(source, tmp_path).run(None, {"x": generate_floats(3), "c": np.array(True)})
    text = (tmp_path / "000-onnx-graph.txt").read_text()
    assert "y = If(c)  // 'n0'\n  then_branch:\n    a = LeakyRelu(x) alpha=0.5\n    return a\n" in text


def test_existing_files_are_kept(tmp_path):
    existing_files = {"000-onnx-graph.txt": "first", "notes.txt": "second"}
    for name, text in existing_files.items():
        (tmp_path / name).write_text(text)
    create_dumping_session(DENSE_LAYER, tmp_path)
    first_dump = read_files(tmp_path)
    create_dumping_session(DENSE_LAYER, tmp_path)
    assert existing_files.items() < first_dump.items() < read_files(tmp_path).items()
    assert sorted(path.name for path in tmp_path.glob("*-partition")) == ["002-cpu-partition", "004-cpu-partition"]


def test_a_file_that_appears_during_a_dump_is_not_overwritten(tmp_path, monkeypatch):
    (tmp_path / "000-stage.txt").write_text("from another process")
    monkeypatch.setattr(os, "listdir", lambda path: [])
    assert DumpDirectory(tmp_path).write_file("stage.txt", "new") == tmp_path / "001-stage.txt"
    assert (tmp_path / "000-stage.txt").read_text() == "from another process"


def test_names_from_the_model_do_not_become_paths(tmp_path):
    model = onnx.load_from_string(build_model("(float[n] x) => (y) { y = Neg(x) }"))
    model.graph.name = model.graph.node[0].name = "../../custom name"
    create_dumping_session(model.SerializeToString(), tmp_path / "a" / "b" / "stages")
    files = read_files(tmp_path)
    assert all(name.startswith("a/b/stages/") and "custom" not in name for name in files)
    assert "'../../custom name'" in files["a/b/stages/000-onnx-graph.txt"]


@pytest.mark.parametrize("path", ["file", "file/stages"])
def test_a_path_that_is_no_directory_is_an_error(tmp_path, path):
    (tmp_path / "file").write_text("contents")
    with pytest.raises(tenonrt.InvalidArgument, match=rf"IR cannot be dumped to '.*/{path}': .*[Nn]ot a directory"):
        create_dumping_session(DENSE_LAYER, tmp_path / path)
    assert (tmp_path / "file").read_text() == "contents"


@pytest.mark.skipif(os.geteuid() == 0, reason="root can write to any directory")
def test_a_read_only_directory_is_an_error(tmp_path):
    (tmp_path / "stages").mkdir(mode=0o500)
    with pytest.raises(tenonrt.InvalidArgument, match="Permission denied"):
        create_dumping_session(DENSE_LAYER, tmp_path / "stages")


def test_a_dump_verifies_each_stage_after_writing_it(tmp_path, monkeypatch, caplog):
    def change_output_dtype(outputs):
        outputs[0].dtype = INT32

    monkeypatch.delenv("TENONRT_STRICT_COMPILE")
    monkeypatch.setattr(pipeline, "fuse_attention", change_output_dtype)
    create_dumping_session(build_model("(float[n] x) => (y) { y = Neg(x) }"), tmp_path)
    assert "Invalid tensor IR after stage 'attention-fusion'" in caplog.text
    assert ": int32[" in read_files(tmp_path)["001-cpu-partition/003-attention-fusion.tensor-ir.txt"]
