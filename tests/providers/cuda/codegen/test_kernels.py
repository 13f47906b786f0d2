"""Generated kernels and library calls against the reference, with feeds of odd sizes, of size 1 and of size 0."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import tenonrt
from tests.support.compiler import build_model, generate_floats
from tests.support.kernel_cases import CASES
from tests.support.kernel_cases.attention import build_attention_case
from tests.support.kernel_cases.conv import build_conv_case
from tests.support.kernel_cases.feeds import build_single_input_case, generate_feeds
from tests.support.simulated_gpu.sessions import assert_gpu_matches_reference, convert_to_16_bits, create_gpu_session

_QUICK_CASES = {"gemm-odd", "conv-padded", "layer-norm", "cumsum", "gather-rows", "16-bit-floats"}
_QUICK_CASES |= {"softmax-last", "gemm-integer"}
_FLOAT_LIBRARY_CASES = [
    name for name in CASES if name.startswith(("gemm", "conv")) and "int" not in name and "-bit" not in name
]


def create_params(names, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]


@pytest.mark.parametrize("case", create_params([name for name in CASES if not name.startswith("forest")], _QUICK_CASES))
def test_kernel_agrees_with_the_reference(any_gpu, case):
    source, runs = CASES[case]()
    has_control_flow = case in ("if", "loop", "scan")  # Those nodes run on the host, their bodies on the GPU.
    assert_gpu_matches_reference(
        source, runs, create_gpu_session(source, tenonrt.SessionOptions() if has_control_flow else None)
    )


@pytest.mark.parametrize("case", create_params(_FLOAT_LIBRARY_CASES, {"gemm-narrow", "conv-1d"}))
def test_fallback_kernels_run_unsupported_library_calls(gpu, cache, case):
    gpu.is_unsupported = lambda operation: True
    assert_gpu_matches_reference(*CASES[case]())
    assert not gpu.count_events("gemm") and not gpu.count_events("convolution")
    gpu.compile_with_nvrtc(cache.mkdir("nvrtc"))


def _build_padded_attention_case():
    sizes = [(2, 16, 24), (1, 1, 9)]
    runs = [[(b, q, 3, 16), (b, k, 3, 16), (b, 3, k, 8), (b, 1, 1, k)] for b, q, k in sizes]
    runs = generate_feeds("x keys v mask", *runs)
    runs[0]["mask"][1, ..., 5:] = -np.inf
    return build_attention_case(16, 8)[0], runs


_FLOAT16_CASES = {
    "gemm": CASES["gemm-odd"],
    "convolution": lambda: build_conv_case(8, 16, (3, 3), ", pads=[1,1,1,1]"),
    "attention": _build_padded_attention_case,
    "layer-norm": CASES["layer-norm"],
    "max-pool": CASES["max-pool"],
    "lstm": CASES["lstm"],
}


@pytest.mark.parametrize("dtype", create_params(["float16", "bfloat16"], {"float16"}))
@pytest.mark.parametrize("case", create_params(_FLOAT16_CASES, {"gemm", "attention"}))
def test_16_bit_model_agrees_with_the_reference(any_gpu, case, dtype):
    source, runs = _FLOAT16_CASES[case]()
    assert_gpu_matches_reference(convert_to_16_bits(source, dtype), runs, precision=dtype)


@pytest.mark.parametrize(("code", "dtype"), [(10, np.float16), (16, ml_dtypes.bfloat16)])
def test_rounding_to_16_bits_is_exact(any_gpu, code, dtype):
    ties = (
        np.arange(1 << 16, dtype=np.uint32) << 16 | 0x8000,
        np.arange(1 << 19, step=7, dtype=np.uint32) << 13 | 0x1000,
    )
    x = np.concatenate([*ties, ties[0] + 1, ties[0] - 0x8000]).view(np.float32)
    source = build_model(f"(float[n] x) => ({np.dtype(dtype).name}[n] y) {{ y = Cast <to={code}> (x) }}")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            create_gpu_session(source).run(None, {"x": x})[0].astype("f"), x.astype(dtype).astype("f")
        )


def test_a_long_sum_keeps_its_precision(any_gpu):
    source = build_model("(float[n,3] x) => (float[] y) <int64[1] axes = {0}> { y = ReduceSum(x, axes) }")
    assert_gpu_matches_reference(source, [{"x": np.full((400_000, 3), 0.1, np.float32)}])


def test_rows_beyond_the_largest_grid_are_reached(any_gpu):
    assert_gpu_matches_reference(*build_single_input_case("{ y = Neg(x) }", ((1 << 21) + 77,), declared="n"))


def test_denormals_are_kept(any_gpu):
    source = build_model("(float[n] x) => (float[n] y) { y = Add(x, x) }")
    assert create_gpu_session(source).run(None, {"x": np.float32([1e-45])})[0] == np.float32(3e-45)


@pytest.mark.parametrize("operator", ["MatMul", "Conv"])
def test_a_fused_relu_keeps_nan(any_gpu, operator):
    weights = (8, 8) if operator == "MatMul" else (8, 8, 1, 1)
    source = build_model(
        f"(float[1,8,8,8] x) => (float[] y) {{ p = {operator}(x, w)  r = Relu(p)  y = {operator}(r, w) }}", w=weights
    )
    x = generate_floats(1, 8, 8, 8)
    x[0, 1, 2, 3] = np.nan
    assert_gpu_matches_reference(source, [{"x": x}])


def test_a_models_names_never_reach_the_source(gpu):
    model = onnx.load_from_string(build_model("(float[n] x, int64[k] at) => (float[] y) { y = Gather(x, at) }"))
    model.graph.node[0].name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "*/ unusual; {"
    assert_gpu_matches_reference(model.SerializeToString(), [{"x": generate_floats(5), "at": np.array([4, -1])}])
    assert gpu.sources and not any("unusual" in source for source in gpu.sources)
