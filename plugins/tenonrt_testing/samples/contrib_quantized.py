"""The quantized operators of com.microsoft. Only onnxruntime knows them."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, tensor
from tenonrt_testing.float_outputs import expect_float32_result

f32 = np.float32
IN = (f32(0.0371), 9)
OTHER = (f32(0.0213), 100)
OUT = (f32(0.0457), 31)
"""Scales and zero points. A zero point takes the dtype of the data."""


def make_contrib_sample(op_type: str, *operands: Any, **attributes: Any) -> Sample:
    first = {"0": [operands[0].dtype]} if hasattr(operands[0], "ndim") else {}
    return Sample(f"com.microsoft::{op_type}", *operands, **attributes).over(np.uint8, np.int8, **first)


def make_quantized_tensor(*shape: int) -> Any:
    return tensor(*shape, low=-128, high=255)


def draw_array(dtype: Any, low: float, high: float, *shape: int) -> Any:
    return np.random.default_rng(sum(shape)).uniform(low, high, shape).astype(dtype)


def make_gemm_sample(a: Any, b: Any, *rest: Any, columns: int = 0, **attributes: Any) -> Sample:
    factors = (
        (draw_array(f32, 0.001, 0.002, columns), draw_array(np.int8, -9, 9, columns))
        if columns
        else (f32(0.0013), np.int8(3))
    )
    return make_contrib_sample("QGemm", a, *IN, b, *factors, *rest, **attributes)


def make_conv_sample(x: Any, w: Any, **attributes: Any) -> Sample:
    factors = draw_array(f32, 0.001, 0.002, len(w)), np.int8(0)
    return make_contrib_sample(
        "QLinearConv", x, *IN, w, *factors, *OUT, draw_array(np.int32, -999, 999, len(w)), **attributes
    )


def make_matmul_nbits_sample(
    *rows: int, K: int = 64, N: int = 5, size: int = 32, bits: int = 4, extras: str = "", **changes: Any
) -> Sample:
    """`extras` names the optional inputs: "packed" or "real" zero points, "groups" and "bias"."""
    blocks = -(-K // size)
    zeros = draw_array(np.uint8, 0, 256, N, -(-blocks * bits // 8)) if "packed" in extras else None
    operands = [
        *(
            tensor(*rows, K),
            draw_array(np.uint8, 0, 256, N, blocks, size * bits // 8),
            tensor(N, blocks, low=0, high=0.5**bits),
        ),
        tensor(N, blocks, low=0, high=2**bits) if "real" in extras else zeros,
        draw_array(np.int32, 0, blocks, K) if "groups" in extras else None,
        tensor(N) if "bias" in extras else None,
    ]
    attributes = {"K": K, "N": N, "block_size": size, "bits": bits} | changes
    return expect_float32_result(make_contrib_sample("MatMulNBits", *operands, **attributes), keeps_dtype=True).over(
        f32, np.float16
    )


def make_mean_sample(x: Any, axes: tuple[int, ...], keepdims: int) -> Any:
    steps = (x.astype(np.float64) - IN[1]).mean(axes, keepdims=bool(keepdims)) * IN[0] / OUT[0]
    return np.clip(np.rint(steps) + OUT[1], np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype)


SAME_QUANTIZATION = "with equal scales and no offsets it is the sum of the integers"
WEIGHTS = draw_array(np.int8, -64, 64, 7, 5)
"""Of 7 bits, like the filters: on some processors onnxruntime's products saturate with 8."""

SAMPLES = [
    *(
        make_contrib_sample(
            "QuantizeLinear", tensor(2, 3, 4, low=-20, high=20), scale, zero.astype(dtype), **axis
        ).over(f32)
        for dtype in (np.uint8, np.int8, np.uint16, np.int16)
        for scale, zero, axis in [
            (f32(0.07), np.array(3), {}),
            (np.array([0.1, 0.002], f32), np.array([0, 9]), {"axis": 0}),
        ]
    ),
    make_contrib_sample("QuantizeLinear", tensor(5), f32(0.01)).over(f32),
    make_contrib_sample("DequantizeLinear", make_quantized_tensor(2, 3), np.array([0.5, 0.25, 3], f32), [1, 2, 3]).over(
        np.uint8, np.int8, np.uint16, np.int16
    ),
    make_contrib_sample("DequantizeLinear", make_quantized_tensor(2, 3), f32(0.5)).over(np.uint8, np.int32),
    *(
        make_contrib_sample(op, make_quantized_tensor(*a), *IN, make_quantized_tensor(*b), *OTHER, *OUT)
        for op in ("QLinearAdd", "QLinearMul")
        for a, b in [((3, 7), (3, 7)), ((2, 1, 5), (3, 1)), ((), ()), ((0, 2), (2,))]
    ),
    *(
        make_contrib_sample("QLinearAdd", [1, 100], *factors, [2, 20], *factors, *factors).gives(
            lambda a, *rest: a + rest[2], because=SAME_QUANTIZATION
        )
        for factors in [(f32(0.5), None), (np.array([0.5], f32), [0])]
    ),
    make_contrib_sample("QLinearAdd", make_quantized_tensor(2), *IN, make_quantized_tensor(3), *OTHER, *OUT).refused(
        "do not broadcast"
    ),
    make_contrib_sample("QLinearAdd", make_quantized_tensor(2), *IN, make_quantized_tensor(2), *OTHER).refused(
        "'y_scale' is required"
    ),
    make_contrib_sample("QLinearAdd", make_quantized_tensor(2), *IN, make_quantized_tensor(2), *OTHER, *OUT, 1).refused(
        "9 inputs, but takes at most 8"
    ),
    make_contrib_sample(
        "QLinearAdd", make_quantized_tensor(2), *IN, make_quantized_tensor(2), *OTHER, *OUT, axis=1
    ).refused("no attribute 'axis'"),
    make_contrib_sample("QLinearAdd", make_quantized_tensor(2), *IN, make_quantized_tensor(2), *OTHER, *OUT)
    .outputs(2)
    .refused("gives at most 1"),
    make_contrib_sample(
        "QLinearMul", make_quantized_tensor(2), np.array([1, 2], f32), 0, make_quantized_tensor(2), *OTHER, *OUT
    ).refused("element count of its input 'a_scale'"),
    make_contrib_sample("QLinearMul", make_quantized_tensor(2), *IN, make_quantized_tensor(2), *OTHER, *OUT)
    .over(f32)
    .refused(r"'a' is tensor\(float\)"),
    make_contrib_sample("QLinearMul", make_quantized_tensor(2), *IN, np.ones(1, np.int8), *OTHER, *OUT)
    .over(np.uint8)
    .refused("must match the earlier"),
    *(
        make_contrib_sample("QLinearSigmoid", make_quantized_tensor(*shape), *IN, f32(1 / 256), 0)
        for shape in [(), (0,), (9, 31)]
    ),
    make_contrib_sample("QLinearLeakyRelu", make_quantized_tensor(9, 31), *OTHER, *OUT),
    make_contrib_sample("QLinearLeakyRelu", make_quantized_tensor(9, 31), *OTHER, *OUT, alpha=0.3),
    make_contrib_sample("QLinearLeakyRelu", make_quantized_tensor(2), *OTHER, *OUT, alpha="1").refused(
        "'alpha' is '1', but must be float"
    ),
    *(
        make_contrib_sample(
            "QLinearSoftmax", make_quantized_tensor(2, 3, 4), *IN, f32(1 / 256), 0, opset=opset, axis=axis
        )
        for opset in (11, 13)
        for axis in (0, 1, -1)
    ),
    make_contrib_sample("QLinearSoftmax", make_quantized_tensor(2), *IN, *OUT).refused("'opset' is required"),
    make_contrib_sample("QLinearSoftmax", make_quantized_tensor(2), *IN, *OUT, opset=11, axis=1).refused(
        "axis 1 is outside"
    ),
    *(
        make_contrib_sample(
            "QLinearReduceMean", make_quantized_tensor(3, 4, 5), *IN, *OUT, axes=list(axes), keepdims=keep
        ).gives(
            lambda x, *factors, axes=axes, keep=keep: make_mean_sample(x, axes, keep),
            because="it dequantizes, averages and quantizes",
        )
        for axes, keep in [((1,), 1), ((0, -1), 0)]
    ),
    make_contrib_sample(
        "QLinearWhere",
        draw_array(int, 0, 2, 4, 1) > 0,
        make_quantized_tensor(4, 5),
        *IN,
        make_quantized_tensor(5),
        *OTHER,
        *OUT,
    ),
    make_contrib_sample(
        "QLinearConcat",
        *OUT,
        make_quantized_tensor(2, 3),
        *IN,
        make_quantized_tensor(2, 1),
        *OUT,
        make_quantized_tensor(2, 4),
        *OTHER,
        axis=-1,
    ),
    make_contrib_sample(
        "QLinearConcat", *OUT, make_quantized_tensor(2, 3), *IN, make_quantized_tensor(2, 1), axis=1
    ).refused("'inputs' is required"),
    *(
        make_contrib_sample("QLinearGlobalAveragePool", make_quantized_tensor(*shape), *IN, *OUT, channels_last=last)
        for shape in [(2, 3, 5), (2, 3, 5, 7)]
        for last in (0, 1)
    ),
    *(
        make_contrib_sample(
            "QLinearAveragePool",
            make_quantized_tensor(2, 6, 7, 5),
            *IN,
            *OUT,
            kernel_shape=[3, 2],
            channels_last=last,
            **window,
        )
        for last in (0, 1)
        for window in list[dict[str, Any]](
            [
                {"strides": [2, 2], "ceil_mode": 1},
                {"auto_pad": "SAME_UPPER"},
                {"pads": [1, 0, 2, 1], "count_include_pad": 1},
            ]
        )
    ),
    make_conv_sample(
        make_quantized_tensor(2, 4, 6, 5), draw_array(np.int8, -64, 64, 6, 2, 3, 2), group=2, pads=[1, 0, 1, 1]
    ),
    make_conv_sample(
        make_quantized_tensor(2, 7, 6, 3), draw_array(np.int8, -64, 64, 4, 3, 3, 2), channels_last=1, strides=[2, 1]
    ),
    make_conv_sample(
        make_quantized_tensor(1, 9, 3), draw_array(np.int8, -64, 64, 3, 1, 3), channels_last=1, group=3, dilations=[2]
    ),
    make_gemm_sample(make_quantized_tensor(3, 7), WEIGHTS),
    make_gemm_sample(make_quantized_tensor(0, 7), WEIGHTS, None, *OUT),
    make_gemm_sample(make_quantized_tensor(3, 7), WEIGHTS, draw_array(np.int32, -9999, 9999, 5), *OUT, columns=5),
    make_gemm_sample(
        make_quantized_tensor(5, 3),
        WEIGHTS,
        draw_array(np.int32, -9999, 9999, 3, 1),
        *OUT,
        columns=7,
        transA=1,
        transB=1,
        alpha=0.5,
    ),
    make_gemm_sample(
        make_quantized_tensor(3, 7), WEIGHTS, draw_array(np.int32, -9999, 9999, 3, 5), columns=5, alpha=2.0
    ),
    make_gemm_sample(make_quantized_tensor(3, 7), WEIGHTS, None, OUT[0]).refused("both of the inputs"),
    make_gemm_sample(make_quantized_tensor(3, 7), WEIGHTS, columns=4).refused("'b_scale' has shape"),
    make_gemm_sample(make_quantized_tensor(1, 7), WEIGHTS, np.zeros((3, 5), np.int32)).refused("'c' has shape"),
    *(make_matmul_nbits_sample(3, bits=bits, extras=extras) for bits in (2, 4, 8) for extras in ("", "packed bias")),
    *(
        make_matmul_nbits_sample(*rows, K=40, size=16, bits=bits, extras="packed")
        for rows in [(), (0,), (2, 3)]
        for bits in (4, 8)
    ),
    *(make_matmul_nbits_sample(3, extras=extras) for extras in ("real", "groups", "groups bias", "groups real")),
    make_contrib_sample(
        "MatMulNBits",
        np.eye(32, dtype=f32),
        np.zeros((1, 2, 8), np.uint8),
        [[1, 10]],
        np.array([[0x21]], np.uint8),
        np.arange(32, dtype=np.int32) % 2,
        K=32,
        N=1,
        block_size=16,
    )
    .over(f32, **{"0": [f32]})
    .gives(
        np.resize(np.array([-1, -20], f32), (32, 1)),
        because="a weight is (q - zero) * scale; onnxruntime loses packed zeros",
    ),
    make_matmul_nbits_sample(2, K=100, size=128, accuracy_level=1),
    make_contrib_sample(
        "MatMulNBits",
        tensor(2, 16),
        np.zeros((0, 1, 8), np.uint8),
        tensor(0),
        None,
        None,
        [1, 2],
        K=16,
        N=2,
        block_size=16,
    ).over(f32),
    make_matmul_nbits_sample(2, bits=3).refused("'bits' is 3"),
    make_matmul_nbits_sample(2, size=24).refused("'block_size' is 24"),
    make_matmul_nbits_sample(2, block_size=16).refused("size of its input 'scales'"),
    make_matmul_nbits_sample(2, weight_prepacked=1).refused("packed for one GPU kernel"),
]
