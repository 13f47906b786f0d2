"""Operands and attributes that the specification forbids or omits, with onnxruntime's result as the expected one."""

import numpy as np
import pytest

import tenonrt
from tenonrt_testing import Sample, assert_matches, tensor
from tenonrt_testing.oracles import run_onnxruntime
from tenonrt_testing.samples.linear_models import X, make_linear_sample, make_svc_sample
from tenonrt_testing.trials import get_constant_indices
from tenonrt_testing.variants import generate_variants
from tests.support.compiler import CPU, REFERENCE, build_model, create_compiled_session, generate_floats

NO_AXES = np.zeros(0, np.int64)
BOXES = [tensor(1, 9, 4, low=0, high=4), tensor(1, 2, 9, low=0, high=1)]
RNN_WEIGHTS = [tensor(1, 2, 4), tensor(1, 2, 2), None, None, tensor(1, 3, 2)]
SAMPLES = [
    Sample("Concat", tensor(5, 0), tensor(2, 3), tensor(0, 0), tensor(2, 1), axis=-1),
    Sample("Concat", tensor(0, 3), tensor(2, 0), axis=1),
    Sample("Squeeze", tensor(1, 3, 1), NO_AXES),
    Sample("Squeeze", tensor(1, 3, 1), [0, -3]),
    Sample("ReduceSum", tensor(2, 3, 5), [1, -2], keepdims=2),
    Sample("ReduceMean", tensor(2, 3, 5), [1, 1]),
    Sample("ReduceMean", tensor(2, 0), [1]),
    Sample("Pad", tensor(2), [1, 2, 3, 0], None, [0, 0]),
    Sample("CenterCropPad", tensor(5, 2), [3]),
    Sample("GatherND", tensor(1, 4, 2), tensor(3, 5, 1), batch_dims=1),
    Sample("GatherND", tensor(1, 3, 4), tensor(2, 3, 1), batch_dims=2),
    Sample("PRelu", tensor(1, 3), tensor(2, 1)),
    Sample("Conv", tensor(1, 2, 6, 5), tensor(3, 2, 2, 3), pads=[-1, 2, 1, -2], strides=[2, 1]),
    Sample("MeanVarianceNormalization", tensor(2, 3, 5)),
    Sample("LayerNormalization", tensor(2, 5), tensor(5), stash_type=0),
    Sample("GroupNormalization", tensor(2, 6, 3), tensor(6, 1), tensor(), num_groups=2),
    Sample("RNN", tensor(2, 3, 4, low=-1, high=1), *RNN_WEIGHTS, hidden_size=2, clip=-1.0),
    Sample("RNN", tensor(2, 3, 4), *RNN_WEIGHTS, hidden_size=2, clip=0.0),
    Sample("RNN", tensor(0, 3, 4), *RNN_WEIGHTS, hidden_size=2).outputs(2),
    Sample("Resize", tensor(2, 3), None, [1, 2], coordinate_transformation_mode="tf_crop_and_resize", mode="linear"),
    Sample("RoiAlign", tensor(1, 2, 5, 7), [[0.3, 0.6, 5.2, 3.9]], [0], mode="MAX", sampling_ratio=1),
    Sample("MaxPool", tensor(1, 1, 5), kernel_shape=[2], strides=[2], ceil_mode=2),
    Sample("Reshape", tensor(2, 3), [0, -1], allowzero=2),
    Sample("DFT", tensor(1, 6, 2), onesided=1),
    Sample("STFT", tensor(1, 12, 2), 2, tensor(4), 4),
    Sample("Compress", tensor(2), [[True, False, True]], axis=0),
    Sample("NonMaxSuppression", *BOXES, [3, 1], [0.3, 0.9], [0.2, 0.8]),
    Sample("TopK", tensor(3, 7), [1], sorted=0).outputs(2),
    Sample("ai.onnx.ml::Imputer", [[0, 1, 0]], imputed_value_floats=[7.0, 8.0]),
    make_linear_sample("Regressor", X, 2, intercepts=[1.0], targets=2),
    make_svc_sample(X, "RBF", [2, 3], rho=[0.5, 9.0]),
]


def find_newest_result(sample):
    """Returns the variant at the newest version that onnxruntime has, and its result. Static dims fail its load."""
    *newer_variants, oldest_variant = generate_variants(sample)
    for variant in newer_variants:
        try:
            return variant, run_onnxruntime(variant.build_model(symbolic=True), variant.build_feeds())
        except Exception:
            continue
    return oldest_variant, run_onnxruntime(oldest_variant.build_model(symbolic=True), oldest_variant.build_feeds())


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.op_type)
@pytest.mark.parametrize(
    ("provider", "symbolic"),
    [(REFERENCE, False), (REFERENCE, True), (CPU, True), pytest.param(CPU, False, marks=pytest.mark.full)],
)
def test_node_matches_onnxruntime(sample, provider, symbolic):
    variant, expected = find_newest_result(sample)
    constants = () if sample.op_type == "Concat" else get_constant_indices(sample)
    model = variant.build_model(symbolic=symbolic, constants=constants)
    session = tenonrt.InferenceSession(model.SerializeToString(), providers=[provider])
    assert_matches(session.run(None, variant.build_feeds(constants)), expected)


def test_compiled_concat_accepts_an_empty_cache_of_another_batch_size():
    session = create_compiled_session(
        build_model("(float[b,p] past, float[c,n] x) => (float[] y) { z = Concat<axis=1>(past, x) y = Neg(z) }")
    )
    x = generate_floats(2, 3)
    for past, expected in [(x, -np.hstack([x, x])), (generate_floats(1, 0), -x), (generate_floats(4, 0), -x)]:
        assert_matches(session.run(None, {"past": past, "x": x}), [expected])
    with pytest.raises(tenonrt.InvalidArgument, match="sizes on axis 0"):
        session.run(None, {"past": generate_floats(4, 1), "x": x})
