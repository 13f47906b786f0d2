"""Samples of Softmax, the normalizations and the losses."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, tensor

X = tensor(2, 6, 3, 5)
STATISTICS = [tensor(6), tensor(6), tensor(6), tensor(6, low=0.5)]
FLATTENED = "Before opset 13 the input is coerced to 2D at axis. The reference works on that axis alone."
FLOAT64_FORMULA_REASON = (
    "The formula in T. As in onnxruntime, the default stash_type does not narrow doubles, as the reference has it."
)
NON_DOUBLE_FLOATS: list[Any] = [np.float32, np.float16, "bfloat16"]
"""Where dtypes mix, a double is only as exact as the float32 that went into it."""
INFERENCE = "With one output, the given mean and variance are used. The reference updates them at opset 9."


def _standardize(x: Any, axes: tuple[int, ...]) -> Any:
    x = x.astype(float)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + np.float32(1e-5))


def _compute_training_outputs(x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> tuple[Any, ...]:
    seen = x.mean(0, float), x.var(0, float)
    outputs = _standardize(x, (0,)) * scale + bias, (mean + seen[0]) / 2, (variance + seen[1]) / 2, *seen
    return tuple(output.astype(x.dtype) for output in outputs)


def _make_axis_samples(op_type: str) -> list[Sample]:
    return [
        Sample(op_type, tensor(3, 37)),
        Sample(op_type, X, axis=-1),
        *(Sample(op_type, X, axis=axis).opsets(13) for axis in (0, -3)),
        Sample(op_type, X, axis=2).opsets(last=12).trusting("onnxruntime", because=FLATTENED).over(np.float32),
        Sample(op_type, tensor(4, 1)),
        Sample(op_type, tensor(0, 3)),
        Sample(op_type, [[1000, 1000, -1000], [-np.inf, 2, 2], [-5000, -5000, -6000]]),
        Sample(op_type, X, axis=4).refused("axis 4"),
    ]


def _make_loss_sample(op_type: str) -> list[Sample]:
    labels = tensor(3, 2, 5, low=0, high=3)
    return [
        Sample(op_type, tensor(3, 4), [3, 0, 1]),
        *(Sample(op_type, tensor(3, 4, 2, 5), labels, reduction=mode) for mode in ("none", "sum")),
        Sample(op_type, tensor(3, 4, 2, 5), labels, tensor(4, low=0.5), ignore_index=1),
        Sample(op_type, tensor(3, 4), [-100, 0, 2], ignore_index=-100),
        Sample(op_type, tensor(0, 4), tensor(0), reduction="none").gives(
            np.empty(0), because="One loss for each label."
        ),
        Sample(op_type, tensor(3, 4), [4, 0, 1]).refused("index 4 is outside"),
        Sample(op_type, tensor(3, 4), [3, 0]).refused("labels"),
        Sample(op_type, tensor(3, 4), [3, 0, 1], tensor(3)).refused("weights"),
        Sample(op_type, tensor(3, 4), [3, 0, 1], reduction="max").refused("reduction"),
    ]


SAMPLES = [
    *_make_axis_samples("Softmax"),
    *_make_axis_samples("LogSoftmax"),
    *_make_axis_samples("Hardmax"),
    *(
        Sample(name, [[np.nan, 1], [np.inf, 1], [-np.inf, -np.inf]]).gives(
            np.full((3, 2), np.nan), because="The function body subtracts the maximum, and infinity less itself is NaN."
        )
        for name in ("Softmax", "LogSoftmax")
    ),
    *_make_loss_sample("NegativeLogLikelihoodLoss"),
    *_make_loss_sample("SoftmaxCrossEntropyLoss"),
    Sample("SoftmaxCrossEntropyLoss", tensor(3, 4), [3, 0, 1]).outputs(2),
    Sample("LayerNormalization", X, tensor(5)).trusting("onnxruntime", because=FLOAT64_FORMULA_REASON),
    Sample("LayerNormalization", X, tensor(3, 5), tensor(5), axis=-2, epsilon=0.25)
    .outputs(3)
    .over(np.float32, np.float16),
    Sample("LayerNormalization", tensor(7), tensor(7), tensor(7), axis=0).over(*NON_DOUBLE_FLOATS),
    Sample("LayerNormalization", tensor(0, 5), tensor(5)),
    Sample("LayerNormalization", [[1, np.nan], [np.inf, 1], [3, 3]], [1, 2]),
    Sample("LayerNormalization", X, tensor(4)).refused("scale or bias"),
    Sample("LayerNormalization", X, tensor(5), stash_type=7).outputs(2).refused("stash_type"),
    Sample("RMSNormalization", X, tensor(5)).over(V=NON_DOUBLE_FLOATS),
    Sample("RMSNormalization", [[2, -2]], [1, 3], epsilon=12.0).gives([[0.5, -1.5]], because="The root is 4."),
    Sample("RMSNormalization", X, tensor(3, 1), axis=1, epsilon=0.25).over(V=NON_DOUBLE_FLOATS),
    Sample("RMSNormalization", tensor(0, 5), tensor(5)),
    Sample("RMSNormalization", [[0, 0], [np.nan, 1]], [1, 2]),
    Sample("RMSNormalization", X, tensor(4)).refused("scale"),
    Sample("BatchNormalization", X, *STATISTICS, epsilon=0.25).opsets(14).over(*NON_DOUBLE_FLOATS),
    Sample("BatchNormalization", X, *STATISTICS).opsets(14, 14).over(np.float64, U=[np.float64]),
    Sample("BatchNormalization", X, *STATISTICS).opsets(last=13).trusting("onnxruntime", because=INFERENCE),
    Sample("BatchNormalization", tensor(0, 6), *STATISTICS).opsets(14),
    Sample("BatchNormalization", tensor(5), [2], [1], [0.5], [3], epsilon=1.0).opsets(14),
    Sample("BatchNormalization", X, *STATISTICS, training_mode=1, momentum=0.75).outputs(3).over(T2=NON_DOUBLE_FLOATS),
    Sample("BatchNormalization", tensor(4, 6), *STATISTICS, momentum=0.5)
    .outputs(5)
    .gives(
        _compute_training_outputs,
        because="Five outputs select training mode: the running statistics, then the batch's own.",
    ),
    Sample("BatchNormalization", tensor(4, 2, 3), *[tensor(2, 3, low=0.5)] * 4, spatial=0).trusting(
        "onnxruntime", because="With spatial=0 the statistics have the shape C x D1 x ... The reference ignores it."
    ),
    Sample("BatchNormalization", tensor(4, 2, 3), *[tensor(2, 3)] * 4, spatial=0, momentum=0.5)
    .outputs(5)
    .gives(
        _compute_training_outputs,
        because="With spatial=0 the statistics are taken for each feature, over the batch alone.",
    ),
    Sample("BatchNormalization", X, *STATISTICS).outputs(3).opsets(14).refused("training_mode"),
    Sample("BatchNormalization", tensor(2, 5), *STATISTICS).refused("scale"),
    Sample("InstanceNormalization", X, tensor(6), tensor(6)),
    Sample("InstanceNormalization", tensor(2, 3, 1), tensor(3), tensor(3), epsilon=0.25),
    Sample("InstanceNormalization", tensor(0, 3, 4), tensor(3), tensor(3)),
    Sample("InstanceNormalization", X, tensor(6), tensor(5)).refused("bias"),
    *(
        Sample("GroupNormalization", X, tensor(6), tensor(6), num_groups=count).over(np.float32, np.float16)
        for count in (1, 2, 6)
    ),
    Sample("GroupNormalization", X, tensor(6), tensor(6), num_groups=3).gives(
        lambda x, scale, bias: (
            _standardize(x.reshape(2, 3, -1), (2,)).reshape(x.shape) * scale[:, None, None] + bias[:, None, None]
        ),
        because="The formula, with each channel's own scale. The oracles compute doubles in float32.",
    ),
    Sample("GroupNormalization", X, tensor(6), tensor(6), num_groups=4).refused("multiple of num_groups"),
    Sample("GroupNormalization", X, tensor(2), tensor(2), num_groups=2).refused("scale or bias"),
    Sample("LpNormalization", X),
    Sample("LpNormalization", X, p=1, axis=-3),
    Sample("LpNormalization", [[0, 0], [3, -4]]),
    Sample("LpNormalization", tensor(0, 3)),
    Sample("LpNormalization", X, p=3).refused("p is 3"),
    Sample("MeanVarianceNormalization", X),
    Sample("MeanVarianceNormalization", X, axes=[-1, 1]),
    Sample("MeanVarianceNormalization", tensor(3, 4), axes=[], epsilon=0.5),
    Sample("MeanVarianceNormalization", tensor(3, 4), axes=[2, 3]).refused("outside a tensor of rank 2"),
    Sample("LRN", X, size=3),
    Sample("LRN", X, size=9, alpha=4.5, beta=0.5, bias=2.0),
    Sample("LRN", [[1, 2, 2]], size=2, alpha=2.0, beta=1.0, bias=0.0).gives(
        [[0.2, 0.25, 0.5]], because="An even size reaches one channel further up than down."
    ),
    Sample("LRN", X, size=0).refused("size"),
]
