"""Operators that pick elements by their values."""

import numpy as np

from tenonrt_testing import Sample, extremes, tensor

INF = np.inf
NAN = np.nan
BOXES = tensor(2, 40, 4, low=0, high=4)
SCORES = tensor(2, 3, 40, low=0, high=1)

SAMPLES = [
    Sample("Compress", tensor(3, 4), [False, True, True], axis=1),
    Sample("Compress", tensor(3, 2), [True, False, False, True]),
    Sample("Compress", tensor(2, 2), [False, False], axis=-2).opsets(11),
    *(Sample("NonZero", operand) for operand in (tensor(3, 1, 5), tensor(0, 2), extremes(12))),
    Sample("NonZero", 1).gives(np.zeros((0, 1)), because="a scalar input gives the shape (0, N)"),
    *(Sample("Unique", [2, 1, 1, 3, 0, 3], sorted=order).outputs(4) for order in (0, 1)),
    Sample("Unique", ["b", "a", "b"]).outputs(4),
    Sample("Unique", tensor(3, 5)).over("int64", "int8", "float32").outputs(2),
    Sample("Unique", tensor(0)).outputs(4),
    *(Sample("Unique", [[1, 0, 1, 1], [2, 3, 2, 0]], axis=-1, sorted=order).outputs(4) for order in (0, 1)),
    Sample("Unique", [["b", "a"], ["a", "c"], ["b", "a"]], axis=0).gives(
        [["a", "c"], ["b", "a"]], [1, 0], [1, 0, 1], [1, 2], because="the unique slices are sorted in ascending order"
    ),
    *(Sample("TopK", tensor(3, 19), [k], largest=largest).outputs(2) for largest in (0, 1) for k in (1, 7, 19)),
    Sample("TopK", tensor(5, 2, 3), [2], axis=0).outputs(2),
    Sample("TopK", tensor(2, 5), k=3).outputs(2),
    Sample("TopK", tensor(2, 5), [0]).outputs(2),
    Sample("TopK", tensor(0, 5), [2]).outputs(2),
    Sample("TopK", extremes(5), [3]).over("int8", "int64", "uint64").outputs(2).opsets(11),
    Sample("TopK", [-0.0, -INF, 0.0, INF], [3]).gives([INF, 0, 0], [3, 0, 2], because="of equals the first goes first"),
    Sample("TopK", [1, NAN, INF], [2]).gives([NAN, INF], [1, 2], because="it is silent; NumPy and PyTorch sort so"),
    Sample("TopK", tensor(3), [4]).outputs(2).refused("at least 4, but is 3"),
    Sample("TopK", tensor(3), [-1]).outputs(2).refused("at least 0"),
    Sample("NonMaxSuppression", BOXES, SCORES, [9], [0.3], [0.4]),
    Sample("NonMaxSuppression", BOXES, SCORES, [2**63 - 1], [0.2], center_point_box=1),
    Sample("NonMaxSuppression", BOXES, SCORES),
    Sample("NonMaxSuppression", tensor(1, 0, 4), tensor(1, 2, 0), [3], [0.5]),
    Sample("NonMaxSuppression", [[[1, 1, 1, 1]] * 3], [[[0.5, 0.5, 0.25]]], [3], [0.5], [0.25]),
    Sample("NonMaxSuppression", BOXES, SCORES, [3], [1.5]).refused("iou_threshold"),
    Sample("NonMaxSuppression", BOXES, SCORES, [3], []).refused("element count of its input 'iou_threshold'"),
    Sample("NonMaxSuppression", BOXES, tensor(2, 3, 4)).refused("boxes"),
]
