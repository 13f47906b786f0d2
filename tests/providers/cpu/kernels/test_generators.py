"""Generated kernels against the reference, at every vector width, with guard pages around their buffers."""

import pytest

from tenonrt_cpu.llvm import code_cache
from tests.support.compiler import assert_matches_reference, create_compiled_session
from tests.support.kernel_cases import CASES


@pytest.mark.parametrize("case", CASES)
def test_kernel_agrees_with_the_reference(case, unit, guard_pages):
    assert_matches_reference(*CASES[case](), unit, guard_pages)


@pytest.mark.parametrize("unit", ["avx512+vnni", "avx2+vnni", "neon+dot"])
@pytest.mark.parametrize("case", [case for case in CASES if "int8" in case])
def test_vnni_and_sdot_kernels_agree_with_the_reference(case, unit, guard_pages):
    assert_matches_reference(*CASES[case](), unit, guard_pages)


@pytest.mark.parametrize(
    ("case", "generator"),
    [
        ("gemm-int8-int16-sums", "Int16AccumulateGemm"),
        ("gemm-int8-int16-sums-odd", "Int16AccumulateGemm"),
        ("conv-int8-int16-sums", "Int16AccumulateGemm"),
        ("conv-winograd-4", "WinogradFallback"),
        ("conv-int8-winograd", "WinogradInputTransform"),
        ("gemm-int8-by-4-bit", "BlockQuantizedInt8Gemm"),
        ("gemm-float16-weights", "Float16WeightGemm"),
        ("depthwise-in-blocks", "Stencil"),
        ("depthwise-strided", "Stencil"),
        ("depthwise-dilated", "Stencil"),
        ("pool-in-blocks", "Stencil"),
        *((case, "FusedConvStencil") for case in CASES if case.startswith("fused-stencil")),
        ("per-plane", "TileFusion"),
        ("per-plane-with-weights", "TileFusion"),
        ("attention-with-cache", "KVCacheCopy"),
        ("attention-with-shared-cache", "KVCacheCopy"),
        ("transpose-with-epilogue", "TransposeKernel"),
        ("softmax-last", "StoreAndForward"),
        ("padded-output", "TileFusion"),
        ("int8-lookup", "ByteLookup"),
        ("group-norm", "_PartialsReduction"),
        ("softmax-down-columns", "_PartialsReduction"),
        ("forest-many-thresholds", "BranchlessTreeLanes"),
        ("forest-wide", "BranchlessRowLanes"),
        ("forest-wide", "TreeTraversal"),
    ],
)
def test_a_case_reaches_its_intended_generator(case, generator, monkeypatch):
    descriptions = []
    load_functions = code_cache.load_functions

    def record_load(description, *arguments):
        descriptions.append(description)
        return load_functions(description, *arguments)

    monkeypatch.setattr(code_cache, "load_functions", record_load)
    source, _ = CASES[case]()
    create_compiled_session(source, "avx2")
    assert f"{generator}(" in "".join(descriptions)
