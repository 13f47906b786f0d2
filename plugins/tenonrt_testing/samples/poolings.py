"""Samples of the poolings."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, extremes, tensor

IMAGE = tensor(2, 3, 7, 6)
WINDOWS: list[dict[str, Any]] = [
    {},
    {"strides": [2, 3], "pads": [1, 0, 2, 1]},
    {"dilations": [2, 3], "pads": [1, 1, 1, 1]},
    {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
    {"strides": [1, 1], "auto_pad": "SAME_LOWER"},
    {"strides": [2, 3], "auto_pad": "VALID"},
]
WRONG_ORACLE_REASON: list[tuple[dict[str, Any], str]] = [
    ({"strides": [3, 3], "ceil_mode": 1}, "ceil_mode adds a window at the end. The reference moves them all."),
    ({"strides": [2, 1], "auto_pad": "SAME_LOWER"}, "SAME gives ceil(7 / 2) windows. The reference's MaxPool has 3."),
]
LINE = [[[1, 2, 3, 4, 5]]]
POOLED = tensor(1, 2, 2)
INDICES = [[[1, 2], [4, 7]]]


def _make_window_samples(op_type: str) -> list[Sample]:
    return [
        *(Sample(op_type, IMAGE, kernel_shape=[3, 2], **window) for window in WINDOWS),
        *(
            Sample(op_type, IMAGE, kernel_shape=[3, 2], **window)
            .over(np.float32)
            .trusting("onnxruntime", because=reason)
            for window, reason in WRONG_ORACLE_REASON
        ),
        Sample(op_type, tensor(1, 2, 9), kernel_shape=[4], strides=[2]),
        Sample(op_type, tensor(1, 1, 3, 4, 5), kernel_shape=[3, 1, 2]),
        Sample(op_type, tensor(0, 3, 7, 6), kernel_shape=[3, 2]),
        Sample(op_type, IMAGE, kernel_shape=[3]).refused("2 spatial axes"),
        Sample(op_type, IMAGE, kernel_shape=[3, 0]).refused("kernel's size"),
        Sample(op_type, IMAGE, kernel_shape=[9, 2]).refused("padded input"),
    ]


SAMPLES = [
    *_make_window_samples("MaxPool"),
    *_make_window_samples("AveragePool"),
    *_make_window_samples("LpPool"),
    Sample("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 0]).outputs(2),
    Sample("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], storage_order=1).outputs(2),
    Sample("MaxPool", extremes(1, 1, 12), kernel_shape=[2], strides=[2]).gives(
        lambda x: x.reshape(1, 1, 6, 2).max(3), because="The maximum of each window, in which NaN wins as in ReduceMax."
    ),
    Sample("MaxPool", LINE, kernel_shape=[2], strides=[3], pads=[0, 1], ceil_mode=1).gives(
        [[[2, 5]]], because="Sliding windows that would start in the right padded region are ignored."
    ),
    Sample("MaxPool", LINE, kernel_shape=[2], strides=[2], auto_pad="VALID", ceil_mode=1).gives(
        [[[2, 4]]], because="With VALID and ceil_mode the size is ceil((5 - 2 + 1) / 2)."
    ),
    Sample("AveragePool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 2, 0], count_include_pad=1),
    Sample("AveragePool", LINE, kernel_shape=[3], strides=[2], pads=[1, 0], count_include_pad=1, ceil_mode=1).gives(
        [[[1, 3, 4.5]]], because="count_include_pad counts the pads, and the last window's overhang is not one."
    ),
    Sample("AveragePool", [[[1, np.inf, 2, -np.inf, 3]]], kernel_shape=[2]),
    *(Sample("LpPool", IMAGE, kernel_shape=[3, 2], p=p) for p in (1, 3)),
    Sample("LpPool", IMAGE, kernel_shape=[3, 2], p=0).refused("p must be at least 1"),
    *(
        Sample(op_type, tensor(*shape))
        for op_type in ("GlobalAveragePool", "GlobalMaxPool")
        for shape in [(2, 3, 7, 5), (1, 2, 9), (2, 1, 2, 3, 1)]
    ),
    *(
        Sample(f"Global{mode}Pool", tensor(0, 3, 2)).gives(np.empty((0, 3, 1)), because="Y keeps the first two sizes.")
        for mode in ("Average", "Max", "Lp")
    ),
    *(
        Sample("GlobalLpPool", IMAGE, p=p).gives(
            lambda x, p=p: (abs(x.astype(float)) ** p).sum((2, 3), keepdims=True) ** (1 / p),
            because="The Lp norm of each channel. Neither oracle computes it in double.",
        )
        for p in (1, 2, 3)
    ),
    Sample("GlobalMaxPool", tensor(3)).refused("rank"),
    Sample("MaxUnpool", POOLED, INDICES, kernel_shape=[2], strides=[2]),
    Sample("MaxUnpool", POOLED, INDICES, [1, 2, 5], kernel_shape=[2], strides=[2]),
    Sample(
        "MaxUnpool", extremes(1, 1, 2, 2), [[[[0, 2], [6, 8]]]], kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]
    ),
    Sample("MaxUnpool", tensor(0, 2, 2), np.empty((0, 2, 2), np.int64), kernel_shape=[2]),
    Sample("MaxUnpool", POOLED, INDICES, kernel_shape=[2]).refused("index 7 is outside"),
    Sample("MaxUnpool", POOLED, [[[1, 2]]], kernel_shape=[2]).refused("indices"),
    Sample("MaxUnpool", POOLED, INDICES, [1, 2, -5], kernel_shape=[2]).refused("size of the output"),
]
