"""Kernels and the driver as real AArch64 code. On another processor, `make test-aarch64` runs them under QEMU."""

import platform

import ml_dtypes
import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__ as numpy_features

import tenonrt
from tenonrt_cpu.llvm.machine import TargetMachine, get_host_machine
from tenonrt_cpu.runtime import executable
from tenonrt_cpu.runtime.thread_pool import ThreadPool
from tests.support.compiler import assert_matches_reference, build_model, create_compiled_session, generate_floats
from tests.support.guard_pages import install_guard_pages
from tests.support.kernel_cases import CASES
from tests.support.plan_cache import load_from_cache

pytestmark = pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="It needs an Arm processor.")

X = generate_floats(61, 302)
W = generate_floats(302, 130)
MATMUL = build_model("(float[m,302] x) => (float[] y) { y = MatMul(x, w) }", w=W)


@pytest.fixture
def guard_pages(monkeypatch):
    return install_guard_pages(monkeypatch, at_end=True)


@pytest.fixture
def compiled_modules(monkeypatch):
    """The LLVM IR of each module that the test compiles."""
    modules = []
    parse_and_optimize = TargetMachine.parse_and_optimize

    def record_module(machine, module, resources):
        modules.append(str(module))
        return parse_and_optimize(machine, module, resources)

    monkeypatch.setattr(TargetMachine, "parse_and_optimize", record_module)
    return modules


def require_feature(feature):
    if feature not in get_host_machine().enabled_features:
        pytest.skip(f"The processor lacks {feature}.")


def test_host_features_agree_with_numpy():
    assert ("dotprod" in get_host_machine().enabled_features) == numpy_features["ASIMDDP"]


def test_host_unit_is_the_best_that_the_processor_runs(compiled_modules, guard_pages):
    assert_matches_reference(*CASES["gemm-int8-full-range"](), relocate=guard_pages)
    text = "".join(compiled_modules)
    assert ("neon.sdot" in text or "mmla" in text) == numpy_features["ASIMDDP"]


@pytest.mark.parametrize(
    "case",
    """gemm-odd gemm-float16-weights conv-padded conv-winograd-4 depthwise-strided attention-odd attention-with-cache
    loop lstm elementwise 16-bit-floats layer-norm forest-small""".split(),
)
def test_kernel_agrees_with_the_reference(case, guard_pages):
    assert_matches_reference(*CASES[case](), relocate=guard_pages)


@pytest.mark.parametrize("case", ["conv-int8", "gemm-int8-by-4-bit"])
def test_sdot_kernel_agrees_with_the_reference(case, compiled_modules, guard_pages):
    require_feature("dotprod")
    assert_matches_reference(*CASES[case](), "neon+dot", guard_pages)
    assert "aarch64.neon.sdot" in "".join(compiled_modules)


@pytest.mark.parametrize("case", ["conv-int8", "conv-int8-int16-sums-of-channels", "gemm-int8-int16-sums-odd"])
def test_i8mm_kernel_agrees_with_the_reference(case, compiled_modules, guard_pages):
    require_feature("i8mm")
    assert_matches_reference(*CASES[case](), "neon+i8mm", guard_pages)
    assert "aarch64.neon.smmla" in "".join(compiled_modules)


def test_bfdot_kernel_rounds_both_operands(compiled_modules):
    require_feature("bf16")
    (result,) = create_compiled_session(MATMUL, "neon+bf16", product_precision="bfloat16").run(None, {"x": X})
    rounded_x, rounded_w = (array.astype(ml_dtypes.bfloat16).astype(np.float64) for array in (X, W))
    np.testing.assert_allclose(result, rounded_x @ rounded_w, atol=2e-5)
    assert "aarch64.neon.bfdot" in "".join(compiled_modules)


def test_sixteen_threads_match_one(monkeypatch):
    pool = ThreadPool(16)
    monkeypatch.setattr(executable, "get_shared_pool", lambda threads: pool)
    feeds = {"x": generate_floats(200, 302)}
    (expected,) = create_compiled_session(MATMUL, threads=1).run(None, feeds)
    session = create_compiled_session(MATMUL)
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, feeds)[0], expected)


def test_a_compiled_model_loads_without_compiling(tmp_path):
    tenonrt.compile_model(MATMUL, tmp_path / "model.tenon")
    (result,) = load_from_cache(tmp_path / "model.tenon").run(None, {"x": X})
    np.testing.assert_allclose(result, X.astype(np.float64) @ W, atol=2e-5)
