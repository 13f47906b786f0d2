"""Conversions between dtypes."""

from math import inf, nan

import numpy as np
from onnx import TensorProto as Type

from tenonrt_testing import Sample, extremes, tensor
from tenonrt_testing.samples.arithmetic import FLOATS
from tenonrt_testing.variants import get_allowed_dtypes, get_schema_history

NUMBERS = [
    dtype
    for dtype in get_allowed_dtypes(get_schema_history()["", "Cast"][0].inputs[0].types)
    if dtype != np.dtype(object)
]
INTEGERS = [dtype for dtype in NUMBERS if "int" in dtype.name]
FLOAT8 = [Type.FLOAT8E4M3FN, Type.FLOAT8E4M3FNUZ, Type.FLOAT8E5M2, Type.FLOAT8E5M2FNUZ]
UNSUPPORTED_TYPES = [Type.UNDEFINED, Type.STRING, Type.COMPLEX64, Type.COMPLEX128]
SCALES = np.array([0, 1e-44, 0.1, 1, 1.25, 1.5, 1.9, 3e38, inf, nan], np.float32)
TINY = 2.0**-127
HUGE = 2.0**127


def make_cast_sample(x: object, to: int, **attributes: object) -> Sample:
    """Only the newest version has every target type."""
    return Sample("Cast", x, to=to, **attributes).opsets(28)


SAMPLES = [
    *(make_cast_sample([[1], [1]], to).over(*NUMBERS) for to in Type.DataType.values() if to not in UNSUPPORTED_TYPES),
    *(Sample("Cast", x, to=Type.DOUBLE).over(*NUMBERS) for x in (tensor(3, 19), tensor(), tensor(0, 2), extremes(12))),
    *(Sample("Cast", extremes(12), to=to).over(*NUMBERS) for to in (Type.BOOL, Type.FLOAT, Type.FLOAT16)),
    *(Sample("Cast", extremes(12), to=to).over(*INTEGERS) for to in (Type.INT8, Type.UINT16, Type.INT64, Type.UINT64)),
    *(Sample("Cast", [2.9, -2.9, 0.5, -0.5], to=to) for to in (Type.INT8, Type.INT32, Type.INT64)),
    make_cast_sample([17, -9, 8, 7], Type.INT4)
    .over("int32", "int64")
    .gives([1, 7, -8, 7], because="higher bits are discarded"),
    make_cast_sample([17, -1, 6], Type.UINT2)
    .over("int32", "int8")
    .gives([1, 3, 2], because="higher bits are discarded"),
    *(make_cast_sample(extremes(12), to, saturate=saturate).over(*FLOATS) for to in FLOAT8 for saturate in (0, 1)),
    *(make_cast_sample(tensor(37, low=-500, high=500), to).over(*FLOATS, "int32") for to in FLOAT8),
    *(
        make_cast_sample(tensor(37, low=-40, high=40), to).over(*FLOATS)
        for to in (Type.FLOAT4E2M1, Type.FLOAT6E2M3, Type.FLOAT6E3M2)
    ),
    Sample("Cast", [inf, -inf, 1e4], to=Type.FLOAT8E4M3FNUZ)
    .opsets(19, 23)
    .gives([nan, nan, 240], because="until opset 24 the table saturates only finite values to the FNUZ types"),
    make_cast_sample(SCALES, Type.FLOAT8E8M0).gives(
        [TINY, TINY, 0.125, 1, 2, 2, 2, HUGE, HUGE, nan], because="the table's column for saturate + up"
    ),
    make_cast_sample(SCALES, Type.FLOAT8E8M0, saturate=0, round_mode="nearest").gives(
        [nan, nan, 0.125, 1, 1, 2, 2, nan, nan, nan], because="the table's column for non-saturate + nearest"
    ),
    make_cast_sample(SCALES[2:7], Type.FLOAT8E8M0, round_mode="down"),
    make_cast_sample(SCALES, Type.FLOAT8E8M0, round_mode="even").refused("round_mode is 'even'"),
    Sample("Cast", ["3.14", "-1e-5", "1E8", "+INF", "-inf", "NaN"], to=Type.FLOAT),
    Sample("Cast", ["9007199254740993", "-9223372036854775808", "+7"], to=Type.INT64),
    Sample("Cast", ["18446744073709551615"], to=Type.UINT64),
    Sample("Cast", ["100.5", "-2.7"], to=Type.INT32).gives([100, -2], because='"100.5" to an integer may yield 100'),
    Sample("Cast", ["two"], to=Type.FLOAT).refused("not a number"),
    *(Sample("Cast", x, to=Type.STRING).opsets(9).over(*INTEGERS, object) for x in (tensor(2, 3), tensor(), tensor(0))),
    Sample("Cast", extremes(12), to=Type.STRING).opsets(9).over("int64", "uint64"),
    Sample("Cast", [0.5, -314.25, 1, inf, -inf, nan], to=Type.STRING)
    .opsets(9)
    .over("float32", "float64")
    .gives(["0.5", "-314.25", "1", "INF", "-INF", "NaN"], because="plain representation, and the reserved literals"),
    Sample("Cast", tensor(2), to=Type.COMPLEX64).refused("nothing can be cast"),
    Sample("Cast", tensor(2), to=99).refused("not the number of an ONNX type"),
    Sample("CastLike", [[1], [1]], tensor(0)).over(*NUMBERS, T2=NUMBERS),
    Sample("CastLike", tensor(), tensor(3)).over(*NUMBERS, T2=["float64", "int32"]),
    Sample("CastLike", [1e6, -1e6], tensor(1), saturate=0).over(T2=["float8_e5m2"]),
    *(
        Sample("BitCast", x, to=to).over(*dtypes)
        for x in (extremes(12), tensor(), tensor(0, 2))
        for to, dtypes in [
            (Type.UINT8, ["int8", "bool", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]),
            (Type.INT16, ["uint16", "float16", "bfloat16"]),
            (Type.FLOAT, ["int32", "uint32"]),
            (Type.INT64, ["float64", "uint64", "complex64"]),
        ]
    ),
    Sample("BitCast", [-1, 1], to=Type.UINT4).over("int4").gives([15, 1], because="it keeps the exact bit pattern"),
    Sample("BitCast", [3, 1], to=Type.INT2).over("uint2").gives([-1, 1], because="it keeps the exact bit pattern"),
    Sample("BitCast", tensor(2), to=Type.INT64).over("float32", "int4").refused("does not have the"),
]
