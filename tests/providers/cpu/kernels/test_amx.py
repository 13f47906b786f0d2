"""The AMX GEMM, on the host's tile registers if it has them, and always on emulated ones."""

import ml_dtypes
import numpy as np
import pytest

from tenonrt_cpu.llvm import code_cache, machine
from tests.support.compiler import assert_matches_reference, build_model, create_compiled_session, generate_floats
from tests.support.kernel_cases.quantized import build_int8_conv_case, generate_extreme_weights

UNIT = "avx512+amx"


@pytest.fixture(params=["host", "emulated"], autouse=True)
def require_amx_gemm(request, monkeypatch):
    descriptions = []
    load_functions = code_cache.load_functions

    def record_load(description, build_module, *names):
        descriptions.append(description)
        if request.param == "host":
            return load_functions(description, build_module, *names)
        return load_functions(f"emulated {description}", lambda host: build_module(remove_amx(host)), *names)

    monkeypatch.setattr(code_cache, "load_functions", record_load)
    yield
    assert "AmxGemm(" in "".join(descriptions)


def remove_amx(host):
    return machine.TargetMachine(host.triple, host.cpu_name, host.features.replace("+amx-", "-amx-"))


@pytest.mark.parametrize(
    ("k", "column_count"), [(16, 3), (65, 37), (384, 64), pytest.param(4100, 290, marks=pytest.mark.full)]
)
def test_int8_sums_are_exact(k, column_count, guard_pages):
    rng = np.random.default_rng(k)
    weights = generate_extreme_weights(rng, k, column_count)
    text = f"(uint8[m,{k}] x, uint8 z) => (int32[] y) {{ y = MatMulInteger(x, w, z) }}"
    runs = [
        {"x": rng.choice(np.uint8([0, 255, 9]), (row_count, k)), "z": np.array(200, np.uint8)}
        for row_count in (1, 16, 17, 32, 70, 0)
    ]
    assert_matches_reference(build_model(text, w=weights), runs, UNIT, guard_pages)


@pytest.mark.parametrize(("channel_count", "group"), [(16, 1), (90, 1), (64, 2)])
def test_int8_convolutions_are_exact(channel_count, group, guard_pages):
    assert_matches_reference(*build_int8_conv_case(channel_count, group=group, filter_count=38), UNIT, guard_pages)


def test_a_bfloat16_nan_stays_in_its_row(guard_pages):
    x = generate_floats(45, 96)
    x[3, 95] = np.nan
    weights = generate_floats(96, 50)
    source = build_model("(float[m,96] x) => (float[] y) { y = MatMul(x, w) }", w=weights)
    (result,) = create_compiled_session(source, UNIT, product_precision="bfloat16").run(None, {"x": guard_pages(x)})
    rounded_x, rounded_weights = (array.astype(ml_dtypes.bfloat16).astype(np.float64) for array in (x, weights))
    np.testing.assert_allclose(result, rounded_x @ rounded_weights, atol=2e-5)
