"""Reductions, and the positions of extremes."""

from math import inf, nan

import numpy as np

from tenonrt_testing import Sample, extremes, tensor
from tenonrt_testing.samples.arithmetic import FLOATS

REDUCTIONS = [f"Reduce{name}" for name in "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp".split()]
ARG_REDUCTIONS = ["ArgMax", "ArgMin"]
SPECIAL = [[1, nan, 2], [inf, 1, inf], [-inf, -inf, -inf], [1, -inf, 2], [inf, 0, -inf]]


def make_reduction_samples(op: str) -> list[Sample]:
    low = 1 if op == "ReduceLogSum" else -2
    x = tensor(2, 3, 5, low=low, high=2)
    return [
        Sample(op, tensor(2, 3, low=low)),
        Sample(op, tensor(low=low)),
        Sample(op, x, axes=[-1, 0], keepdims=0).over(*FLOATS if op == "ReduceLogSumExp" else []),
        Sample(op, x, [1]),
        Sample(op, x, [-1, 0], keepdims=0),
        Sample(op, x, [], keepdims=0).over(*FLOATS),
        Sample(op, x, [], noop_with_empty_axes=1),
        Sample(op, tensor(3, 301, low=0.9, high=1.1), [1]),
        Sample(op, tensor(0, 3), [1]),
        Sample(op, SPECIAL[1:], [1]),
        Sample(op, SPECIAL[0]).gives([nan], because="the behaviour is like numpy's, where NaN spreads"),
        Sample(op, x, [3]).refused("axis 3 is outside"),
    ]


SAMPLES = [
    *(sample for op in REDUCTIONS for sample in make_reduction_samples(op)),
    *(Sample(op, tensor(2, 0), [1]) for op in REDUCTIONS if op != "ReduceMean"),
    *(Sample(op, extremes(6, 2), [1]) for op in ["ReduceMax", "ReduceMin"]),
    Sample("ReduceSum", tensor(3000, low=1, high=1), [0]),
    Sample("ReduceSum", np.array([2**62, 3, -1], np.int64), [0]).gives(
        [2**62 + 2], because="the sum, which fits the dtype"
    ),
    Sample("ReduceMean", [[-7, 2], [7, -2], [-1, 4], [1, -4], [3, 3]], [1]),
    Sample("ReduceMean", extremes(12, 1), [1]).gives(lambda x, axes: x, because="one number is its own mean"),
    *(
        Sample("ReduceMean", np.array([maximum, maximum, maximum - 3], dtype)).gives(
            [maximum - 1], because="the mean, which fits the dtype"
        )
        for dtype, maximum in [(np.int32, 2**31 - 1), (np.int64, 2**63 - 1), (np.uint64, 2**64 - 1)]
    ),
    Sample("ReduceL2", np.array([300_000, -400_000], np.int32)).gives(
        [500_000], because="the L2 norm, which fits the dtype"
    ),
    Sample("ReduceLogSumExp", [[1000, 1000], [-1000, -1001]], [1]).trusting(
        "reference", because="the result is finite"
    ),
    Sample("ReduceLogSumExp", np.array([5, 5, 5], np.int32)).gives([6], because="5 + log(3), truncated"),
    *(
        Sample(op, tensor(3, 19, 2), axis=axis, keepdims=keep, select_last_index=last)
        for op in ARG_REDUCTIONS
        for axis, keep, last in [(0, 1, 0), (1, 0, 1), (-2, 0, 0), (-1, 1, 1)]
    ),
    *(Sample(op, x) for op in ARG_REDUCTIONS for x in (tensor(5), tensor(3, 0), [[inf, -inf], [inf, -inf]])),
    *(Sample(op, extremes(12)) for op in ARG_REDUCTIONS),
    *(Sample(op, tensor(0, 3)).refused("must be at least 1") for op in ARG_REDUCTIONS),
    *(Sample(op, tensor(3), axis=1).refused("axis 1 is outside") for op in ARG_REDUCTIONS),
]
