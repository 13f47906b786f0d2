"""Operators that make a tensor from attributes, sizes or positions."""

import numpy as np
from onnx import TensorProto

from tenonrt_testing import Sample, extremes, tensor

SHAPES = [(), (0,), (3, 1, 5)]

SAMPLES = [
    *(Sample("Constant", value=np.arange(6).reshape(2, 3).astype(dtype)) for dtype in ("f2", "f4", "f8")),
    Sample("Constant", value=np.array(True)).opsets(9),
    Sample("Constant", value_float=0.1),
    Sample("Constant", value_floats=[1.5, -2.0]),
    Sample("Constant", value_int=-(2**63)),
    Sample("Constant", value_ints=[1, 2]),
    Sample("Constant", value_string="größe"),
    Sample("Constant", value_strings=["a", ""]),
    Sample("Constant", value_int=1, value_float=1.0).refused("one value attribute"),
    *(Sample("ConstantOfShape", np.array(shape, np.int64)) for shape in SHAPES),
    *(Sample("ConstantOfShape", [2, 3], value=np.ones(1, dtype)) for dtype in ("bool", "int8", "uint64", "float16")),
    Sample("ConstantOfShape", [-1]).refused("at least 0"),
    *(Sample(op, tensor(*shape)) for op in ("Shape", "Size") for shape in SHAPES),
    *(Sample("Shape", tensor(2, 3, 5), start=start, end=end) for start, end in [(1, -1), (-9, 9), (2, 1)]),
    *(Sample("Range", *bounds) for bounds in [(1, 10, 3), (10, -3, -4), (3, 3, 1), (5, 1, 1), (0.5, 2.0, 0.25)]),
    Sample("Range", 2**62, 2**62 + 3, 1)
    .over("int64")
    .gives([2**62, 2**62 + 1, 2**62 + 2], because="start + i * delta"),
    Sample("Range", 0, 1, 0).refused("delta"),
    Sample("Range", 0, np.inf, 1).refused("no end"),
    Sample("Range", 0, np.inf, 1, stash_type=11).refused("no end"),
    *(Sample("EyeLike", tensor(3, 5), k=k) for k in (0, 1, -2, 9)),
    Sample("EyeLike", tensor(0, 2), dtype=TensorProto.INT32),
    Sample("EyeLike", tensor(3)).refused("rank 2"),
    *(Sample("Trilu", extremes(2, 3, 5), k, upper=upper) for upper in (0, 1) for k in (1, -1, 9)),
    Sample("Trilu", tensor(2, 0)),
    Sample("Trilu", [["a", "b"], ["c", "d"]]).gives([["a", "b"], ["", "d"]], because="an empty string is the zero"),
    Sample("Trilu", tensor(3)).refused("rank"),
    Sample("OneHot", [[0, 2], [1, 1]], 3, tensor(2), axis=1).over(T3=["float32", "int64", "int32", "bfloat16"]),
    Sample("OneHot", [-1, 3, -4], [3], [0, 1]).opsets(11).gives(np.eye(3, k=2), because="[-depth, depth - 1] is on"),
    Sample("OneHot", [-1], 2, [0, 1]).opsets(9, 10).gives([[0, 0]], because="outside [0, depth) all is off"),
    Sample("OneHot", [2**64 - 1], 2, [0, 1]).over("uint64").gives([[0, 0]], because="outside the range all is off"),
    Sample("OneHot", 1.7, 2.9, ["no", "yes"]).gives(["no", "yes"], because="both are cast to int64 before use"),
    Sample("OneHot", tensor(0), 2, [0, 1], axis=0).over(T3=["float32"]),
    Sample("OneHot", [0], -1, [0, 1]).refused("depth"),
    Sample("OneHot", [0], 2, [1]).refused("values"),
]
