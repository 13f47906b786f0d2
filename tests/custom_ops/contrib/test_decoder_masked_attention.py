"""The forms of DecoderMaskedMultiHeadAttention that onnxruntime cannot run as a sample."""

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt_testing.comparison import assert_matches
from tenonrt_testing.oracles import run_onnxruntime
from tenonrt_testing.samples.contrib_decoding_steps import BEAMS, CACHE, TOKEN, make_self_attention_sample
from tenonrt_testing.samples.contrib_fused import make_contrib_sample
from tenonrt_testing.variants import generate_variants

CROSS_ATTENTION = make_contrib_sample("DecoderMaskedMultiHeadAttention", TOKEN, CACHE, CACHE, num_heads=2, output_qk=1)


def run_reference_provider(model, feeds):
    return tenonrt.InferenceSession(model.SerializeToString(), providers=["ReferenceExecutionProvider"]).run(
        None, feeds
    )


@pytest.mark.parametrize("sample", [CROSS_ATTENTION, make_self_attention_sample(None, None, *BEAMS, output_qk=1)])
def test_scores_output(sample):
    (variant,) = generate_variants(sample.outputs(4))
    model = variant.build_model()
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    if sample is CROSS_ATTENTION:
        model.graph.node[0].output[1:3] = ["", ""]
        del model.graph.output[1:3]
    feeds = variant.build_feeds()
    assert_matches(run_reference_provider(model, feeds), run_onnxruntime(model, feeds))


def test_packed_qkv_equals_separate_inputs():
    (variant,) = generate_variants(make_self_attention_sample())
    expected = run_onnxruntime(variant.build_model(), variant.build_feeds())
    variant.inputs[:3] = [np.concatenate(variant.inputs[:3], axis=2), None, None]
    assert_matches(run_reference_provider(variant.build_model(), variant.build_feeds()), expected)
