"""Every generator compiles for each real processor, to its own vector instructions."""

import re

import pytest

from tenonrt_cpu.llvm import code_cache
from tenonrt_cpu.llvm.machine import TargetMachine
from tenonrt_cpu.runtime import driver
from tenonrt_cpu.target import VECTOR_UNITS, select_vector_unit
from tests.support.compiler import build_model, create_compiled_session
from tests.support.kernel_cases import CASES

MACHINES = {
    "avx512": (TargetMachine("x86_64-linux-gnu", "x86-64-v4", "+avx,+avx512f,+avx512bw"), r"vfmadd\w+ps\s.*%zmm"),
    "avx2": (TargetMachine("x86_64-linux-gnu", "x86-64-v3", "+avx,+avx2,+fma"), r"vfmadd\w+ps\s.*%ymm"),
    "neon": (TargetMachine("aarch64-linux-gnu", "generic", "+neon"), r"fmla\s+v\d+\.4s"),
}
DOT_PRODUCT_MACHINES = {
    "avx512+vnni": (TargetMachine("x86_64-linux-gnu", "x86-64-v4", "+avx512f,+avx512vnni"), r"vpdpbusd\s.*%zmm"),
    "avx2+vnni": (TargetMachine("x86_64-linux-gnu", "x86-64-v3", "+avx,+avxvnni"), r"vpdpbusd\s.*%ymm"),
    "neon+dot": (TargetMachine("aarch64-linux-gnu", "generic", "+neon,+dotprod"), r"sdot\s"),
    "avx512+bf16": (TargetMachine("x86_64-linux-gnu", "x86-64-v4", "+avx512vnni,+avx512bf16"), r"vdpbf16ps\s.*%zmm"),
    "neon+bf16": (TargetMachine("aarch64-linux-gnu", "generic", "+neon,+dotprod,+bf16"), r"bfdot\s"),
}
LIBC_FUNCTIONS = {"memset", "memcpy", "clock_gettime", "sched_yield", "aligned_alloc", "free"}
LIBC_FUNCTIONS |= {"pthread_getspecific", "pthread_setspecific"}


def compile_to_assembly(case, target, monkeypatch):
    return compile_model_to_assembly(CASES[case]()[0], target, monkeypatch)


def compile_model_to_assembly(source, target, monkeypatch):
    machine, _ = (MACHINES | DOT_PRODUCT_MACHINES)[target]
    load = code_cache.load_functions
    assembly_listings = []

    def record_assembly(description, build_module, *names):
        assembly_listings.append(machine.emit_assembly(build_module(machine)))
        return load(description, build_module, *names)

    monkeypatch.setattr(code_cache, "load_functions", record_assembly)
    create_compiled_session(source, target, product_precision="bfloat16" if "bf16" in target else "float32")
    return assembly_listings


def list_basic_blocks(listing):
    return re.split(r"^(?:\.LBB\w+:|\t(?:j\w+|b\.\w+|[ct]bn?z)\t.*)$", listing, flags=re.MULTILINE)


def find_unexpected_calls(listing):
    called = set(re.findall(r"^\s+(?:callq?|bl)\s+([A-Za-z_]\w*)", listing, re.MULTILINE))
    return called - set(re.findall(r"^(\w+):", listing, re.MULTILINE)) - LIBC_FUNCTIONS


@pytest.mark.parametrize("target", MACHINES | DOT_PRODUCT_MACHINES)
def test_the_features_select_the_vector_unit(target):
    assert select_vector_unit((MACHINES | DOT_PRODUCT_MACHINES)[target][0].enabled_features) == VECTOR_UNITS[target]


@pytest.mark.parametrize("target", MACHINES)
@pytest.mark.parametrize("case", CASES)
def test_a_kernel_needs_no_compiler_runtime(case, target, monkeypatch):
    assembly_listings = compile_to_assembly(case, target, monkeypatch)
    assert assembly_listings and not find_unexpected_calls("\n".join(assembly_listings))


@pytest.mark.parametrize("target", MACHINES)
def test_the_driver_needs_no_compiler_runtime(target):
    machine = MACHINES[target][0]
    listing = machine.emit_assembly(driver.build_driver_module(machine.triple))
    assert "sched_yield" in listing and not find_unexpected_calls(listing)


@pytest.mark.parametrize(
    ("target", "case", "instruction"),
    [
        *((target, "gemm-deep", instruction) for target, (_, instruction) in MACHINES.items()),
        *(
            (name, "gemm-even" if "bf16" in name else "gemm-int8-int16-sums", instruction)
            for name, (_, instruction) in DOT_PRODUCT_MACHINES.items()
        ),
        *((target, "gemm-int8-int16-sums", "vpmaddubsw") for target in ("avx2", "avx512")),
        *((target, "gemm-int8", "vpmaddwd") for target in ("avx2", "avx512")),
    ],
)
def test_the_microkernel_keeps_its_accumulators_in_registers(target, case, instruction, monkeypatch):
    listing = "".join(compile_to_assembly(case, target, monkeypatch))
    hottest_loop = max(list_basic_blocks(listing), key=lambda block: len(re.findall(instruction, block)))
    assert len(re.findall(instruction, hottest_loop)) >= 12
    spills = re.findall(r"%[yz]mm\d+, -?\d*\(%r[sb]p\)|st[rp]\s+q", hottest_loop)
    # The PMADDUBSW microkernel spills an int32 accumulator after each widening.
    allowed_store_count = len(re.findall("vpmaddwd", hottest_loop)) if "ubsw" in instruction else 0
    assert len(spills) <= allowed_store_count


@pytest.mark.parametrize(("channel_count", "kernel_size"), [(64, 1), (3, 7)])
def test_the_k_loop_of_a_fused_convolution_neither_divides_nor_spills(channel_count, kernel_size, monkeypatch):
    """LLVM may move the division that gives the prefetch stride into the loop."""
    text = f"""(float[n,{channel_count},60,60] x) => (float[] y) {{
        c = Conv <strides=[2,2]> (x, f) y = MaxPool <kernel_shape=[3,3], pads=[1,1,1,1]> (c) }}"""
    source = build_model(text, f=(64, channel_count, kernel_size, kernel_size))
    listing = max(compile_model_to_assembly(source, "avx512", monkeypatch), key=len)
    _, instruction = MACHINES["avx512"]
    hot_blocks = [block for block in list_basic_blocks(listing) if len(re.findall(instruction, block)) >= 20]
    assert hot_blocks
    for block in hot_blocks:
        assert not re.search(r"%zmm\d+, -?\d*\(%r[sb]p\)", block)
        _, _, code_after_zeroing = listing[: listing.index(block)].rpartition("vxorps")
        assert "div" not in code_after_zeroing + block
