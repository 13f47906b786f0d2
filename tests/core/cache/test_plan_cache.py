import errno
import os
import pickle
import shutil
import tempfile
import time
from unittest import mock

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt._cache import entry_key, entry_store, environment
from tenonrt._cache.entry_file import EntryWriter
from tenonrt.plugin import like_input, operator
from tests.support.compiler import CPU, REFERENCE, build_model, build_options, generate_floats
from tests.support.models import assert_same
from tests.support.plan_cache import is_served_by_cache, load_from_cache
from tests.support.plugin_installation import run_python

pytestmark = pytest.mark.usefixtures("plans_directory")

WEIGHT = generate_floats(256, 320)
X = generate_floats(3, 256)
TEXT = "(float[n,256] x) => (float[n,320] y, float[n,256] z) { p = MatMul(x, w)  y = Relu(p)  z = Neg(x) }"
EPHEMERAL_USER_ID = 54321


@pytest.fixture
def path(tmp_path):
    """A model that has an entry."""
    model_path = tmp_path / "model.onnx"
    model_path.write_bytes(build_model(TEXT, w=WEIGHT))
    assert not is_served_by_cache(tenonrt.InferenceSession(model_path))
    return model_path


@pytest.fixture
def entry(path, plans_directory):
    (entry_path,) = plans_directory.iterdir()
    return entry_path


def assert_computes(session, weight=WEIGHT, names=None):
    np.testing.assert_allclose(session.run(names, {"x": X})[0], np.maximum(X @ weight, 0), atol=1e-4)


def assert_compiles(path, weight=WEIGHT, *arguments, **keywords):
    session = tenonrt.InferenceSession(path, *arguments, **keywords)
    assert not is_served_by_cache(session)
    assert_computes(session, weight)


def overwrite_keeping_size_and_mtime(path, contents):
    status = path.stat()
    assert len(contents) == status.st_size
    path.write_bytes(contents)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_warm_session_has_the_interface_of_a_cold_one(path):
    warm = load_from_cache(path)
    cold = tenonrt.InferenceSession(path.read_bytes())
    for method in "get_inputs get_outputs get_modelmeta get_providers get_provider_options".split():
        assert getattr(warm, method)() == getattr(cold, method)()
    with pytest.raises(tenonrt.InvalidArgument, match="size 255 on axis 1"):
        warm.run(None, {"x": X[:, 1:]})
    binding = warm.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    binding.bind_output("z")
    warm.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), cold.run(None, {"x": X}))
    assert is_served_by_cache(warm)


def test_a_warm_process_imports_no_compiler_and_maps_the_entry(path, entry):
    script = f"""
import sys, numpy, tenonrt
options = tenonrt.SessionOptions()
session = tenonrt.InferenceSession({str(path)!r}, options)
for row_count in (1, 1, 2000):
    y, _ = session.run(None, {{"x": numpy.ones((row_count, 256), numpy.float32)}})
print(y[-1].sum(), {entry.name!r} in open("/proc/self/maps").read(), *sys.modules)
"""
    total, is_mapped, *modules = run_python("-c", script).split()
    assert float(total) == pytest.approx(np.maximum(WEIGHT.sum(0), 0).sum(), rel=1e-5)
    assert is_mapped == "True"
    packages = "onnx onnx_ir llvmlite tenonrt_ops tenonrt_passes tenonrt_cpu.kernels tenonrt._graph importlib.metadata"
    assert set(packages.split()).isdisjoint(modules)


def test_an_entry_holds_a_packed_weight_once_and_gains_the_plans_of_runs(path, entry):
    assert entry.stat().st_size < 1.5 * WEIGHT.nbytes
    assert_computes(load_from_cache(path), names=["y"])
    session = load_from_cache(path)
    assert_computes(session, names=["y"])
    assert_computes(session)
    assert is_served_by_cache(session)
    assert entry.stat().st_size < 1.5 * WEIGHT.nbytes


def test_plans_for_other_guards_and_specialized_values_join_the_entry(tmp_path):
    path = tmp_path / "model.onnx"
    text = "(float[n,m] x, float[n,m] b, int64[1] axes) => (float[] y) { s = Add(x, b)  y = ReduceSum(s, axes) }"
    path.write_bytes(build_model(text))
    runs = [{"x": X, "b": b, "axes": np.array([axis])} for b in (X, X[:1]) for axis in (0, 1)]
    for feeds in runs:
        tenonrt.InferenceSession(path).run(None, feeds)
    session = load_from_cache(path)
    for feeds in runs:
        expected = (X + feeds["b"]).sum(int(feeds["axes"][0]), keepdims=True)
        np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=1e-4)
    assert is_served_by_cache(session)


def test_a_warm_session_reads_the_original_model_when_it_needs_it(path):
    np.testing.assert_allclose(load_from_cache(path).run(["p"], {"x": X})[0], X @ WEIGHT, atol=1e-4)
    assert_computes(pickle.loads(pickle.dumps(load_from_cache(path))))
    assert [node.op_type for node in load_from_cache(path).get_optimized_model().graph] == ["MatMul", "Relu", "Neg"]


@pytest.mark.parametrize("cache", ["cold", "warm", "disabled"])
def test_the_original_model_is_read_again_unless_its_contents_have_changed(tmp_path, cache):
    path = tmp_path / "model.onnx"
    data_path = tmp_path / "data"
    onnx.save(onnx.load_from_string(build_model(TEXT, w=WEIGHT)), path, save_as_external_data=True, location="data")
    time.sleep(0.03)
    options = build_options({"tenonrt.disable_plan_cache": str(int(cache == "disabled"))})
    session = tenonrt.InferenceSession(path, options)
    if cache == "warm":
        session = load_from_cache(path, options)
    path.chmod(0o600)
    (tmp_path / "link").hardlink_to(data_path)
    assert_computes(pickle.loads(pickle.dumps(session)))
    time.sleep(0.03)
    overwrite_keeping_size_and_mtime(data_path, (-WEIGHT).tobytes())
    with pytest.raises(tenonrt.Fail, match="data' has changed"):
        session.run(["p"], {"x": X})
    data_path.write_bytes(WEIGHT.tobytes())
    np.testing.assert_allclose(session.run(["p"], {"x": X})[0], X @ WEIGHT, atol=1e-4)


@pytest.mark.parametrize("change", ["deleted", "overwritten"])
def test_a_session_outlives_its_model_file_and_the_cache(path, plans_directory, change):
    session = load_from_cache(path)
    if change == "deleted":
        path.unlink()
    else:
        overwrite_keeping_size_and_mtime(path, build_model(TEXT, w=-WEIGHT))
    shutil.rmtree(plans_directory)
    assert_computes(session)
    assert_computes(session, names=["y"])
    with pytest.raises(tenonrt.Fail, match="has changed or been removed"):
        session.run(["p"], {"x": X})
    session.set_providers([REFERENCE])
    assert_computes(session)
    if change == "overwritten":
        assert_compiles(path, -WEIGHT)


def test_a_rewritten_model_is_compiled_and_replaces_its_entry(path, entry):
    overwrite_keeping_size_and_mtime(path, build_model(TEXT, w=WEIGHT[::-1].copy()))
    assert_compiles(path, WEIGHT[::-1])
    assert_computes(load_from_cache(path), WEIGHT[::-1])
    assert list(entry.parent.iterdir()) == [entry]


def test_a_rewritten_data_file_is_compiled(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(build_model(TEXT, w=WEIGHT)), path, save_as_external_data=True, location="data")
    time.sleep(0.03)
    assert_compiles(path)
    load_from_cache(path)
    overwrite_keeping_size_and_mtime(tmp_path / "data", (-WEIGHT).tobytes())
    assert_compiles(path, -WEIGHT)


def test_a_copy_of_the_model_at_the_same_path_uses_the_entry(path):
    shutil.copy(path, path.with_name("copy")).replace(path)
    assert_computes(pickle.loads(pickle.dumps(load_from_cache(path))))


@pytest.mark.parametrize(
    "keywords",
    [
        {"sess_options": build_options(graph_optimization_level=0)},
        {"sess_options": build_options({"session.set_denormal_as_zero": "1"})},
        {"sess_options": build_options({"tenonrt.disable_plan_cache": "1"})},
        {"sess_options": build_options(sizes_by_name={"n": 3})},
        {"providers": [REFERENCE]},
        {"providers": [(CPU, {"vector_unit": "sse"})]},
        {"disabled_optimizers": ["ConstantFolding"]},
    ],
)
def test_other_settings_do_not_use_the_entry(path, keywords):
    assert_compiles(path, **keywords)
    load_from_cache(path, build_options(logid="other"))


def test_another_processor_does_not_use_the_entry(path, monkeypatch):
    monkeypatch.setattr(entry_key, "describe_processor", lambda: "flags : sse2")
    assert_compiles(path)


def test_a_callers_operators_and_tensors_bypass_the_cache(path, entry):
    options = tenonrt.SessionOptions()
    options.add_initializer("w", -WEIGHT)
    assert_compiles(path, -WEIGHT, options)
    options = tenonrt.SessionOptions()

    @operator("Neg", since=13, shape=like_input)
    def negate_twice(xp, x):
        return x + x

    options.register_custom_ops_library(negate_twice)
    assert_same(tenonrt.InferenceSession(path, options).run(["z"], {"x": X}), [X + X])
    assert list(entry.parent.iterdir()) == [entry]


def test_bytes_unlinked_files_and_failed_providers_write_no_entry(tmp_path, plans_directory):
    source = build_model(TEXT, w=WEIGHT)
    tenonrt.InferenceSession(source)
    with tempfile.TemporaryFile(buffering=0) as stream:
        stream.write(source)
        tenonrt.InferenceSession(f"/proc/self/fd/{stream.fileno()}")
    (tmp_path / "model.onnx").write_bytes(source)
    tenonrt.InferenceSession(tmp_path / "model.onnx", providers=["MissingExecutionProvider", CPU])
    assert not plans_directory.exists()


_PLUGIN = """
from acme_helper import FACTOR
import acme_helper
from tenonrt.plugin import hookimpl, like_input, operator
TENONRT_CONTRACT = 1
@operator("Scale", domain="com.microsoft", since=1, shape=like_input)
def scale(xp, x):
    return x * FACTOR
@hookimpl
def tenonrt_operators():
    return [scale]
"""


@pytest.mark.full
def test_a_change_to_a_plugins_source_is_noticed(tmp_path):
    site = tmp_path / "site"
    (site / "acme-1.dist-info").mkdir(parents=True)
    (site / "acme-1.dist-info" / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (site / "acme-1.dist-info" / "entry_points.txt").write_text("[tenonrt]\nacme = acme\n")
    (site / "acme.py").write_text(_PLUGIN)
    (site / "acme_helper.py").write_text("FACTOR = 2")
    path = tmp_path / "model.onnx"
    path.write_bytes(build_model("(float[1] x) => (float[1] y) { y = com.microsoft.Scale(x) }"))
    script = f"""import sys, tenonrt
print(tenonrt.InferenceSession({str(path)!r}).run(None, {{"x": [1]}})[0][0], "onnx" in sys.modules)"""
    assert run_python("-c", script, sites=[site]) == "2.0 True\n"
    assert run_python("-c", script, sites=[site]) == "2.0 False\n"
    overwrite_keeping_size_and_mtime(site / "acme_helper.py", b"FACTOR = 3")
    assert run_python("-c", script, sites=[site]) == "3.0 True\n"


def test_a_process_whose_source_has_changed_writes_no_entry(path, entry, monkeypatch):
    entry.unlink()
    monkeypatch.setattr(environment, "_IMPORT_TIME_NS", 0)
    assert_compiles(path)
    assert not entry.exists()


def test_a_truncated_or_damaged_entry_costs_only_a_compile(path, entry):
    contents = entry.read_bytes()
    variants = [contents[:size] for size in (0, 20, len(contents) // 2, len(contents) - 1)]
    offsets = [*range(0, 40, 8), len(contents) // 2, *range(len(contents) - 16000, len(contents) - 64, 997)]
    variants += [contents[:offset] + bytes([contents[offset] ^ 1]) + contents[offset + 1 :] for offset in offsets]
    for variant in variants:
        entry.unlink(missing_ok=True)
        entry.write_bytes(variant)
        session = tenonrt.InferenceSession(path)
        assert_computes(session)
        assert_computes(session, names=["y"])


@pytest.mark.parametrize("target", ["entry", "directory"])
def test_an_entry_that_other_users_can_write_is_not_loaded(path, entry, target):
    (entry if target == "entry" else entry.parent).chmod(0o770)
    assert_compiles(path)


def test_the_entry_of_another_model_is_not_loaded(path, entry):
    other_path = path.with_name("other.onnx")
    other_path.write_bytes(build_model(TEXT, w=-WEIGHT))
    tenonrt.InferenceSession(other_path)
    (other_entry,) = set(entry.parent.iterdir()) - {entry}
    other_entry.replace(entry)
    assert_compiles(path)


@pytest.mark.skipif(os.geteuid() != 0, reason="It creates files of root and of another user.")
def test_another_user_trusts_only_a_named_cache_of_root(path, entry, monkeypatch):
    assert entry.stat().st_mode & 0o777 == 0o400  # Other users cannot reach the model.
    os.chown(entry, EPHEMERAL_USER_ID, -1)
    assert_compiles(path)
    monkeypatch.setattr(os, "geteuid", lambda: EPHEMERAL_USER_ID)
    assert_computes(load_from_cache(path))
    monkeypatch.delenv("TENONRT_CACHE_DIR")
    monkeypatch.setattr(entry_store, "get_cache_root", lambda: entry.parent.parent)
    with pytest.raises(PermissionError, match="belongs to user 0"):
        entry_store.open_entry(entry.name)


def test_the_least_recently_used_entries_make_room(path, entry, monkeypatch):
    monkeypatch.setenv("TENONRT_PLAN_CACHE_MIB", "1")
    other_paths = [shutil.copy(path, path.with_name(f"{index}.onnx")) for index in range(4)]
    for other_path in other_paths:
        tenonrt.InferenceSession(other_path)
        time.sleep(0.01)
        load_from_cache(path)
    assert sum(file.stat().st_size for file in entry.parent.iterdir()) <= 1 << 20
    load_from_cache(other_paths[-1])
    assert_compiles(other_paths[0])


@pytest.mark.parametrize("cause", ["no limit", "read-only code cache", "little space", "full disk"])
def test_an_entry_that_does_not_fit_leaves_no_file(path, entry, monkeypatch, cause):
    entry.unlink()
    if cause == "little space":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: mock.Mock(total=1 << 30, free=100 << 20))
    elif cause == "full disk":
        monkeypatch.setattr(EntryWriter, "write", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    else:
        monkeypatch.setenv("TENONRT_PLAN_CACHE_MIB" if cause == "no limit" else "TENONRT_CACHE_MIB", "0")
    assert_compiles(path)
    assert not list(entry.parent.iterdir())


def test_the_partial_file_of_a_killed_writer_is_ignored_and_evicted(path, entry, monkeypatch):
    partial_path = entry.rename(entry.with_name(f"{entry.name}.{'0' * 16}"))
    os.truncate(partial_path, 1 << 20)
    monkeypatch.setenv("TENONRT_PLAN_CACHE_MIB", "1")
    assert_compiles(path)
    assert list(entry.parent.iterdir()) == [entry]
