"""Properties of network layers that the samples do not check: compilation, and random window geometry."""

import random

import numpy as np
import pytest

import tenonrt
from tenonrt_testing import Sample, check_trials, tensor, trials_of
from tenonrt_testing.samples import attention, convolutions, normalizations, poolings, quantization
from tests.support.compiler import (
    CPU,
    REFERENCE,
    assert_matches_reference,
    build_model,
    generate_floats,
    list_scheduled_kernels,
)

FALLBACK_OPERATORS = {"MaxUnpool", "DequantizePacked"}
FIRST_SAMPLES = {
    sample.op_type: sample
    for family in (attention, convolutions, normalizations, poolings, quantization)
    for sample in reversed(family.SAMPLES)
    if sample.op_type not in FALLBACK_OPERATORS
}


@pytest.mark.parametrize("op_type", FIRST_SAMPLES)
def test_layer_compiles_with_symbolic_dims(op_type):
    options = tenonrt.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    trial = [trial for trial in trials_of([FIRST_SAMPLES[op_type]])[:4] if trial.symbolic][-1]
    trial.check(CPU, options)


@pytest.mark.parametrize("node", ["Attention(q, k, k)", "Attention <is_causal=1, softcap=2.0> (q, k, k, mask)"])
def test_attention_does_not_materialize_scores(node):
    inputs = "float[b,4,n,16] q, float[b,2,m,16] k, bool[n,m] mask"
    source = build_model(f"({inputs}) => (float[] y) {{ y = {node} }}", opset=24)
    feeds = {
        "q": generate_floats(2, 4, 9, 16),
        "k": generate_floats(2, 2, 11, 16),
        "mask": generate_floats(9, 11) > 0.3,
    }
    assert_matches_reference(source, [feeds])
    generators = [generator for generator, _ in list_scheduled_kernels(source, feeds)]
    assert generators.count("Attention") == 1
    assert "TiledGemm" not in generators


def test_group_normalization_18_scales_each_group():
    body = "{ y = GroupNormalization <num_groups=2, epsilon=0.0> (x, scale, bias) }"
    source = build_model(
        f"(float[1,4] x) => (float[] y) {body}", 18, scale=np.float32([2, 3]), bias=np.float32([0, 10])
    )
    (y,) = tenonrt.InferenceSession(source, providers=[REFERENCE]).run(None, {"x": np.float32([[1, 5, 8, 4]])})
    assert y.tolist() == [[-2, 2, 13, 7]]


def make_random_window_sample(op_type, rng):
    rank = rng.randint(1, 3)

    def draw_per_axis(low, high):
        return [rng.randint(low, high) for _ in range(rank)]

    kernel = draw_per_axis(1, 4)
    strides = draw_per_axis(1, 4)
    dilations = draw_per_axis(1, 3)
    sizes = [(size - 1) * dilation + extra for size, dilation, extra in zip(kernel, dilations, draw_per_axis(1, 6))]
    operands = [tensor(2, 4, *sizes, low=-1, high=1)]
    pads = [rng.randrange(size) for size in kernel * 2]
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
    if "Conv" in op_type:
        group = rng.choice([1, 2, 4])
        attributes["group"] = group
        operands += [tensor(4, 4 // group, *kernel, low=-1, high=1), tensor(4)]
    else:
        attributes["ceil_mode"] = rng.randrange(2)
    if op_type == "ConvTranspose":
        attributes["output_padding"] = [rng.randrange(stride) for stride in strides]
    if op_type == "AveragePool":
        attributes["count_include_pad"] = rng.randrange(2)
    sample = Sample(op_type, *operands, **attributes).opsets(22).over(np.float32)
    return sample.trusting("onnxruntime", because="onnx.reference mishandles ceil mode and groups.")


@pytest.mark.parametrize(("provider", "count"), [(REFERENCE, 25), pytest.param(CPU, 12, marks=pytest.mark.full)])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
def test_random_windows_match_onnxruntime(op_type, provider, count):
    rng = random.Random(op_type)
    check_trials([rng.choice(trials_of([make_random_window_sample(op_type, rng)])) for _ in range(count)], provider)
