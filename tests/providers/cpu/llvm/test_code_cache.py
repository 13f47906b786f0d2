"""Code is generated once: for all sizes, for equal layers, and for later processes."""

import numpy as np
import pytest

from tenonrt_cpu.llvm import code_cache, ir
from tenonrt_cpu.llvm.builder import FunctionBuilder
from tenonrt_cpu.llvm.machine import TargetMachine, get_host_machine, link_object
from tests.support.compiler import build_model, create_compiled_session, generate_floats

LAYERS = build_model(
    "(float[b,n,24] x) => (float[b,n,24] y) { p = MatMul(x, u) q = Tanh(p) r = MatMul(q, v) y = Tanh(r) }",
    u=(24, 24),
    v=(24, 24),
)


@pytest.fixture
def compiled_modules(monkeypatch, tmp_path):
    """The modules compiled so far, by a process that starts with an empty cache in `tmp_path`."""
    create_compiled_session(LAYERS)  # The driver is loaded once, and must not count.
    modules = []
    compile_module = TargetMachine.parse_and_optimize

    def record_compile(machine, module, resources):
        modules.append(module)
        return compile_module(machine, module, resources)

    monkeypatch.setenv("TENONRT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(code_cache, "_libraries", {})
    monkeypatch.setattr(TargetMachine, "parse_and_optimize", record_compile)
    return modules


def run_without_loaded_code():
    code_cache._libraries.clear()
    return create_compiled_session(LAYERS).run(None, {"x": generate_floats(2, 3, 24)})[0]


def test_equal_layers_and_all_sizes_share_one_kernel(compiled_modules):
    session = create_compiled_session(LAYERS)
    for batch, length in [(1, 1), (3, 17), (0, 5), (2, 0), (1, 700)]:
        assert session.run(None, {"x": generate_floats(batch, length, 24)})[0].shape == (batch, length, 24)
    assert len(compiled_modules) == 1


def test_the_parts_of_a_long_concatenation_share_their_kernels(compiled_modules):
    names = ", ".join(f"p{index}" for index in range(200))
    reversed_names = ", ".join(reversed(names.split(", ")))
    text = f"""(float[n,600] x) => (float[] y) {{
        {names} = Split <axis=1, num_outputs=200> (x) y = Concat <axis=1> ({reversed_names}) }}"""
    x = generate_floats(5, 600)
    (y,) = create_compiled_session(build_model(text)).run(None, {"x": x})
    np.testing.assert_array_equal(y, x.reshape(5, 200, 3)[:, ::-1].reshape(5, 600))
    assert len(compiled_modules) <= 4


def test_a_later_process_compiles_nothing(compiled_modules, tmp_path):
    np.testing.assert_array_equal(run_without_loaded_code(), run_without_loaded_code())
    assert len(compiled_modules) == 1
    assert (tmp_path / "code").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "corrupt", [lambda code: b"", lambda code: code[:-9], lambda code: code[:99] + b"?" + code[100:]]
)
def test_a_corrupt_entry_is_replaced(compiled_modules, tmp_path, corrupt):
    expected = run_without_loaded_code()
    (entry,) = (tmp_path / "code").iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    for _ in range(2):
        np.testing.assert_array_equal(run_without_loaded_code(), expected)
    assert len(compiled_modules) == 2


def test_a_world_writable_directory_is_not_used(compiled_modules, tmp_path):
    run_without_loaded_code()
    (tmp_path / "code").chmod(0o777)
    run_without_loaded_code()
    assert len(compiled_modules) == 2


def test_an_uncreatable_directory_only_causes_recompilation(compiled_modules, tmp_path):
    (tmp_path / "code").write_text("not a directory")
    np.testing.assert_array_equal(run_without_loaded_code(), run_without_loaded_code())
    assert len(compiled_modules) == 2


def test_an_undefined_symbol_raises_at_link_time():
    module = ir.Module()
    builder = FunctionBuilder(module, "caller", 0)
    builder.emit_return(builder.call("a_function_that_no_library_has"))
    with pytest.raises(RuntimeError, match="caller"):
        link_object(get_host_machine().compile(module), "caller")
