"""Cases that the sample table cannot express: other dtypes, declared outputs, and outputs that are partly undefined."""

import logging
import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import tenonrt
from tenonrt_testing import assert_matches, without_fallback
from tenonrt_testing.oracles import run_onnxruntime
from tenonrt_testing.samples import get_samples_by_operator
from tenonrt_testing.samples.contrib_attention import make_masks, make_multi_head_sample, make_unit_tensor, to_int32
from tenonrt_testing.samples.contrib_decoders import ROTARY_CACHES, make_gqa_sample
from tenonrt_testing.samples.contrib_dynamic import make_gather_sample, make_lstm_sample
from tenonrt_testing.samples.contrib_quantized import draw_array
from tenonrt_testing.trials import Trial, get_constant_indices
from tenonrt_testing.variants import generate_variants
from tests.support.compiler import CPU, REFERENCE, build_model, create_compiled_session, generate_floats

FAMILIES = ("contrib_fused", "contrib_attention", "contrib_decoders", "contrib_dynamic")
SAMPLES_BY_OPERATOR = {
    key.split("-")[1]: [sample for sample in samples if not sample.error_pattern]
    for key, samples in get_samples_by_operator().items()
    if key.startswith(FAMILIES)
}
parametrize_providers = pytest.mark.parametrize("provider", [CPU, REFERENCE])


def run_variant(variant, provider=CPU, constants=()):
    source = variant.build_model(constants=constants).SerializeToString()
    return tenonrt.InferenceSession(source, providers=[provider]).run(None, variant.build_feeds(constants))


def run_oracle(variant, constants=()):
    return run_onnxruntime(variant.build_model(constants=constants), variant.build_feeds(constants))


def replace_inputs(variant, inputs):
    return replace(variant, inputs=inputs, dtypes=[None if x is None else x.dtype for x in inputs])


@pytest.mark.parametrize("many_samples", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("operator", SAMPLES_BY_OPERATOR)
def test_each_operator_compiles_to_one_partition(operator, many_samples, caplog):
    options = without_fallback()
    options.log_severity_level = 1
    samples = SAMPLES_BY_OPERATOR[operator]
    selected = samples[::5] if many_samples else [random.Random(operator).choice(samples)]
    for sample in selected:
        trial = Trial(generate_variants(sample)[0], True, tuple(filter(None, get_constant_indices(sample))))
        caplog.clear()
        with caplog.at_level(logging.INFO):
            trial.check(CPU, options)
        last_plan = "\n".join(caplog.messages).split("No plan matches")[-1]
        assert last_plan.count(f"{CPU} runs") == 1, trial


@pytest.mark.parametrize("provider", [REFERENCE, pytest.param(CPU, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "operator", sorted(SAMPLES_BY_OPERATOR.keys() - {"NhwcMaxPool", "QEmbedLayerNormalization", "SparseToDenseMatMul"})
)
def test_float16_gives_the_float32_result_rounded(operator, provider):
    def cast_arrays(arrays, old, new):
        return [x.astype(new) if x is not None and x.dtype == old else x for x in arrays]

    variant = generate_variants(SAMPLES_BY_OPERATOR[operator][1 % len(SAMPLES_BY_OPERATOR[operator])])[0]
    float16_variant = replace_inputs(variant, cast_arrays(variant.inputs, np.float32, np.float16))
    actual = run_variant(float16_variant, provider)
    expected = run_variant(
        replace_inputs(variant, cast_arrays(float16_variant.inputs, np.float16, np.float32)), REFERENCE
    )
    assert actual[0].dtype == np.float16
    for actual_output, expected_output in zip(actual, expected):
        np.testing.assert_allclose(
            actual_output, expected_output, rtol=0, atol=2e-3 * np.abs(expected_output).max(initial=0)
        )


@parametrize_providers
def test_multi_head_attention_outputs_its_scores(provider):
    pasts = [make_unit_tensor(2, 2, 2, 4)] * 2
    (variant,) = generate_variants(
        make_multi_head_sample(None, make_masks(5)[3], make_unit_tensor(1, 2, 3, 5), *pasts).outputs(4)
    )
    declared = variant.build_model()
    declared.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_matches(run_variant(variant, provider), run_onnxruntime(declared, variant.build_feeds()))


@parametrize_providers
@pytest.mark.parametrize(
    "window", [{}, {"local_window_size": 3, "sliding_window_cache": 1}], ids=["full cache", "sliding window"]
)
@pytest.mark.parametrize(("total_lengths", "query_lengths"), [([5, 2, 3], [3, 2, 0]), ([1, 6, 4], [1, 1, 2])])
def test_padded_chunks_match_in_their_valid_rows(provider, window, total_lengths, query_lengths):
    sample = make_gqa_sample(
        3, total_lengths, 5 if window else 8, 8, valid=to_int32(query_lengths), **ROTARY_CACHES, **window
    )
    (variant,) = generate_variants(sample)
    y, *caches = run_variant(variant, provider)
    expected_y, *expected_caches = run_oracle(variant)
    for row, (end, count) in enumerate(zip(total_lengths, query_lengths)):
        assert_matches(y[row, :count], expected_y[row, :count])
        cached_length = end - 3 if window and end > 5 else end
        assert_matches(
            [x[row, :, :cached_length] for x in caches], [x[row, :, :cached_length] for x in expected_caches]
        )


@parametrize_providers
def test_qk_norm_equals_prenormalized_inputs(provider):
    sample = make_gqa_sample(
        3,
        [7],
        4,
        q_norm=make_unit_tensor(16),
        k_norm=make_unit_tensor(16),
        qk_norm_epsilon=0.5,
        k_norm_epsilon=0.1,
        **ROTARY_CACHES,
    )
    (variant,) = generate_variants(sample)
    (plain,) = generate_variants(make_gqa_sample(3, [7], 4, **ROTARY_CACHES))
    inputs = list(variant.inputs[:9])
    for index, epsilon in enumerate([0.5, 0.1]):
        heads = inputs[index].reshape(1, 3, -1, 16)
        normed = heads / np.sqrt(np.mean(heads**2, -1, keepdims=True) + epsilon) * variant.inputs[14 + index]
        inputs[index] = normed.reshape(1, 3, -1)
    assert_matches(run_variant(variant, provider), run_oracle(replace_inputs(plain, inputs)))


@pytest.mark.parametrize("axes", [(0, 1), (0, 2), (1, 0), (1, 1), (-1, 1), (2, 2)])
@pytest.mark.parametrize("dtype", ["int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_gather_from_low_precision_tables(dtype, axes):
    shape = [20, 18, 34]
    gather_axis, quantize_axis = axes
    element_type = getattr(ml_dtypes, dtype)
    blocks = [-(-size // 16) if axis == quantize_axis else size for axis, size in enumerate(shape)]
    minimum = 0 if dtype == "uint4" else -6
    zeros = draw_array(element_type, minimum, 6, *blocks) if "int" in dtype else None
    sample = make_gather_sample(
        draw_array(element_type, minimum, 6, *shape),
        [[17, 0], [-1, 40]],
        *blocks,
        zeros=zeros,
        gather_axis=gather_axis,
        quantize_axis=quantize_axis,
    )
    (variant,) = generate_variants(sample)
    constants = [0, 2] if zeros is None else [0, 2, 3]
    assert_matches(run_variant(variant, CPU, constants), run_oracle(variant, constants))


def test_a_table_of_small_floats_may_have_one_scale():
    (variant,) = generate_variants(
        make_gather_sample(draw_array(ml_dtypes.float8_e4m3fn, -6, 6, 5, 20), [4, 1], 1, 1, block_size=0)
    )
    assert_matches(run_variant(variant, CPU, [0, 2]), run_oracle(variant, [0, 2]))


def test_a_quantized_lstm_equals_the_lstm_of_its_dequantized_weights():
    (variant,) = generate_variants(
        make_lstm_sample(np.uint8, 2, make_unit_tensor(2, 40), columns=True, direction="bidirectional")
    )
    x, w, r, bias, *_, w_scale, w_zero, r_scale, r_zero = variant.inputs
    dequantized = {
        name: (quantized.swapaxes(1, 2) - zero[..., None].astype(np.float32)) * scale[..., None]
        for name, quantized, scale, zero in [("w", w, w_scale, w_zero), ("r", r, r_scale, r_zero)]
    }
    text = (
        '(float[4, 2, 3] x) => (y, h, c) { y, h, c = LSTM<hidden_size = 5, direction = "bidirectional">(x, w, r, b) }'
    )
    assert_matches(
        run_variant(variant), onnxruntime.InferenceSession(build_model(text, b=bias, **dequantized)).run(None, {"x": x})
    )


@pytest.mark.parametrize("transpose_a", [0, 1])
@pytest.mark.parametrize("sparse_format", ["coo", "csr"])
def test_sparse_input_times_dense_input(sparse_format, transpose_a):
    source = build_model(
        f"""(sparse_tensor(float[3, 3]) a, float[3, 3] b) => (float[3, 3] y)
        {{ y = com.microsoft.SparseToDenseMatMul<alpha = 0.5, transA = {transpose_a}, transB = 1>(a, b) }}"""
    )
    values = generate_floats(3)
    columns = np.array([1, 0, 2])
    b = generate_floats(3, 3)
    indices = [np.array([[0, 1], [2, 0], [2, 2]])] if sparse_format == "coo" else [columns, np.array([0, 1, 1, 3])]

    def run_matmul(library, session):
        create_sparse_tensor = getattr(library.SparseTensor, f"sparse_{sparse_format}_from_numpy")
        a = create_sparse_tensor([3, 3], values, *indices, library.OrtDevice.make("cpu", 0))
        feeds = {"a": library.OrtValue.ort_value_from_sparse_tensor(a), "b": library.OrtValue.ortvalue_from_numpy(b)}
        return session.run_with_ort_values(["y"], feeds)[0].numpy()

    assert_matches(
        run_matmul(tenonrt, create_compiled_session(source)),
        run_matmul(onnxruntime, onnxruntime.InferenceSession(source)),
    )
