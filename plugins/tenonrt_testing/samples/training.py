"""Optimizers, and those uses of the random operators whose results are certain."""

from typing import Any

import numpy as np
from onnx import TensorProto

from tenonrt_testing import Sample, extremes, tensor

PREVIEW = "ai.onnx.preview.training::"
X = tensor(2, 3)
MOMENTUM: dict[str, Any] = {"alpha": 0.9, "beta": 0.5, "norm_coefficient": 0.01}
ZERO_VARIANCE_REASON = "a distribution with no spread has one value"


def make_optimizer_sample(op_type: str, *shapes: tuple[int, ...], count: int = 2, **attributes: Any) -> Sample:
    fixed = [
        np.random.default_rng(index).uniform(0.5, 2, shape).astype(np.float32) for index, shape in enumerate(shapes)
    ]
    return Sample(PREVIEW + op_type, np.float32(0.1), count, *fixed, **attributes)


SAMPLES = [
    *(Sample("Dropout", operand) for operand in (tensor(), tensor(0, 2), extremes(12))),
    Sample("Dropout", X, ratio=0.25)
    .gives(lambda x: (x, np.ones_like(x)), because="inference drops nothing")
    .outputs(2),
    Sample("Dropout", X, 0.5, False).outputs(2),
    Sample("Dropout", X, 0, True).outputs(2),
    Sample("Dropout", X, 0.5, True, seed=3).outputs(2).trusting("reference", because="ONNX's cases hold its stream"),
    Sample("Dropout", X, 1, True).refused("ratio"),
    Sample("RandomNormal", shape=[2, 1], mean=3.0, scale=0.0).gives([[3], [3]], because=ZERO_VARIANCE_REASON),
    Sample("RandomNormal", shape=[2], dtype=TensorProto.INT32).refused("dtype"),
    Sample("RandomUniform", shape=[1], low=2.0, high=2.0, dtype=TensorProto.DOUBLE).gives(
        [2], because=ZERO_VARIANCE_REASON
    ),
    Sample("RandomUniform", shape=[-1]).refused("at least 0"),
    Sample("RandomNormalLike", tensor(2), scale=0.0, dtype=TensorProto.FLOAT16).gives(
        [0, 0], because=ZERO_VARIANCE_REASON
    ),
    Sample("RandomUniformLike", tensor(), low=1.0).over("float32", "float64").gives(1, because=ZERO_VARIANCE_REASON),
    Sample("RandomUniformLike", tensor(2)).over("int32").refused("dtype"),
    Sample("Bernoulli", [0, 1, 1], dtype=TensorProto.BOOL).gives([0, 1, 1], because="1 has probability p"),
    Sample("Multinomial", [[-np.inf, 1000, -np.inf], [-1000, -np.inf, -np.inf]], sample_size=2).gives(
        [[1, 1], [0, 0]], because="the input holds unnormalized log-probabilities"
    ),
    Sample("Multinomial", tensor(0, 2)).gives(np.zeros((0, 1)), because="the shape is [batch_size, sample_size]"),
    Sample("Multinomial", [[np.nan, 0]]).refused("NaN"),
    make_optimizer_sample("Adagrad", *[(2, 3), (1,)] * 3, decay_factor=0.5, norm_coefficient=0.1).outputs(4),
    *(
        make_optimizer_sample("Adam", *[(3,), (2, 1)] * 4, count=count, norm_coefficient_post=0.1).outputs(6)
        for count in (0, 3)
    ),
    *(
        make_optimizer_sample("Momentum", *[(3,)] * 3, count=count, mode="standard", **MOMENTUM).outputs(2)
        for count in (0, 1)
    ),
    make_optimizer_sample("Momentum", *[(3,)] * 3, mode="nesterov", **MOMENTUM).outputs(2),
    make_optimizer_sample("Adam", *[(3,)] * 3).outputs(2).refused("4 inputs"),
]
