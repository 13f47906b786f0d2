"""The operators of com.microsoft that have quantized weights and give floats.

Signed weights have 7 bits, since onnxruntime's products saturate on some processors.
"""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, tensor
from tenonrt_testing.samples.contrib_attention import make_unit_tensor, to_int32
from tenonrt_testing.samples.contrib_fused import IDS, MASK, SEGMENTS, make_contrib_sample
from tenonrt_testing.samples.contrib_quantized import draw_array

f32 = np.float32
u8 = np.uint8
i8 = np.int8


def make_weights(dtype: Any, *shape: int) -> Any:
    return draw_array(dtype, *((0, 255) if dtype is u8 else (-63, 63)), *shape)


def make_scales(*shape: int) -> Any:
    return draw_array(f32, 0.002, 0.004, *shape)


def make_lstm_sample(
    dtype: Any, direction_count: int, *optional_inputs: Any, columns: bool = False, **attributes: Any
) -> Sample:
    """onnxruntime rounds the input and each state to 8 bits, so each term of a sum may be off by a part in 500."""
    shape = [direction_count, 20][: 1 + columns]
    factors = make_scales(*shape), np.full(shape, 128 if dtype is u8 else 0, dtype)
    operands = (
        make_unit_tensor(4, 2, 3),
        make_weights(dtype, direction_count, 3, 20),
        make_weights(dtype, direction_count, 5, 20),
        *[*optional_inputs, *[None] * 5][:5],
    )
    return (
        make_contrib_sample("DynamicQuantizeLSTM", *operands, *factors * 2, **{"hidden_size": 5} | attributes)
        .outputs(3)
        .within(0, 4e-3)
    )


def make_gather_sample(data: Any, indices: Any, *blocks: int, zeros: Any = None, **attributes: Any) -> Sample:
    operands = data, np.array(indices), draw_array(f32, 0.5, 2, *blocks), zeros
    return make_contrib_sample("GatherBlockQuantized", *operands, **{"block_size": 16} | attributes)


def make_embedding_sample(segments: bool, mask: Any) -> Sample:
    tables = (
        make_weights(u8, 7, 8),
        make_weights(u8, 4, 8),
        make_weights(u8, 2, 8) if segments else None,
        make_weights(u8, 8),
        make_weights(u8, 8),
    )
    factors = [
        None if table is None else value
        for values in ([f32(0.01), f32(0.02), f32(0.03), f32(0.004), f32(0.005)], map(u8, (128, 100, 90, 3, 70)))
        for table, value in zip(tables, values)
    ]
    return make_contrib_sample(
        "QEmbedLayerNormalization", IDS, SEGMENTS if segments else None, *tables, mask, *factors
    ).outputs(2)


SAMPLES = [
    *(
        sample
        for dtype in (u8, i8)
        for b, factors in [
            (make_weights(dtype, 6, 5), []),
            (make_weights(dtype, 6, 5), [5]),
            (make_weights(dtype, 2, 6, 5), [2, 1, 5]),
        ]
        for zero in [draw_array(dtype, 0, 9, *factors)]
        for sample in [
            make_contrib_sample("DynamicQuantizeMatMul", tensor(2, 3, 6), b, make_scales(*factors), zero, tensor(5)),
            make_contrib_sample(
                "MatMulIntegerToFloat",
                make_weights(u8, 2, 3, 6),
                b,
                f32(0.01),
                make_scales(*factors),
                u8(99),
                zero,
                tensor(5),
            ),
        ]
    ),
    make_contrib_sample("DynamicQuantizeMatMul", tensor(6), make_weights(i8, 6, 5), make_scales(1)),
    make_contrib_sample(
        "DynamicQuantizeMatMul", np.zeros((2, 6), f32), make_weights(i8, 6, 5), make_scales(1), None, tensor(5)
    ),
    make_contrib_sample("DynamicQuantizeMatMul", tensor(3, 6), make_weights(i8, 6, 5), make_scales(4)).refused(
        "input 'b_scale'"
    ),
    make_contrib_sample("DynamicQuantizeMatMul", tensor(3, 6), make_weights(i8, 7, 5), make_scales(1)).refused(
        "inner sizes"
    ),
    make_contrib_sample(
        "MatMulIntegerToFloat", make_weights(i8, 3, 6), make_weights(i8, 6, 5), make_scales(1), make_scales(5)
    ),
    make_contrib_sample(
        "MatMulIntegerToFloat", make_weights(u8, 3, 6), make_weights(i8, 6, 5), make_scales(3, 1), make_scales(1)
    ),
    make_contrib_sample(
        "MatMulIntegerToFloat", make_weights(u8, 3, 6), make_weights(i8, 6, 5), make_scales(5), make_scales(1)
    ),
    make_contrib_sample(
        "MatMulIntegerToFloat",
        make_weights(u8, 3, 6),
        make_weights(i8, 6, 5),
        *[make_scales(1)] * 2,
        None,
        None,
        tensor(1),
    ).refused("input 'bias'"),
    make_lstm_sample(i8, 1),
    make_lstm_sample(u8, 1, make_unit_tensor(1, 40), direction="reverse", clip=0.5, input_forget=1),
    make_lstm_sample(
        i8,
        2,
        make_unit_tensor(2, 40),
        to_int32([4, 2]),
        make_unit_tensor(2, 2, 5),
        make_unit_tensor(2, 2, 5),
        make_unit_tensor(2, 15),
        columns=True,
        direction="bidirectional",
    ),
    make_lstm_sample(
        u8, 1, columns=True, activations=["HardSigmoid", "Relu", "Tanh"], activation_alpha=[0.1], activation_beta=[0.6]
    ),
    make_lstm_sample(i8, 2).refused("the recurrence weights R"),
    make_lstm_sample(i8, 1, hidden_size=4).refused("the recurrence weights R"),
    *(
        make_gather_sample(make_weights(u8, 5, 6 * bits), indices, 5, 3, zeros=zeros, bits=bits)
        for bits in (2, 4, 8)
        for indices, zeros in [([[4, 0], [-2, 1]], None), (to_int32([3, 3, 0]), make_weights(u8, 5, -(-3 * bits // 8)))]
    ),
    make_gather_sample(make_weights(u8, 5, 2, 12), 3, 5, 2, 2, quantize_axis=-1),
    make_gather_sample(make_weights(u8, 5, 16), [5, 1, -6], 5, 2),
    make_gather_sample(make_weights(u8, 5, 16), [1], 5, 1).refused("input 'scales'"),
    make_gather_sample(make_weights(u8, 5, 16), [1], 5, 2, zeros=make_weights(u8, 5, 2)).refused("input 'zero_points'"),
    make_gather_sample(make_weights(u8, 5, 16), [1], 5, 2, block_size=24).refused("a power of 2"),
    make_gather_sample(make_weights(u8, 5, 16), [1], 5, 2, gather_axis=1).refused("gather_axis must be 0"),
    make_gather_sample(make_weights(u8, 5, 16), [1], 5, 2, bits=3).refused("'bits' is 3"),
    make_embedding_sample(True, MASK),
    make_embedding_sample(False, None),
]
