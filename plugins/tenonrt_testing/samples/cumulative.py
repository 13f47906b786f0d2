"""Cumulative sums and products."""

from tenonrt_testing import Sample, tensor
from tenonrt_testing.samples.reductions import SPECIAL

CUMULATIVE_OPS = ["CumSum", "CumProd"]

SAMPLES = [
    *(
        Sample(op, tensor(2, 5, 3), axis, exclusive=exclusive, reverse=reverse)
        for op in CUMULATIVE_OPS
        for axis, exclusive, reverse in [(0, 0, 0), (1, 1, 0), (-1, 0, 1), (-2, 1, 1)]
    ),
    *(
        Sample(op, x, 1, exclusive=1)
        for op in CUMULATIVE_OPS
        for x in (tensor(2, 0), tensor(0, 2), tensor(2, 1), SPECIAL)
    ),
    *(Sample(op, tensor(3), 1).refused("axis 1 is outside") for op in CUMULATIVE_OPS),
    *(Sample(op, tensor(3), [0, 0]).refused("element count") for op in CUMULATIVE_OPS),
    *(Sample("LogCumSumExp", x, axis=-1) for x in (tensor(2, 19), tensor(2, 0), SPECIAL, [-1000, 1000, 1000])),
    Sample("LogCumSumExp", tensor(5, 3)),
    Sample("LogCumSumExp", tensor()).refused("axis 0 is outside"),
]
