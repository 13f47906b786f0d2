"""GEMMs and convolutions with integer or block-quantized operands."""

import numpy as np

from tests.support.compiler import build_model


def generate_extreme_weights(rng, *shape):
    return rng.choice(np.array([-128, 127, 3], np.int8), shape)


def generate_small_weights(rng, *shape):
    """Small enough for int16 accumulation. The first column has every kind of segment that must be split."""
    weights = rng.integers(-20, 21, shape, np.int8)
    column = weights[:, 0] if len(shape) == 2 else weights[0].reshape(-1)
    overflowing = np.resize(np.repeat(np.int8([-128, 127, 32, -32, 0, 31]), 16), len(column))
    overflowing[64:68] = [65, 64, -128, -1][: len(overflowing[64:68])]
    column[:96] = overflowing[:96]
    return weights


def build_int8_gemm_case(
    k,
    has_constant_weights=True,
    generate_weights=generate_extreme_weights,
    input_type="uint8",
    weight_zero_point=None,
    column_count=37,
):
    """Every extreme of both operands and of their zero points."""
    rng = np.random.default_rng(k)
    limits = np.iinfo(input_type)
    weights = generate_weights(rng, k, column_count)
    zero_points = rng.choice(np.array([-128, 127, 0], np.int8), column_count)
    if weight_zero_point == 0:
        zero_points = np.zeros(column_count, np.int8)
    elif weight_zero_point is not None:
        weights = weights.view(np.uint8) ^ 128
        zero_points = np.array(weight_zero_point, np.uint8)
    input_values = np.array([limits.min, limits.max, 9], input_type)
    runs = [
        {"x": rng.choice(input_values, (row_count, k)), "z": np.array(zero_point, input_type)}
        for row_count, zero_point in [(1, limits.min), (23, limits.max), (0, 7)]
    ]
    runs[1]["x"][:2] = [[limits.min], [limits.max]]
    inputs = f"{input_type}[m,{k}] x, {input_type} z"
    initializers = {"v": zero_points}
    if has_constant_weights:
        initializers["w"] = weights
    else:
        inputs += f", int8[{k},{column_count}] w"
        runs = [feeds | {"w": weights} for feeds in runs]
    return build_model(f"({inputs}) => (int32[] y) {{ y = MatMulInteger(x, w, z, v) }}", **initializers), runs


def build_int8_conv_case(channel_count, generate_weights=generate_extreme_weights, group=1, filter_count=19):
    rng = np.random.default_rng(0)
    node = f"y = ConvInteger <pads=[1,1,1,1], group={group}> (x, f, z)"
    text = f"(uint8[n,{channel_count},9,11] x, uint8 z) => (int32[] y) {{ {node} }}"
    source = build_model(text, f=generate_weights(rng, filter_count, channel_count // group, 3, 3))
    images = rng.choice(np.uint8([0, 255, 77]), (2, channel_count, 9, 11))
    return source, [{"x": images, "z": np.array(zero_point, np.uint8)} for zero_point in (200, 0)]


def build_block_quantized_case(bits, block_size, k, has_zero_points, accuracy_level=0):
    """Each block of the input is int8 values times a scale, so quantizing it loses nothing."""
    rng = np.random.default_rng(0)
    block_count = k // block_size
    attributes = f"K={k}, N=37, bits={bits}, block_size={block_size}, accuracy_level={accuracy_level}"
    operands = "x, b, s, z" if has_zero_points else "x, b, s"
    text = f"(float[m,{k}] x) => (float[m,37] y) {{ y = com.microsoft.MatMulNBits <{attributes}> ({operands}) }}"
    initializers = {"b": rng.integers(0, 256, (37, block_count, block_size * bits // 8), np.uint8)}
    initializers["b"][0] = 255
    if has_zero_points:
        initializers["z"] = rng.integers(0, 256, 37 * -(-block_count * bits // 8), np.uint8)
    runs = []
    for row_count in (1, 0, 61):
        quantized = rng.integers(-127, 128, (row_count, block_count, block_size))
        quantized[..., 3] = -127
        quantized[-1:] = 127
        scales = 2.0 ** rng.integers(-9, -5, (row_count, block_count, 1))
        runs.append({"x": np.float32(quantized * scales).reshape(row_count, k)})
    runs[-1]["x"][0] = 0
    return build_model(text, s=(37 * block_count,), **initializers), runs


CASES = {
    "gemm-int8": lambda: build_int8_gemm_case(802),
    "gemm-int8-odd": lambda: build_int8_gemm_case(33),
    "gemm-int8-full-range": lambda: build_int8_gemm_case(35, input_type="int8", weight_zero_point=0),
    "gemm-int8-int16-sums": lambda: build_int8_gemm_case(
        1700, generate_weights=generate_small_weights, weight_zero_point=0
    ),
    "gemm-int8-int16-sums-odd": lambda: build_int8_gemm_case(
        101, generate_weights=generate_small_weights, input_type="int8", weight_zero_point=128, column_count=83
    ),
    "gemm-int8-of-inputs": lambda: build_int8_gemm_case(10, has_constant_weights=False),
    "gemm-4-bit": lambda: build_block_quantized_case(4, 32, 992, has_zero_points=False),
    "gemm-int8-by-4-bit": lambda: build_block_quantized_case(4, 32, 992, has_zero_points=False, accuracy_level=4),
    "gemm-int8-by-2-bit": lambda: build_block_quantized_case(2, 64, 192, has_zero_points=True, accuracy_level=4),
    "gemm-int8-by-8-bit": lambda: build_block_quantized_case(8, 16, 48, has_zero_points=True, accuracy_level=4),
    "gemm-int8-by-8-bit-in-large-blocks": lambda: build_block_quantized_case(
        8, 128, 256, has_zero_points=False, accuracy_level=4
    ),
    "gemm-8-bit": lambda: build_block_quantized_case(8, 16, 48, has_zero_points=True),
    "gemm-2-bit": lambda: build_block_quantized_case(2, 512, 1024, has_zero_points=True),
    "conv-int8": lambda: build_int8_conv_case(3),
    "conv-int8-winograd": lambda: build_int8_conv_case(90, filter_count=67),
    "conv-int8-int16-sums": lambda: build_int8_conv_case(10, generate_small_weights, group=2, filter_count=140),
    "conv-int8-int16-sums-of-channels": lambda: build_int8_conv_case(20, generate_small_weights, filter_count=70),
    "conv-int8-depthwise": lambda: build_int8_conv_case(190, generate_small_weights, group=190, filter_count=190),
}
