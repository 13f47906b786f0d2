"""Quantized operators."""

import numpy as np

from tests.benchmarks.sweep.case import Case, make_contrib_case
from tests.benchmarks.sweep.cases.layers import PADDING, POOLING_WINDOW
from tests.benchmarks.sweep.operands import (
    as_initializer,
    draw_bytes,
    draw_floats,
    draw_int8_weights,
    draw_integers,
    draw_mask,
    draw_packed_weights,
    draw_scales,
    draw_weights,
    transform_operand,
)

_ACTIVATION = (0.02, np.uint8(128))
_WEIGHT = (0.002, np.int8(0))
_RESULT = (0.05, np.uint8(120))
_BLOCK_SIZE = 32


def list_cases(size):
    return [*_list_integer_cases(size), *_list_qlinear_cases(size), *_list_block_cases(size)]


def _list_integer_cases(size):
    channels = size.channels
    rows = draw_bytes(*size.rows_shape)
    weights = draw_int8_weights(channels, channels)
    bias = draw_weights(channels)
    width = size.hidden // 2
    gate_weights = draw_int8_weights(1, width, 4 * width)
    lstm_operands = [draw_floats(size.tokens, size.batch, width), gate_weights, gate_weights, *[None] * 5]
    filters = draw_packed_weights(channels, channels, 3, 3)
    return [
        *(Case(f"{prefix}QuantizeLinear", size.rows, *_ACTIVATION) for prefix in ("", "com.microsoft.")),
        *(Case(f"{prefix}DequantizeLinear", rows, *_ACTIVATION) for prefix in ("", "com.microsoft.")),
        Case("DynamicQuantizeLinear", size.rows).replace(output_count=3),
        Case("MatMulInteger", rows, weights, np.uint8(128)),
        Case("ConvInteger", draw_bytes(*size.image_shape), filters, np.uint8(128), np.uint8(128), **PADDING),
        make_contrib_case("DynamicQuantizeMatMul", size.rows, weights, *_WEIGHT, bias),
        make_contrib_case("MatMulIntegerToFloat", rows, weights, 0.02, 0.002, np.uint8(128), np.int8(0), bias),
        # onnxruntime rounds the activations of each step to 8 bits, and tenonrt keeps them in float32.
        make_contrib_case(
            "DynamicQuantizeLSTM", *lstm_operands, *[[0.002], np.int8([0])] * 2, hidden_size=width
        ).replace(tolerance=2e-2),
        make_contrib_case("NhwcMaxPool", draw_bytes(size.batch, size.side, size.side, channels), **POOLING_WINDOW),
    ]


def _list_qlinear_cases(size):
    channels = size.channels
    rows = (draw_bytes(*size.rows_shape), *_ACTIVATION)
    image = (draw_bytes(*size.image_shape), *_ACTIVATION)
    channels_last_image = (draw_bytes(size.batch, size.side, size.side, channels), *_ACTIVATION)
    weights = (draw_int8_weights(channels, channels), *_WEIGHT)
    filters = (draw_int8_weights(channels, channels, 3, 3), *_WEIGHT)
    bias = as_initializer(draw_integers(channels, dtype=np.int32))
    probabilities = (1 / 256, np.uint8(0))
    return [
        Case("QLinearMatMul", *rows, *weights, *_RESULT),
        Case("QLinearConv", *image, *filters, *_RESULT, bias, **PADDING),
        make_contrib_case("QLinearConv", *channels_last_image, *filters, *_RESULT, bias, channels_last=1, **PADDING),
        make_contrib_case("QGemm", draw_bytes(size.pixels, channels), *_ACTIVATION, *weights, bias, *_RESULT),
        *(make_contrib_case(name, *rows, *rows, *_RESULT) for name in ("QLinearAdd", "QLinearMul")),
        make_contrib_case("QLinearLeakyRelu", *rows, *_RESULT),
        make_contrib_case("QLinearSigmoid", *rows, *probabilities),
        make_contrib_case("QLinearSoftmax", *rows, *probabilities, opset=13, axis=-1),
        make_contrib_case("QLinearWhere", draw_mask(*size.rows_shape), *rows, *rows, *_RESULT),
        make_contrib_case("QLinearConcat", *_RESULT, *image, *image, axis=1),
        # An average that is halfway between two codes rounds either way, by the order of its float32 sum.
        make_contrib_case("QLinearAveragePool", *image, *_RESULT, **POOLING_WINDOW).replace(tolerance=1e-3),
        make_contrib_case("QLinearGlobalAveragePool", *image, *_RESULT),
    ]


def _list_block_cases(size):
    hidden = size.hidden
    block_count = hidden // _BLOCK_SIZE
    activations = draw_floats(size.batch, size.tokens, hidden)
    token_ids = draw_integers(size.batch, size.tokens, high=hidden)
    scales = draw_scales(hidden, block_count)
    blocks = draw_packed_weights(hidden, block_count, _BLOCK_SIZE // 2)
    attributes = {"K": hidden, "N": hidden, "block_size": _BLOCK_SIZE}
    bnb4_weights = [draw_packed_weights(hidden * hidden // 2), draw_scales(hidden * block_count)]
    fpq4_blocks = transform_operand(lambda codes: _prepend_scale(codes, np.float32(0.01)).ravel(), blocks)
    gguf_blocks = transform_operand(lambda codes: _prepend_scale(codes, np.float16(0.01)).reshape(hidden, -1), blocks)
    return [
        make_contrib_case("MatMulNBits", activations, blocks, scales, bits=4, **attributes),
        make_contrib_case("MatMulBnb4", activations, *bnb4_weights, quant_type=1, **attributes),
        make_contrib_case("MatMulFpQ4", activations, fpq4_blocks, [hidden, hidden], blk_quant_type=0),
        make_contrib_case(
            "GatherBlockQuantized", draw_packed_weights(hidden, hidden // 2), token_ids, scales, block_size=_BLOCK_SIZE
        ),
        make_contrib_case("GatherPacked", gguf_blocks, token_ids, packed_type=2, K=hidden, output_dtype=1),
    ]


def _prepend_scale(blocks, scale):
    scale_bytes = np.broadcast_to(np.frombuffer(scale.tobytes(), np.uint8), (*blocks.shape[:-1], scale.nbytes))
    return np.concatenate([scale_bytes, blocks], -1)
