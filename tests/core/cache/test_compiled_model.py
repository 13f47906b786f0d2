import errno
import json
import logging
import pickle
import platform
import shutil
import struct
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import tenonrt
from tenonrt._api import compiled_session, model_compiler, session_cache
from tenonrt._cache import processor_features
from tenonrt._cache.processor_features import TARGET_FEATURES, list_host_features
from tenonrt_cpu.llvm.machine import TargetMachine
from tenonrt_cpu.runtime import serialization
from tenonrt_tools.cli import app
from tests.support.compiler import CPU, REFERENCE, build_model, build_options, generate_floats
from tests.support.models import assert_same
from tests.support.plan_cache import is_served_by_cache, load_from_cache
from tests.support.plugin_installation import run_python

pytestmark = pytest.mark.usefixtures("plans_directory")
requires_v3 = pytest.mark.skipif(
    platform.machine() != "x86_64" or not TARGET_FEATURES["x86-64-v3"] <= list_host_features(),
    reason="The host must be able to run the target.",
)

WEIGHT = generate_floats(32, 48)
X = generate_floats(3, 32)
TEXT = "(float[n,32] x) => (float[n,48] y, float[n,32] z) { p = MatMul(x, w)  y = Relu(p)  z = Neg(x) }"
MODEL = build_model(TEXT, w=WEIGHT)
FORMAT_ENTRY = {"session.load_model_format": "TENON"}
SAMPLES = Path(__file__).with_name("compiled_models")


@pytest.fixture
def path(tmp_path):
    tenonrt.compile_model(MODEL, tmp_path / "model.tenon")
    return tmp_path / "model.tenon"


@pytest.fixture
def forbid_unpickling(monkeypatch):
    monkeypatch.setattr(compiled_session, "load_object", lambda *arguments: pytest.fail("It unpickled the plans."))


def assert_computes(session, names=None):
    np.testing.assert_allclose(session.run(names, {"x": X})[0], np.maximum(X @ WEIGHT, 0), atol=1e-4)


def list_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def assert_recompiles(caplog, cause, *arguments, **keywords):
    session = tenonrt.InferenceSession(*arguments, **keywords)
    assert not is_served_by_cache(session)
    assert_computes(session)
    (warning,) = list_warnings(caplog)
    assert cause in warning


def read_manifest(contents):
    """Follows the format's description, without the product's reader. Returns it and the offset of the sections."""
    end = 20 + struct.unpack_from("<I", contents, 12)[0]
    return json.loads(contents[20:end]), end + -end % 4096


def replace_manifest(contents, manifest, version=1):
    text = json.dumps(manifest).encode()
    fields = contents[:8] + struct.pack("<II", version, len(text))
    head = fields + struct.pack("<I", zlib.crc32(fields + text)) + text
    return head + bytes(-len(head) % 4096) + contents[read_manifest(contents)[1] :]


def flip_bit(contents, offset):
    return contents[:offset] + bytes([contents[offset] ^ 1]) + contents[offset + 1 :]


def test_the_version_1_sample_keeps_opening(caplog, forbid_unpickling):
    """Never regenerate it. Its plans are those of other sources."""
    session = tenonrt.InferenceSession(SAMPLES / "version_1.tenon")
    x = np.arange(32, dtype=np.float32).reshape(2, 16)
    weight = (np.arange(512) % 7 - 3).reshape(16, 32)
    assert_same(session.run(None, {"x": x}), [np.maximum(x @ weight + 1, 0).astype(np.float32)])
    assert len(list_warnings(caplog)) == 1


def test_a_new_process_runs_it_without_the_compiler_the_source_or_a_cache(tmp_path, plans_directory):
    source = tmp_path / "source" / "model.onnx"
    source.parent.mkdir()
    onnx.save(onnx.load_from_string(MODEL), source, save_as_external_data=True, location="data")
    result = CliRunner().invoke(app, ["compile", str(source), "-o", str(tmp_path / "model.tenon")])
    assert result.exit_code == 0, result.output
    shutil.rmtree(source.parent)
    script = f"""
import sys, numpy, tenonrt
options = tenonrt.SessionOptions(intra_op_num_threads=1)
session = tenonrt.InferenceSession({str(tmp_path / "model.tenon")!r}, options, [{CPU!r}])
print(session.run(None, {{"x": numpy.ones((5, 32), numpy.float32)}})[0][-1].sum(), *sys.modules)
"""
    total, *modules = run_python("-c", script).split()
    assert float(total) == pytest.approx(np.maximum(WEIGHT.sum(0), 0).sum(), rel=1e-5)
    assert {"onnx", "onnx_ir", "llvmlite"}.isdisjoint(modules)
    assert not plans_directory.exists()


def test_a_session_has_the_models_interface_and_outlives_the_file(path, caplog):
    session = load_from_cache(path)
    assert load_from_cache(path, providers=[CPU, REFERENCE]).get_providers() == [CPU, REFERENCE]
    path.unlink()
    expected = tenonrt.InferenceSession(MODEL)
    for method in "get_inputs get_outputs get_modelmeta get_providers get_provider_options".split():
        assert getattr(session, method)() == getattr(expected, method)()
    assert_computes(session)
    assert is_served_by_cache(session)
    assert_computes(session, ["y"])
    np.testing.assert_allclose(session.run(["p"], {"x": X})[0], X @ WEIGHT, atol=1e-4)
    assert_computes(pickle.loads(pickle.dumps(session)))
    assert not list_warnings(caplog)


def test_example_feeds_add_the_plans_of_runs(tmp_path):
    source = build_model("(float[n,m] x, int64[1] axes) => (float[] y) { y = ReduceSum(x, axes) }")
    runs = [{"x": X, "axes": np.array([axis])} for axis in (0, 1)]
    tenonrt.compile_model(source, tmp_path / "model.tenon", example_feeds=runs)
    session = load_from_cache(tmp_path / "model.tenon")
    for axis, feeds in enumerate(runs):
        np.testing.assert_allclose(session.run(None, feeds)[0], X.sum(axis, keepdims=True), atol=1e-4)
    assert is_served_by_cache(session)


def test_a_model_without_a_storable_plan_warns_and_runs(tmp_path, caplog):
    tenonrt.compile_model(MODEL, tmp_path / "model.tenon", providers=[REFERENCE])
    assert "holds no plan" in caplog.text
    assert_computes(tenonrt.InferenceSession(tmp_path / "model.tenon", providers=[REFERENCE]))


def test_only_a_name_or_an_option_selects_the_format(path):
    renamed = shutil.copy(path, path.with_name("model.onnx"))
    for source in (renamed, path.read_bytes()):
        with pytest.raises(tenonrt.InvalidProtobuf, match="holds machine code"):
            tenonrt.InferenceSession(source)
        session = load_from_cache(source, build_options(FORMAT_ENTRY))
        assert_computes(session)
        assert_computes(pickle.loads(pickle.dumps(session)))
    path.write_bytes(MODEL)
    with pytest.raises(tenonrt.InvalidProtobuf, match="Expected a compiled model"):
        tenonrt.InferenceSession(path)
    assert_computes(tenonrt.InferenceSession(path, build_options({"session.load_model_format": "ONNX"})))
    with pytest.raises(tenonrt.NoSuchFile):
        tenonrt.InferenceSession(path.with_name("missing.tenon"))


@pytest.mark.usefixtures("forbid_unpickling")
class TestMismatch:
    def test_another_release_recompiles_into_the_plan_cache(self, path, caplog, monkeypatch):
        monkeypatch.setattr(session_cache, "VERSION", "99.0")
        assert_recompiles(caplog, "'99.0'", path)
        assert_computes(load_from_cache(path))

    def test_other_sources(self, path, caplog):
        manifest, _ = read_manifest(path.read_bytes())
        manifest["environment"]["source_digest"] = "0"
        path.write_bytes(replace_manifest(path.read_bytes(), manifest))
        assert_recompiles(caplog, "source of tenonrt", path)

    def test_an_unknown_environment(self, path, caplog):
        manifest, _ = read_manifest(path.read_bytes())
        path.write_bytes(replace_manifest(path.read_bytes(), manifest | {"environment": [1]}))
        assert_recompiles(caplog, "another release", path)

    def test_a_processor_with_fewer_features(self, path, caplog, monkeypatch):
        monkeypatch.setattr(processor_features, "list_processor_features", lambda: frozenset(["sse"]))
        assert_recompiles(caplog, "this processor lacks", path)

    @pytest.mark.parametrize(
        ("cause", "keywords"),
        [
            ("graph_optimization_level", {"sess_options": build_options(graph_optimization_level=0)}),
            ("sizes_by_name", {"sess_options": build_options(sizes_by_name={"n": 3})}),
            ("denormal", {"sess_options": build_options({"session.set_denormal_as_zero": "1"})}),
            ("initializers", {"sess_options": build_options(initializers={"w": WEIGHT})}),
            ("providers", {"providers": [REFERENCE]}),
            ("providers", {"providers": [(CPU, {"vector_unit": "sse"})]}),
            ("disabled_optimizers", {"disabled_optimizers": ["ConstantFolding"]}),
        ],
    )
    def test_other_settings(self, path, caplog, cause, keywords):
        assert_recompiles(caplog, cause, path, **keywords)


@requires_v3
@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3"])
def test_a_target_limits_all_machine_code_and_serves_its_processors(tmp_path, monkeypatch, caplog, target):
    expected_objects = set()
    compile_module = TargetMachine.compile

    def record_object(machine, module):
        object_code = compile_module(machine, module)
        if machine.cpu_name == target and "avx512f" not in machine.enabled_features:
            expected_objects.add(object_code)
        return object_code

    with mock.patch.object(TargetMachine, "compile", record_object):
        tenonrt.compile_model(MODEL, tmp_path / "model.tenon", target=target)
    monkeypatch.setattr(processor_features, "list_processor_features", lambda: TARGET_FEATURES[target])
    monkeypatch.setattr(serialization, "request_amx_permission", lambda: False)
    with mock.patch(
        "tenonrt_cpu.runtime.executable.deserialize_table", wraps=serialization.deserialize_table
    ) as deserialize_table:
        assert_computes(load_from_cache(tmp_path / "model.tenon"))
    (table,) = deserialize_table.call_args.args
    assert all(source.code in expected_objects for source in [table.driver, *table.kernels])
    assert not list_warnings(caplog)


def test_a_truncated_or_damaged_file_gives_a_clear_error(path):
    contents = path.read_bytes()
    manifest, start = read_manifest(contents)
    plans_start = start + manifest["sections"]["plans"]["offset"]
    variants = [contents[:size] for size in (0, 5, 19, 100, start, len(contents) - 1)] + [contents + b"0"]
    variants += [flip_bit(contents, offset) for offset in (8, 12, 15, 16, 50, plans_start, plans_start + 64)]
    variants.append(replace_manifest(contents, {"sections": 1}))
    for variant in variants:
        path.unlink()
        path.write_bytes(variant)
        with pytest.raises(tenonrt.InvalidProtobuf, match=r"model\.tenon' is damaged"):
            tenonrt.InferenceSession(path)


@pytest.mark.parametrize("section", ["model", "weights"])
def test_a_damaged_model_is_refused_when_it_is_read(path, section):
    contents = path.read_bytes()
    manifest, start = read_manifest(contents)
    path.write_bytes(flip_bit(contents, start + manifest["sections"][section]["offset"] + 10))
    with pytest.raises(tenonrt.InvalidProtobuf, match=f"section '{section}' fails its checksum"):
        tenonrt.InferenceSession(path, providers=[REFERENCE])
    with pytest.raises(tenonrt.InvalidProtobuf, match=f"section '{section}' fails its checksum"):
        pickle.dumps(load_from_cache(path))


def test_a_later_format_version_asks_for_an_upgrade(path):
    contents = path.read_bytes()
    path.write_bytes(replace_manifest(contents, read_manifest(contents)[0], version=2))
    with pytest.raises(tenonrt.InvalidProtobuf, match=r"format version 2.*Upgrade"):
        tenonrt.InferenceSession(path)


def test_a_full_disk_keeps_the_previous_file(path, monkeypatch):
    def fail_while_writing(stream, *arguments):
        stream.write(b"partial")
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(model_compiler, "write_container", fail_while_writing)
    with pytest.raises(tenonrt.Fail, match="No space left"):
        tenonrt.compile_model(MODEL, path)
    assert list(path.parent.iterdir()) == [path]
    assert_computes(load_from_cache(path))


def test_invalid_arguments_are_refused(path):
    with pytest.raises(tenonrt.InvalidArgument, match="target must be one of"):
        tenonrt.compile_model(MODEL, path, target="x86-64-v9")
    with pytest.raises(tenonrt.InvalidArgument, match="initializers"):
        tenonrt.compile_model(MODEL, path, build_options(initializers={"w": WEIGHT}))
    with pytest.raises(tenonrt.InvalidArgument, match="would replace a file of the model"):
        tenonrt.compile_model(path, path)
    with pytest.raises(tenonrt.EPFail, match="failed to start"):
        tenonrt.compile_model(MODEL, path, providers=["MissingExecutionProvider", CPU])
    result = CliRunner().invoke(app, ["compile", str(path), "-o", str(path.with_name("other.onnx"))])
    assert result.exit_code == 2
