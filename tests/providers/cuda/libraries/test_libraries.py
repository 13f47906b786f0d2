"""Which work goes to cuBLASLt and cuDNN, which epilogues they fuse, and at which precision."""

import numpy as np
import pytest

import tenonrt
from tests.support.compiler import build_model, generate_floats
from tests.support.kernel_cases.attention import build_attention_case
from tests.support.kernel_cases.feeds import generate_feeds
from tests.support.simulated_gpu.sessions import assert_gpu_matches_reference, convert_to_16_bits, create_gpu_session

_BLOCK = """(float[n,8,6,6] x) => (float[] y) { a = Conv(x, v, b)  r = Relu(a)
    c = Conv <pads=[1,1,1,1]> (r, w, b)  s = Add(c, r)  t = Relu(s)  y = Conv(t, v) }"""
_BLOCK_WEIGHTS = {"v": (8, 8, 1, 1), "w": (8, 8, 3, 3), "b": (8,)}


def run_and_list_launches(gpu, source, feeds, session=None, precision=None):
    session = session or create_gpu_session(source)
    gpu.events.clear()
    assert_gpu_matches_reference(source, [feeds], session, precision)
    return [event for event in gpu.events if event[0] in ("kernel", "gemm", "convolution", "attention")]


@pytest.mark.parametrize(
    ("body", "epilogue", "beta", "kernels"),
    [
        ("y = MatMul(x, w)", "DEFAULT", 0, 0),
        ("p = Gemm <alpha=0.5, transB=1> (x, w, b)  y = Relu(p)", "RELU_BIAS", 0, 0),
        ("p = MatMul(x, w)  q = Add(p, b)  y = Add(x, q)", "BIAS", 1, 0),
        ("t = Transpose(x)  p = MatMul(w, t)  y = Transpose(p)", "DEFAULT", 0, 0),
        ("p = MatMul(x, w)  r = Relu(p)  y = Add(r, b)", "DEFAULT", 0, 1),
        ("p = MatMul(x, w)  q = Add(p, b)  y = Gelu(q)", "DEFAULT", 0, 1),  # cuBLASLt's is only the tanh form.
    ],
)
def test_gemm_fuses_supported_epilogues(gpu, body, epilogue, beta, kernels):
    source = build_model(f"(float[m,8] x) => (float[] y) {{ {body} }}", w=(8, 8), b=(8,))
    (event_type, call), *rest = run_and_list_launches(gpu, source, {"x": generate_floats(5, 8)})
    assert (event_type, call["epilogue"], call["beta"], len(rest)) == ("gemm", epilogue, beta, kernels)


@pytest.mark.parametrize(
    ("activation", "dtype", "epilogue"),
    [
        ('y = Gelu <approximate="tanh"> (q)', "float16", "GELU_BIAS"),
        ("y = com.microsoft.FastGelu(p, b)", "bfloat16", "GELU_BIAS"),
        ('y = Gelu <approximate="tanh"> (p)', "float16", "GELU"),
        ('y = Gelu <approximate="tanh"> (q)', "float32", "DEFAULT"),
        ('r = Relu(q)  y = Gelu <approximate="tanh"> (r)', "float16", "DEFAULT"),
        ("y = Gelu(q)", "float16", "DEFAULT"),
        ("t = Tanh(q)  y = Mul(q, t)", "float16", "DEFAULT"),
    ],
)
def test_large_16_bit_gemm_fuses_the_tanh_form_of_gelu(gpu, activation, dtype, epilogue):
    body = f"p = MatMul(x, w)  q = Add(p, b)  {activation}  z = MatMul(y, w)"
    source = build_model(f"(float[m,32] x) => (float[] z) {{ {body} }}", opset=21, w=(32, 32), b=(32,))
    source = source if dtype == "float32" else convert_to_16_bits(source, dtype)
    launches = run_and_list_launches(gpu, source, {"x": generate_floats(40, 32)}, precision=dtype)
    first, second = (index for index, (event_type, _) in enumerate(launches) if event_type == "gemm")
    assert launches[first][1]["epilogue"] == epilogue
    assert second - first - 1 == (1 if epilogue == "DEFAULT" else 0)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("p = MatMul(x, w)  q = Add(p, b)  r = Add(q, x)  y = LayerNormalization(r, b, b)", ["gemm", "kernel"]),
        ("p = MatMul(x, w)  y = com.microsoft.SkipLayerNormalization(p, x, b, b, b)", ["gemm", "kernel"]),
        ("p = MatMul(x, w)  r = Add(p, x)  y = RMSNormalization(r, b)", ["gemm", "kernel"]),
        ("e = Exp(x)  r = Add(e, x)  y = LayerNormalization(r, b, b)", ["kernel"]),
        (
            "g = MatMul(x, w)  u = MatMul(x, v)  s = Sigmoid(g)  a = Mul(g, s)  y = Mul(a, u)",
            ["gemm", "gemm", "kernel"],
        ),
    ],
)
def test_residual_with_norm_and_swiglu_take_one_kernel_for_many_rows(gpu, body, expected):
    source = build_model(f"(float[m,64] x) => (float[] y) {{ {body} }}", opset=23, w=(64, 64), v=(64, 64), b=(64,))
    launches = run_and_list_launches(gpu, source, {"x": generate_floats(40, 64)})
    assert [event_type for event_type, _ in launches] == expected


def test_an_operand_is_copied_into_rows_whose_length_is_a_difference_of_sizes(gpu):
    text = "(double[1,2,h,w] x, double[3,2,2,2] f) => (double[] y) { y = Conv(x, f) }"
    run_and_list_launches(
        gpu,
        build_model(text),
        {"x": generate_floats(1, 2, 4, 5).astype(np.float64), "f": generate_floats(3, 2, 2, 2).astype(np.float64)},
    )
    assert gpu.count_events("gemm") == 1


def test_gemm_declares_misaligned_operands(gpu):
    text = """(float[m,9] x) => (float[] y) <int64[1] s = {1}, int64[1] e = {9}, int64[1] a = {1}> {
        t = Slice(x, s, e, a)  y = MatMul(t, w) }"""
    assert [
        event_type
        for event_type, _ in run_and_list_launches(gpu, build_model(text, w=(8, 3)), {"x": generate_floats(5, 9)})
    ] == ["gemm"]


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_residual_block_is_three_calls_between_two_transposes(gpu, dtype):
    source = build_model(_BLOCK, **_BLOCK_WEIGHTS)
    calls = run_and_list_launches(
        gpu, convert_to_16_bits(source, dtype) if dtype else source, {"x": generate_floats(2, 8, 6, 6)}, precision=dtype
    )
    assert [event_type if event_type == "kernel" else detail["operations"] for event_type, detail in calls] == [
        "kernel",
        ["convolution", "add", "relu"],
        ["convolution", "add", "add", "relu"],
        ["convolution"],
        "kernel",
    ]
    assert {detail["dtype"] for detail in gpu.get_event_details("convolution")} == {dtype or "float32"}


def test_unsupported_fusion_keeps_the_convolution_in_cudnn(gpu):
    gpu.is_unsupported = lambda operation: operation == "relu"
    run_and_list_launches(gpu, build_model(_BLOCK, **_BLOCK_WEIGHTS), {"x": generate_floats(2, 8, 6, 6)})
    assert [detail["operations"] for detail in gpu.get_event_details("convolution")] == [["convolution"]] * 3


@pytest.mark.parametrize(("dtype", "queries", "fused"), [("float16", 16, 1), ("float16", 1, 0), (None, 16, 0)])
def test_attention_goes_to_the_library_in_16_bits(gpu, dtype, queries, fused):
    source = build_model(
        "(float[b,3,m,8] q, float[b,3,n,8] k, float[b,3,n,8] v) => (y) { y = Attention(q, k, v) }", opset=23
    )
    (feeds,) = generate_feeds("q k v", [(2, 3, queries, 8), (2, 3, 24, 8), (2, 3, 24, 8)])
    run_and_list_launches(gpu, convert_to_16_bits(source, dtype) if dtype else source, feeds, precision=dtype)
    assert (gpu.count_events("attention"), gpu.count_events("gemm")) == (fused, 0)


@pytest.mark.parametrize("weights", ["Identity(soft)", "Where(bad, zero, soft)"])
def test_masked_attention_stays_in_a_generated_kernel(gpu, weights):
    (feeds,) = generate_feeds("x keys v mask", [(2, 16, 3, 16), (2, 24, 3, 16), (2, 3, 24, 8), (2, 1, 1, 24)])
    feeds["mask"][0] = -np.inf
    run_and_list_launches(
        gpu, convert_to_16_bits(build_attention_case(16, 8, weights=weights)[0], "float16"), feeds, precision="float16"
    )
    assert (gpu.count_events("attention"), gpu.count_events("gemm")) == (0, 0)


def test_attention_is_not_rounded_because_its_values_have_16_bits(gpu):
    text = "(float[1,2,16,8] q, float[1,2,16,8] k, float16[1,2,16,8] v) => (float[] y) { y = Attention(q, k, v) }"
    x = generate_floats(1, 2, 16, 8)
    run_and_list_launches(gpu, build_model(text, opset=23), {"q": x, "k": -x, "v": x.astype(np.float16)})
    assert not gpu.count_events("attention")


def test_float16_gemm_accumulates_in_float32(gpu):
    source = build_model(
        "(float16[m,8] x) => (float16[] y) { e = Exp(x)  y = MatMul(e, w) }", w=generate_floats(8, 4).astype("f2")
    )
    run_and_list_launches(gpu, source, {"x": generate_floats(5, 8).astype(np.float16)})
    assert [(call["dtype"], call["compute"]) for call in gpu.get_event_details("gemm")] == [("float16", "COMPUTE_32F")]


@pytest.mark.parametrize("options", [{}, {"use_tf32": 0}, {"use_tf32": 1}])
def test_tf32_is_used_only_on_request(gpu, options):
    source = build_model(
        "(float[n,8,4,4] x) => (float[] y) { c = Conv(x, v)  y = MatMul(c, w) }", v=(8, 8, 1, 1), w=(4, 4)
    )
    run_and_list_launches(gpu, source, {"x": generate_floats(2, 8, 4, 4)}, create_gpu_session(source, **options))
    (convolution,) = gpu.get_event_details("convolution")
    (gemm,) = gpu.get_event_details("gemm")
    uses_tf32 = bool(options.get("use_tf32"))
    assert ("TENSOR_CORE" not in convolution["excluded_notes"], gemm["compute"].endswith("TF32")) == (
        uses_tf32,
        uses_tf32,
    )


def test_deterministic_compute_reaches_the_library(gpu):
    source = build_model("(float[n,8,4,4] x) => (float[] y) { y = Conv(x, v) }", v=(8, 8, 1, 1))
    run_and_list_launches(
        gpu,
        source,
        {"x": generate_floats(1, 8, 4, 4)},
        create_gpu_session(source, tenonrt.SessionOptions(use_deterministic_compute=True)),
    )
    assert "NONDETERMINISTIC" in gpu.get_event_details("convolution")[0]["excluded_notes"]


@pytest.mark.parametrize(("operator", "event"), [("MatMul", "gemm"), ("Conv", "convolution")])
def test_autotuner_selects_the_fastest_algorithm_and_caches_it_on_disk(gpu, operator, event, tmp_path, monkeypatch):
    from tenonrt_cuda.libraries.context import get_library_context

    monkeypatch.setenv("TENONRT_CACHE_DIR", str(tmp_path))
    weights = (8, 8) if operator == "MatMul" else (8, 8, 1, 1)
    source = build_model(f"(float[n,8,8,8] x) => (float[] y) {{ y = {operator}(x, w) }}", w=weights)
    feeds = {"x": generate_floats(1, 8, 8, 8)}
    monkeypatch.setattr("tenonrt_cuda.libraries.autotuner._TUNING_TIMEOUT_SECONDS", 600)
    gpu.algorithm_costs = [3.0, 2.0, 1.0, 0.99]
    run_and_list_launches(gpu, source, feeds)
    assert gpu.get_event_details(event)[-1]["algorithm"] == 2

    get_library_context(0).algorithms.clear()
    gpu.algorithm_costs = [1.0, 2.0, 3.0, 4.0]
    run_and_list_launches(gpu, source, feeds)
    assert [call["algorithm"] for call in gpu.get_event_details(event)] == [2]
    run_and_list_launches(
        gpu, source, feeds, create_gpu_session(source, tenonrt.SessionOptions(use_deterministic_compute=True))
    )
    assert [call["algorithm"] for call in gpu.get_event_details(event)] == [0]


@pytest.mark.parametrize("error", [RuntimeError("CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED"), None])
def test_a_convolution_that_cudnn_cannot_run_is_a_warning(gpu, caplog, error):
    from tenonrt_cuda.libraries.context import get_library_context

    def reject_operation(operation):
        if error:
            raise error
        return True

    get_library_context(0)._warn_once.cache_clear()
    gpu.is_unsupported = reject_operation
    source = build_model("(float[n,8,4,4] x) => (float[] y) { y = Conv(x, v) }", v=(8, 8, 1, 1))
    assert_gpu_matches_reference(source, [{"x": generate_floats(batch_size, 8, 4, 4)} for batch_size in (1, 2)])
    (message,) = caplog.messages
    assert "slower" in message and str(error or "no engine") in message


def test_two_convolutions_that_are_added_need_no_kernel_between(gpu):
    body = "a = Conv(x, v, b)  c = Conv <pads=[1,1,1,1]> (x, w, b)  s = Add(a, c)  r = Relu(s)  y = Conv(r, v)"
    calls = run_and_list_launches(
        gpu,
        build_model(f"(float[n,8,6,6] x) => (float[] y) {{ {body} }}", **_BLOCK_WEIGHTS),
        {"x": generate_floats(2, 8, 6, 6)},
    )
    assert [event_type for event_type, _ in calls] == ["kernel", *["convolution"] * 3, "kernel"]


def test_cumsum_launch_count_is_independent_of_its_length(gpu):
    source = build_model("(float[n,t] x) => (float[] y) <int64 axis = {1}> { y = CumSum(x, axis) }")
    assert len(run_and_list_launches(gpu, source, {"x": generate_floats(3, 500)})) == len(
        run_and_list_launches(gpu, source, {"x": generate_floats(3, 2)})
    )
