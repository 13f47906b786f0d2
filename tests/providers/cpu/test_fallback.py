"""A generator that fails falls back to a simpler one, and finally to the reference provider."""

import logging

import numpy as np
import pytest

import tenonrt
from tenonrt.errors import CompileError
from tenonrt_cpu.llvm import code_cache
from tests.support.compiler import (
    CPU,
    REFERENCE,
    build_model,
    build_no_fallback_options,
    build_options,
    generate_floats,
)

SOURCE = build_model(
    """(float[2,n,8] x) => (float[] y) { q = MatMul(x, w) k = Transpose<perm=[0,2,1]>(x)
        s = MatMul(q, k) p = Softmax(s) a = MatMul(p, x) t = Atan(a) y = Add(t, x) }""",
    w=(8, 8),
)


@pytest.fixture
def break_generator(monkeypatch):
    """Makes code generation raise for each kernel whose cache key contains `text`, with strict mode off."""
    monkeypatch.delenv("TENONRT_STRICT_COMPILE")
    load = code_cache.load_functions

    def install(text, error=ValueError):
        def load_or_raise(description, *arguments):
            if text in description:
                raise error("a defect")
            return load(description, *arguments)

        monkeypatch.setattr(code_cache, "load_functions", load_or_raise)

    return install


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("failing_key_text", "expected_generators", "reference_nodes"),
    [
        ("Attention(", {"TiledGemm", "LoopNestKernel"}, []),
        ("RegisterTile(", {"LoopNestKernel"}, []),
        ("ARCTAN", None, ["Atan"]),
    ],
)
def test_a_failed_generator_gives_correct_results_and_one_warning(
    failing_key_text, expected_generators, reference_nodes, break_generator, caplog
):
    break_generator(failing_key_text)
    session = tenonrt.InferenceSession(SOURCE, build_options(log_severity_level=0))
    reference = tenonrt.InferenceSession(SOURCE, build_options(log_severity_level=2), [REFERENCE])
    with caplog.at_level(logging.DEBUG):
        for length in (11, 1, 0):
            feeds = {"x": generate_floats(2, length, 8)}
            np.testing.assert_allclose(session.run(None, feeds)[0], reference.run(None, feeds)[0], atol=1e-5)
    (warning,) = get_warnings(caplog)
    assert f"{CPU} could not compile the nodes from MatMul 'n0' on: ValueError('a defect')" in warning
    kernels = [record.args[1].split(": ") for record in caplog.records if record.levelno == logging.DEBUG]
    assert [nodes.split()[0] for generator, nodes in kernels if generator == "NumPy"] == reference_nodes * 3
    assert (
        expected_generators is None
        or {generator for generator, _ in kernels} - {"TransposeKernel"} == expected_generators
    )


def test_a_loop_whose_body_fails_runs_with_one_warning(break_generator, caplog):
    break_generator("ARCTAN")
    text = """(float[n] x, int64 count) => (float[] y) { y = Loop(count, "", x) <body = step
        (int64 i, bool c, float[] s) => (bool d, float[] t) { d = Identity(c) t = Atan(s) }> }"""
    (y,) = tenonrt.InferenceSession(build_model(text)).run(None, {"x": generate_floats(5), "count": np.array(2)})
    np.testing.assert_allclose(y, np.arctan(np.arctan(generate_floats(5))), rtol=1e-6)
    assert len(get_warnings(caplog)) == 1


def test_disable_cpu_ep_fallback_keeps_the_error(break_generator):
    break_generator("Attention(")
    with pytest.raises(tenonrt.EPFail, match="could not compile the nodes from MatMul"):
        tenonrt.InferenceSession(SOURCE, build_no_fallback_options())


def test_strict_mode_keeps_the_error(break_generator, monkeypatch):
    break_generator("Attention(")
    monkeypatch.setenv("TENONRT_STRICT_COMPILE", "1")
    with pytest.raises(CompileError, match="a defect"):
        tenonrt.InferenceSession(SOURCE)


@pytest.mark.parametrize("error", [MemoryError, tenonrt.EPFail, tenonrt.InvalidArgument])
def test_other_errors_are_not_hidden(error, break_generator, caplog):
    break_generator("Attention(", error)
    with pytest.raises(tenonrt.errors.Error, match="a defect"):
        tenonrt.InferenceSession(SOURCE)
    assert get_warnings(caplog) == []
