"""Each unit's integer microkernels give exact sums, and store 8-bit weights in about a byte each."""

import re

import numpy as np
import pytest

from tenonrt.plugin import Weight
from tenonrt_cpu.kernels.gemm import int8_pmaddubsw, scheduler
from tenonrt_cpu.kernels.gemm.families import list_families
from tenonrt_cpu.kernels.staging import Staging
from tenonrt_cpu.llvm import code_cache
from tenonrt_cpu.llvm.machine import TargetMachine
from tenonrt_cpu.target import VECTOR_UNITS, select_vector_unit
from tests.support.compiler import assert_matches_reference, build_model, create_compiled_session
from tests.support.kernel_cases.quantized import build_int8_conv_case, generate_extreme_weights

I8MM_MACHINE = TargetMachine("aarch64-linux-gnu", "generic", "+neon,+dotprod,+bf16,+i8mm")
AVX2_MACHINE = TargetMachine("x86_64-linux-gnu", "x86-64-v3", "+avx,+avx2,+fma")


def build_full_range_gemm(k, column_count):
    weights = generate_extreme_weights(np.random.default_rng(k), k, column_count)
    return build_model(f"(uint8[m,{k}] x, uint8 z) => (int32[] y) {{ y = MatMulInteger(x, w, z) }}", w=weights)


@pytest.mark.parametrize("unit", ["avx2", "neon+i8mm"])
@pytest.mark.parametrize(("k", "column_count"), [(67, 37), pytest.param(7001, 130, marks=pytest.mark.full)])
def test_sums_of_full_range_operands_are_exact(k, column_count, unit, guard_pages):
    rng = np.random.default_rng(0)
    runs = [
        {"x": rng.choice(np.uint8([0, 255, 9]), (row_count, k)), "z": np.array(200, np.uint8)}
        for row_count in (1, 2, 3, 7, 8, 0, 300)
    ]
    assert_matches_reference(build_full_range_gemm(k, column_count), runs, unit, guard_pages)


@pytest.mark.parametrize("unit", VECTOR_UNITS)
def test_the_first_integer_family_of_each_unit_is_exact_on_full_range_weights(unit, monkeypatch):
    """Rows of 255 meet columns of -128 and of 127, where a sum of two products saturates int16."""
    selected_families = []
    select_family = scheduler.select_family

    def record_family(*arguments):
        selected_families.append(select_family(*arguments))
        return selected_families[-1]

    monkeypatch.setattr(scheduler, "select_family", record_family)
    monkeypatch.setattr(int8_pmaddubsw, "_MAX_SPLIT_FRACTION", 1)  # Otherwise that family declines these weights.
    rng = np.random.default_rng(0)
    weights = rng.integers(-128, 128, (768, 37), np.int8)
    weights[:, :2] = [-128, 127]
    x = rng.integers(0, 256, (19, 768), np.uint8)
    x[:2] = [[0], [255]]
    source = build_model("(uint8[19,768] x, uint8 z) => (int32[] y) { y = MatMulInteger(x, w, z) }", w=weights)
    (y,) = create_compiled_session(source, unit).run(None, {"x": x, "z": np.array(3, np.uint8)})
    np.testing.assert_array_equal(y, (x.astype(np.int64) - 3) @ weights)
    assert selected_families == list_families(VECTOR_UNITS[unit])[:1]


@pytest.mark.parametrize("unit", ["neon+i8mm"])
def test_a_grouped_int8_convolution_is_exact(unit, guard_pages):
    assert_matches_reference(*build_int8_conv_case(26, group=2, filter_count=38), unit, guard_pages)


@pytest.mark.parametrize("unit", ["avx2", "avx512", "neon"])
def test_full_range_weights_are_not_stored_as_int16(unit, monkeypatch):
    byte_counts = []
    pack_weight = Weight.packed

    def record_size(weight, packing):
        packed = pack_weight(weight, packing)
        byte_counts.append(packed.nbytes)
        return packed

    monkeypatch.setattr(Weight, "packed", record_size)
    create_compiled_session(build_full_range_gemm(128, 64), unit)
    assert byte_counts == [128 * 64]


def test_i8mm_is_selected_by_its_features():
    assert select_vector_unit(I8MM_MACHINE.enabled_features) == VECTOR_UNITS["neon+i8mm"]


@pytest.mark.parametrize(
    ("unit", "machine", "expected", "unexpected"),
    [("neon+i8mm", I8MM_MACHINE, "smmla", "sdot"), ("avx2", AVX2_MACHINE, "vpmaddwd", "vpmulld")],
    ids=["i8mm", "avx2"],
)
def test_a_microkernel_uses_its_instruction(unit, machine, expected, unexpected, monkeypatch):
    load_functions = code_cache.load_functions
    mnemonics = set()

    def record_assembly(description, build_module, *names):
        if "Gemm(" in description:
            mnemonics.update(re.findall(r"\w+", machine.emit_assembly(build_module(machine))))
        return load_functions(description, build_module, *names)

    monkeypatch.setattr(code_cache, "load_functions", record_assembly)
    create_compiled_session(build_full_range_gemm(128, 64), unit)
    assert expected in mnemonics
    assert unexpected not in mnemonics


def test_a_channels_first_image_is_transposed_once_and_not_for_each_window(monkeypatch):
    copy_sizes = []
    add_kernel = Staging.add_kernel

    def record_size(staging, kernel):
        copy_sizes.append(kernel.buffer.size)
        add_kernel(staging, kernel)

    monkeypatch.setattr(Staging, "add_kernel", record_size)
    rng = np.random.default_rng(0)
    text = "(uint8[2,40,9,11] x) => (int32[] y) { y = ConvInteger <group=2> (x, f) }"
    source = build_model(text, f=generate_extreme_weights(rng, 38, 20, 3, 3))
    assert_matches_reference(source, [{"x": rng.integers(0, 256, (2, 40, 9, 11), np.uint8)}], "avx2+vnni")
    assert copy_sizes == [2 * 40 * 9 * 11]
