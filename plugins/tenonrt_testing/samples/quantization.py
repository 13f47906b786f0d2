"""Samples of the standard's quantized operators."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, extremes, tensor
from tenonrt_testing.operands import Operand


def make_codes(*shape: int) -> Operand:
    return tensor(*shape, low=-128, high=255)


def make_scales(*shape: int) -> Operand:
    return tensor(*shape, low=0.25, high=2)


def make_zero_points(*shape: int) -> Operand:
    """Zero points, which are 0 for the floats: the oracles take no other."""
    integers = tensor(*shape)
    return Operand(
        lambda dtype, random: integers.generate(dtype, random) if "int" in dtype.name else np.zeros(shape, dtype),
        f"zeros{shape}",
    )


X = tensor(2, 5, 3, low=-300, high=300)
ROUNDING_TIES = [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 3.25]
FLOAT32_ORACLE_REASON: dict[str, Any] = {"T2": [np.float32]}
BYTES: dict[str, Any] = {name: [np.uint8, np.int8] for name in ("T1", "T2", "T3")}
SATURATES = "y = saturate(x / y_scale + y_zero_point), for values of any size."
PER_ROW_REASON = "A vector of zero points or scales has one for each row of A, or for each column of B."
A = make_codes(5, 7)
B = make_codes(7, 3)
IMAGE = make_codes(2, 4, 5, 6)
FILTERS = make_codes(6, 2, 3, 2)
QUANTIZED_IMAGE = IMAGE, 0.5, make_codes()


def _matmul_with_vector_zero_points(a: Any, b: Any, a_zero: Any, b_zero: Any) -> Any:
    return (a.astype(int) - a_zero[:, None]) @ (b.astype(int) - b_zero)


def _matmul_with_vector_scales(
    a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any, scale: Any, zero: Any
) -> Any:
    y = (
        _matmul_with_vector_zero_points(a, b, a_zero, b_zero)
        * a_scale.astype(float)[:, None]
        * b_scale.astype(float)
        / float(scale)
    )
    return np.clip(np.rint(y) + zero, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)


def _make_packed_array(name: str, size: int, count: int, **attributes: Any) -> Sample:
    return Sample(
        "DequantizePacked", make_codes(6 * size), format=f"gguf:{name}", shape=[2, 3 * count], **attributes
    ).within(0)


def _require_exact(sample: Sample) -> Sample:
    return sample.trusting("reference", because="Products must never overflow. On AVX2, onnxruntime's pairs saturate.")


SAMPLES = [
    Sample("QuantizeLinear", ROUNDING_TIES, 1, make_zero_points()),
    Sample("QuantizeLinear", X, 2).over(**FLOAT32_ORACLE_REASON),
    Sample("QuantizeLinear", X, make_scales(5), make_zero_points(5)).over(**FLOAT32_ORACLE_REASON).opsets(23),
    Sample("QuantizeLinear", X, make_scales(3), make_zero_points(3), axis=-1).over(np.float32).opsets(13, 21),
    Sample("QuantizeLinear", X, make_scales(2, 3, 3), make_zero_points(2, 3, 3), block_size=2).over(
        np.float32, **FLOAT32_ORACLE_REASON
    ),
    *(Sample("QuantizeLinear", X, 2, output_dtype=code).over(**FLOAT32_ORACLE_REASON) for code in (3, 5, 17, 22)),
    Sample("QuantizeLinear", [1e6, -1e6, np.inf, 1], 1, saturate=0, output_dtype=19).over(
        np.float32, **FLOAT32_ORACLE_REASON
    ),
    Sample("QuantizeLinear", tensor(), [0.5], make_zero_points(1)),
    Sample("QuantizeLinear", tensor(0, 3), make_scales(3), make_zero_points(3)).opsets(13),
    Sample("QuantizeLinear", [np.inf, -np.inf, 3e9, -3e9], 1, np.int8(3)).gives([127, -128] * 2, because=SATURATES),
    Sample("QuantizeLinear", [2049], np.float16(1), np.int16(0))
    .opsets(23)
    .gives([2048], because="The type of y_scale determines the precision of the division."),
    Sample("QuantizeLinear", [2049], np.float16(1), np.int16(0), precision=1).over(np.float32),
    Sample("QuantizeLinear", X, make_scales(4)).refused("scale or zero point"),
    Sample("QuantizeLinear", X, make_scales(2, 2, 3), block_size=2).refused("count of blocks"),
    Sample("QuantizeLinear", X, 2, np.uint8(0), output_dtype=3).refused("zero point's"),
    Sample("QuantizeLinear", X, 2, output_dtype=1).refused("quantized type"),
    Sample("DequantizeLinear", make_codes(2, 5, 3), 0.5).over(T2=[np.float32, np.float16, "bfloat16"]),
    Sample("DequantizeLinear", extremes(12), 0.5, make_zero_points()).over(
        np.uint8, np.int8, np.int16, np.uint16, **FLOAT32_ORACLE_REASON
    ),
    Sample("DequantizeLinear", extremes(12), 0.5, output_dtype=1),
    Sample("DequantizeLinear", make_codes(2, 5, 3), make_scales(2), make_zero_points(2), axis=-3).over(
        **FLOAT32_ORACLE_REASON
    ),
    Sample(
        "DequantizeLinear",
        make_codes(2, 5, 3),
        make_scales(2, 5, 2),
        make_zero_points(2, 5, 2),
        axis=2,
        block_size=2,
        output_dtype=10,
    ),
    Sample("DequantizeLinear", make_codes(), 0.5, make_zero_points()).over(**FLOAT32_ORACLE_REASON),
    Sample("DequantizeLinear", make_codes(0, 3), 0.5).over(**FLOAT32_ORACLE_REASON),
    Sample("DequantizeLinear", make_codes(2, 3), make_scales(3), make_zero_points(2))
    .over(**FLOAT32_ORACLE_REASON)
    .refused("scale or zero point"),
    Sample("DequantizeLinear", make_codes(2, 3), 0.5, output_dtype=7).refused("output_dtype"),
    *(
        Sample("DynamicQuantizeLinear", x).outputs(3)
        for x in (X, tensor(7, low=1), tensor(7, high=-1), tensor(), [0, 0])
    ),
    Sample("DynamicQuantizeLinear", tensor(0, 2)).gives(np.empty((0, 2)), 1, 0, because="An empty range has scale 1."),
    _require_exact(Sample("MatMulInteger", A, B)),
    _require_exact(
        Sample("MatMulInteger", make_codes(2, 1, 5, 7), make_codes(3, 7, 3), make_codes(), make_codes(3, 1, 3))
    ),
    _require_exact(Sample("MatMulInteger", make_codes(7), B, None, make_codes(3))),
    Sample("MatMulInteger", A, B, make_codes(5), make_codes(3)).gives(
        _matmul_with_vector_zero_points, because=PER_ROW_REASON
    ),
    Sample("MatMulInteger", np.full((1, 1031), 255, np.uint8), np.full((1031, 1), -127, np.int8)).gives(
        [[-255 * 127 * 1031]], because="Products never overflow, and the sum has 32 bits: more than float32 holds."
    ),
    Sample("MatMulInteger", make_codes(2, 0), make_codes(0, 3)).gives(np.zeros((2, 3)), because="An empty sum is 0."),
    Sample("MatMulInteger", A, B, make_codes(7)).refused("zero point"),
    Sample("MatMulInteger", A, A).refused("inner sizes"),
    _require_exact(
        Sample("QLinearMatMul", make_codes(2, 5, 7), 0.5, make_codes(), B, 0.25, make_codes(), 61, make_codes()).over(
            **BYTES
        )
    ),
    Sample("QLinearMatMul", A, make_scales(5), make_codes(5), B, make_scales(3), make_codes(3), 301, make_codes())
    .over(**BYTES)
    .gives(_matmul_with_vector_scales, because=PER_ROW_REASON),
    Sample("QLinearMatMul", [1, 2], 0.5, 0, [[1, 3], [2, 0]], [2, 4], [0, 0], 0.5, 1)
    .gives([11, 13], because="(5 * 0.5 * 2 / 0.5 + 1, 3 * 0.5 * 4 / 0.5 + 1), by the formula.")
    .over(T3=[np.uint8, "float8_e4m3fn"]),
    Sample("QLinearMatMul", A, 0.5, 0, B, 0.25, 0, make_scales(3), 0).refused("scale or zero point"),
    _require_exact(Sample("ConvInteger", IMAGE, FILTERS, group=2)),
    _require_exact(
        Sample("ConvInteger", IMAGE, FILTERS, make_codes(), make_codes(), group=2, pads=[1, 0, 2, 1], strides=[2, 1])
    ),
    Sample("ConvInteger", [[[3, 5]]], [[[1]], [[4]]], 1, [0, 2], pads=[1, 0]).gives(
        [[[0, 2, 4], [0, 4, 8]]], because="w_zero_point may have one number for each output channel."
    ),
    Sample("ConvInteger", make_codes(0, 2, 5, 6), FILTERS),
    Sample("ConvInteger", IMAGE, FILTERS, make_codes(4), group=2).refused("zero point"),
    _require_exact(
        Sample(
            "QLinearConv", *QUANTIZED_IMAGE, FILTERS, 0.25, make_codes(), 97, make_codes(), group=2, pads=[1, 1, 1, 1]
        )
    ),
    _require_exact(
        Sample(
            "QLinearConv",
            *QUANTIZED_IMAGE,
            FILTERS,
            make_scales(6),
            [0] * 6,
            997,
            make_codes(),
            make_codes(6),
            group=2,
            dilations=[2, 1],
        )
    ),
    Sample("QLinearConv", *QUANTIZED_IMAGE, FILTERS, make_scales(5), 0, 1, 0, group=2).refused("scale or zero point"),
    Sample("QLinearConv", *QUANTIZED_IMAGE, FILTERS, 1, 0, 1, 0, make_codes(5), group=2).refused("bias"),
    _make_packed_array("q4_0", 18, 32),
    *(_make_packed_array("q4_k", 144, 256, output_dtype=code) for code in (10, 11, 16)),
    _make_packed_array("q4_0", 17, 32).refused("the bytes"),
    _make_packed_array("q4_0", 18, 31).refused("multiple of the block's size"),
    _make_packed_array("q7", 18, 32).refused("format"),
]
