"""Samples of the convolutions."""

import numpy as np

from tenonrt_testing import Sample, tensor
from tenonrt_testing.operands import Operand


def make_small_tensor(*shape: int) -> Operand:
    """Values whose sums of products stay near 1, where the absolute tolerance of float32 is meant to apply."""
    return tensor(*shape, low=-1, high=1)


IMAGE = make_small_tensor(2, 4, 7, 6)
FILTERS = make_small_tensor(6, 4, 3, 2)
TRANSPOSED_FILTERS = make_small_tensor(4, 3, 3, 2)
GROUPS = "Each group has its own rows of W and its own part of B. The reference cuts both wrongly."
OUTPUT_SHAPE_REASON = "With output_shape the pads are generated from the total padding. The reference takes them as 0."
NON_DOUBLE_FLOATS = np.float32, np.float16, "bfloat16"
"""For the samples that no oracle computes rightly in double."""
FLOAT32_INTERPOLATION_REASON = "The reference interpolates in float32, whatever T is."

SAMPLES = [
    Sample("Conv", IMAGE, FILTERS),
    Sample("Conv", IMAGE, FILTERS, make_small_tensor(6), strides=[2, 3], pads=[1, 0, 2, 1], kernel_shape=[3, 2]),
    Sample(
        "Conv", IMAGE, make_small_tensor(6, 2, 3, 2), make_small_tensor(6), group=2, dilations=[2, 3], pads=[2, 2, 2, 2]
    ),
    Sample("Conv", IMAGE, make_small_tensor(8, 1, 3, 3), group=4, pads=[1, 1, 1, 1]),
    *(Sample("Conv", IMAGE, FILTERS, auto_pad=mode, strides=[2, 1]) for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")),
    Sample("Conv", IMAGE, make_small_tensor(5, 4, 1, 1), strides=[2, 2], pads=[2, 0, 0, 3]),
    Sample("Conv", make_small_tensor(1, 3, 11), make_small_tensor(2, 3, 4), strides=[3]),
    Sample("Conv", make_small_tensor(1, 2, 3, 4, 5), make_small_tensor(3, 2, 2, 4, 1), pads=[1, 0, 0, 0, 1, 1]),
    Sample("Conv", make_small_tensor(0, 4, 7, 6), FILTERS),
    Sample("Conv", [[[1, np.inf, 2, 3, np.nan, 4, 5]]], [[[1, -2]]]),
    Sample("Conv", IMAGE, make_small_tensor(6, 3, 3, 2)).refused("channel count"),
    Sample("Conv", IMAGE, make_small_tensor(5, 2, 3, 2), group=2).refused("multiple of group"),
    Sample("Conv", IMAGE, FILTERS, make_small_tensor(5)).refused("bias"),
    Sample("Conv", IMAGE, FILTERS, kernel_shape=[3, 3]).refused("kernel_shape"),
    Sample("Conv", IMAGE, FILTERS, dilations=[4, 1]).refused("padded input"),
    Sample("Conv", IMAGE, FILTERS, strides=[0, 1]).refused("must be positive"),
    Sample("Conv", IMAGE, FILTERS, pads=[1, 1]).refused("2 spatial axes"),
    Sample("Conv", IMAGE, FILTERS, auto_pad="SAME").refused("auto_pad"),
    Sample("ConvTranspose", IMAGE, TRANSPOSED_FILTERS),
    Sample(
        "ConvTranspose",
        IMAGE,
        TRANSPOSED_FILTERS,
        make_small_tensor(3),
        strides=[2, 3],
        pads=[1, 0, 2, 1],
        output_padding=[1, 2],
    ),
    Sample("ConvTranspose", IMAGE, TRANSPOSED_FILTERS, strides=[2, 2], dilations=[2, 3], pads=[0, 3, 1, 0]),
    Sample("ConvTranspose", IMAGE, TRANSPOSED_FILTERS, make_small_tensor(6), group=2, strides=[2, 1])
    .over(*NON_DOUBLE_FLOATS)
    .trusting("onnxruntime", because=GROUPS),
    Sample("ConvTranspose", IMAGE, make_small_tensor(4, 1, 4, 4), group=4, strides=[2, 2], pads=[1, 1, 1, 1]),
    *(
        Sample("ConvTranspose", IMAGE, TRANSPOSED_FILTERS, auto_pad=f"SAME_{end}", strides=[2, 1])
        for end in ("UPPER", "LOWER")
    ),
    Sample("ConvTranspose", IMAGE, TRANSPOSED_FILTERS, strides=[2, 2], output_shape=[14, 11])
    .over(*NON_DOUBLE_FLOATS)
    .trusting("onnxruntime", because=OUTPUT_SHAPE_REASON),
    Sample("ConvTranspose", make_small_tensor(1, 3, 5), make_small_tensor(3, 2, 8), strides=[3], pads=[7, 4]),
    Sample("ConvTranspose", make_small_tensor(1, 2, 1, 2, 3), make_small_tensor(2, 3, 2, 1, 3), strides=[2, 2, 2]),
    Sample("ConvTranspose", make_small_tensor(0, 4, 7, 6), TRANSPOSED_FILTERS).gives(
        np.empty((0, 3, 9, 7)), because="Y keeps X's batch."
    ),
    Sample("ConvTranspose", [[[1, np.inf, 2, np.nan, 3]]], [[[1, -2, 3]]], strides=[2]),
    Sample("ConvTranspose", IMAGE, FILTERS).refused("channel count"),
    Sample("ConvTranspose", IMAGE, TRANSPOSED_FILTERS, output_padding=[1, 0]).refused("output_padding"),
    Sample("ConvTranspose", IMAGE, TRANSPOSED_FILTERS, output_shape=[9]).refused("output_shape"),
    Sample("ConvTranspose", IMAGE, TRANSPOSED_FILTERS, pads=[5, 0, 5, 0]).refused("size of the output"),
    Sample("DeformConv", make_small_tensor(2, 2, 4, 3), make_small_tensor(3, 2, 2, 2), tensor(2, 8, 3, 2)).trusting(
        "onnxruntime", because=FLOAT32_INTERPOLATION_REASON
    ),
    Sample(
        "DeformConv",
        *(
            make_small_tensor(1, 4, 5, 4),
            make_small_tensor(2, 2, 2, 1),
            tensor(1, 8, 3, 5),
            make_small_tensor(2),
            make_small_tensor(1, 4, 3, 5),
        ),
        **{"group": 2, "offset_group": 2, "strides": [2, 1], "dilations": [2, 1], "pads": [1, 0, 1, 1]},
    ).over(*NON_DOUBLE_FLOATS),
    Sample("DeformConv", [[[1, 2, 4]]], [[[1, 10]]], [[[0.5, -1.5], [0.5, 0.25]]]).gives(
        [[[31.5, 30.5]]], because="Fractional offsets are interpolated linearly, with zero outside the input."
    ),
    Sample("DeformConv", make_small_tensor(0, 2, 4, 3), make_small_tensor(3, 2, 2, 2), tensor(0, 8, 3, 2)),
    Sample("DeformConv", make_small_tensor(2, 2, 4, 3), make_small_tensor(3, 2, 2, 2), tensor(2, 4, 3, 2)).refused(
        "offsets"
    ),
    Sample(
        "DeformConv", make_small_tensor(2, 2, 4, 3), make_small_tensor(3, 2, 2, 2), tensor(2, 24, 3, 2), offset_group=3
    ).refused("multiple"),
    *(
        sample.outputs(2)
        for sample in [
            Sample("CausalConvWithState", make_small_tensor(2, 3, 7), make_small_tensor(3, 1, 4)),
            Sample(
                "CausalConvWithState",
                make_small_tensor(2, 3, 1),
                make_small_tensor(3, 1, 4),
                make_small_tensor(3),
                make_small_tensor(2, 3, 3),
                activation="silu",
            ),
            Sample(
                "CausalConvWithState",
                make_small_tensor(1, 3, 5),
                make_small_tensor(3, 1, 3),
                None,
                make_small_tensor(1, 3, 6),
                dilation=3,
            ),
            Sample("CausalConvWithState", make_small_tensor(2, 3, 5), make_small_tensor(3, 1, 1), activation="swish"),
            Sample(
                "CausalConvWithState",
                make_small_tensor(2, 3, 0),
                make_small_tensor(3, 1, 3),
                None,
                make_small_tensor(2, 3, 2),
            ).opsets(29),
            Sample(
                "CausalConvWithState",
                make_small_tensor(2, 3, 1),
                make_small_tensor(3, 1, 4),
                None,
                make_small_tensor(2, 3, 4),
            ).refused("past_state"),
            Sample(
                "CausalConvWithState", make_small_tensor(2, 3, 1), make_small_tensor(3, 1, 4), activation="relu"
            ).refused("activation"),
        ]
    ),
]
