"""Convolution, pooling, normalization, recurrent layers and gates."""

import numpy as np

from tests.benchmarks.sweep.case import Case, make_contrib_case
from tests.benchmarks.sweep.operands import (
    draw_floats,
    draw_integers,
    draw_weights,
    feed,
)

PADDING = {"pads": [1] * 4}
POOLING_WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2], **PADDING}


def list_cases(size):
    return [
        *_list_convolution_cases(size),
        *_list_pooling_cases(size),
        *_list_normalization_cases(size),
        *_list_recurrent_cases(size),
        *_list_gate_cases(size),
    ]


def _list_convolution_cases(size):
    image = size.image
    channels = size.channels
    side = size.side
    filters = draw_weights(channels, channels, 3, 3)
    upsampling_filters = draw_weights(channels, channels // 4, 4, 4)
    bias = draw_weights(channels)
    columns = draw_floats(size.batch, channels // 4 * 9, size.pixels)
    offsets = draw_floats(size.batch, 18, side, side, low=-2, high=2)
    characters = draw_integers(size.tokens, 12, low=1, high=50, dtype=np.int32)
    return [
        Case("Conv", image, filters, bias, **PADDING),
        Case("Conv", image, draw_weights(channels, channels, 1, 1), bias).replace(variant="pointwise"),
        Case("Conv", image, draw_weights(channels, 1, 3, 3), bias, group=channels, **PADDING).replace(
            variant="depthwise"
        ),
        make_contrib_case("FusedConv", image, filters, bias, activation="Relu", **PADDING),
        Case("ConvTranspose", image, upsampling_filters, strides=[2, 2], **PADDING),
        make_contrib_case("ConvTransposeWithDynamicPads", image, upsampling_filters, [1] * 4, strides=[2, 2]),
        Case("DeformConv", image, filters, offsets, bias, draw_floats(size.batch, 9, side, side, low=0), **PADDING),
        Case("Col2Im", columns, [side, side], [3, 3], **PADDING),
        make_contrib_case(
            "WordConvEmbedding", characters, draw_weights(channels, 1, 3, 16), bias, draw_weights(50, 16)
        ),
    ]


def _list_pooling_cases(size):
    image = size.image
    halving = {"kernel_shape": [2, 2], "strides": [2, 2]}
    window_starts = np.arange(np.prod(size.image_shape)).reshape(size.image_shape)[..., ::2, ::2]
    return [
        *(Case(f"{name}Pool", image, **POOLING_WINDOW) for name in ("Average", "Lp", "Max")),
        *(Case(f"Global{name}Pool", image) for name in ("Average", "Max")),
        Case("GlobalLpPool", image).at_opset(21),
        Case("MaxPool", image, **halving).replace(variant="indices", output_count=2),
        Case("MaxUnpool", draw_floats(*window_starts.shape), feed(window_starts + 1), **halving),
    ]


def _list_normalization_cases(size):
    rows = size.rows
    image = size.image
    scale = draw_weights(size.channels, low=0.5, high=1.5)
    bias = draw_weights(size.channels)
    return [
        Case("BatchNormalization", image, scale, bias, bias, scale),
        Case("InstanceNormalization", image, scale, bias),
        Case("LayerNormalization", rows, scale, bias),
        *(Case(name, rows, scale) for name in ("RMSNormalization", "SimplifiedLayerNormalization")),
        make_contrib_case("SkipLayerNormalization", rows, rows, scale, bias),
        make_contrib_case("SkipSimplifiedLayerNormalization", rows, rows, scale),
        Case("LpNormalization", rows),
        Case("MeanVarianceNormalization", image),
        Case("LRN", image, size=5),
        Case("ImageScaler", image, scale=0.5, bias=bias).at_opset(9),
    ]


def _list_recurrent_cases(size):
    width = size.hidden // 2
    steps = draw_floats(size.tokens, size.batch, width)

    def make_recurrent_case(op_type, gate_count):
        weights = draw_weights(1, gate_count * width, width)
        return Case(op_type, steps, weights, weights, draw_weights(1, 2 * gate_count * width), hidden_size=width)

    return [make_recurrent_case("RNN", 1), make_recurrent_case("GRU", 3), make_recurrent_case("LSTM", 4)]


def _list_gate_cases(size):
    token_dims = (size.batch, size.tokens)
    hidden = size.hidden
    states = draw_floats(*token_dims, hidden)
    streams = draw_floats(*token_dims, 4, hidden)
    stream_gates = draw_floats(*token_dims, 4)
    stream_scales = draw_weights(4, hidden)
    head_gates = draw_floats(*token_dims, 16)
    return [
        make_contrib_case("GatedAdd", states, states, draw_floats(*token_dims, 1)),
        make_contrib_case("GatedRMSNorm", states, draw_weights(64), states),
        make_contrib_case("BranchwiseRMSNorm", streams, stream_scales),
        make_contrib_case("EngramGate", streams, streams, states, stream_scales, stream_scales),
        make_contrib_case("HyperConnectionPreMix", streams, stream_gates),
        make_contrib_case("HyperConnectionPostMix", streams, states, stream_gates, draw_floats(*token_dims, 4, 4)),
        make_contrib_case("LinearAttentionGate", head_gates, draw_weights(16), draw_weights(16), head_gates).replace(
            output_count=2
        ),
    ]
