"""Block sizes follow the host's caches, and neither results nor a targeted model depend on the host's."""

import platform

import pytest

import tenonrt
from tenonrt.platform import CacheSizes
from tenonrt_cpu import cache_sizes
from tenonrt_cpu.cache_sizes import MAX_CACHE_SIZES, MIN_CACHE_SIZES
from tenonrt_cpu.kernels.gemm.cache_blocking import compute_max_k_block_terms, compute_mc_tiles
from tenonrt_cpu.llvm import code_cache
from tenonrt_cpu.runtime.targeted_table import TargetedStepTable
from tests.support.compiler import assert_matches_reference, build_model
from tests.support.kernel_cases import CASES

KIB = 1 << 10
BLOCKED_CASES = [case for case in CASES if case.startswith(("gemm", "conv-int8", "fused-stencil", "per-plane"))]


@pytest.fixture
def set_host_sizes(monkeypatch):
    return lambda sizes: monkeypatch.setattr(cache_sizes, "get_cache_sizes", lambda: sizes)


@pytest.mark.parametrize(
    ("sizes", "expected_terms", "expected_tiles", "expected_intermediate_bytes"),
    [
        (CacheSizes(32 * KIB, 512 * KIB), 384, 8, 128 * KIB),
        (None, 384, 8, 128 * KIB),
        (CacheSizes(48 * KIB, 2048 * KIB), 576, 32, 512 * KIB),
        (CacheSizes(128 * KIB, 3072 * KIB), 768, 32, 512 * KIB),
        (CacheSizes(1, 1), 192, 8, 64 * KIB),
    ],
    ids=["zen3", "unknown", "emerald-rapids", "apple-m1", "tiny"],
)
def test_block_sizes(set_host_sizes, sizes, expected_terms, expected_tiles, expected_intermediate_bytes):
    set_host_sizes(sizes)
    assert compute_max_k_block_terms(64) == expected_terms
    assert compute_mc_tiles(24 * KIB) == expected_tiles
    assert cache_sizes.compute_max_intermediate_bytes() == expected_intermediate_bytes


def test_the_code_key_depends_on_the_cache_sizes(set_host_sizes):
    baseline_key = code_cache._compute_key("kernel")
    set_host_sizes(MAX_CACHE_SIZES)
    assert code_cache._compute_key("kernel") != baseline_key


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The targets are x86-64 levels.")
def test_code_for_a_target_does_not_depend_on_the_host_caches(set_host_sizes, monkeypatch, tmp_path):
    model = build_model("(float[m,1536] x) => (float[m,40] y) { y = MatMul(x, w) }", w=(1536, 40))
    kernel_codes = []
    cross_compile = TargetedStepTable.cross_compile

    def record_code(table, addresses):
        driver, kernels = cross_compile(table, addresses)
        kernel_codes.append([kernel.code for kernel in kernels])
        return driver, kernels

    monkeypatch.setattr(TargetedStepTable, "cross_compile", record_code)
    for sizes in (MIN_CACHE_SIZES, MAX_CACHE_SIZES):
        set_host_sizes(sizes)
        tenonrt.compile_model(model, tmp_path / "model.tenon", target="x86-64-v2")
    small_host_code, large_host_code = kernel_codes
    assert small_host_code == large_host_code


@pytest.mark.full
@pytest.mark.parametrize("sizes", [MIN_CACHE_SIZES, MAX_CACHE_SIZES], ids=["smallest", "largest"])
@pytest.mark.parametrize("case", BLOCKED_CASES)
def test_kernels_agree_with_the_reference_for_any_cache_sizes(set_host_sizes, case, sizes):
    set_host_sizes(sizes)
    assert_matches_reference(*CASES[case]())
