"""Samples of RNN, GRU and LSTM."""

from typing import Any

import numpy as np

from tenonrt_testing import Sample, tensor

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
IGNORED_INPUTS_REASON = (
    "The reference ignores sequence_lens, clip, input_forget and most activations, which the equations use."
)
NON_DOUBLE_FLOATS = np.float32, np.float16


def _make_layer_sample(
    op_type: str, *, full: bool = True, lengths: Any = None, steps: int = 5, **attributes: Any
) -> Sample:
    """Three sequences, four inputs and two hidden units. `full` adds the bias, the first states and the peepholes."""
    direction_count = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = 2 * GATES[op_type]
    x, state = (
        ((3, steps, 4), (3, direction_count, 2))
        if attributes.get("layout")
        else ((steps, 3, 4), (direction_count, 3, 2))
    )
    shapes = [
        x,
        (direction_count, rows, 4),
        (direction_count, rows, 2),
        (direction_count, 2 * rows),
        state,
        *[state, (direction_count, 6)] * (op_type == "LSTM"),
    ]
    operands = [tensor(*shape, low=-1, high=1) for shape in shapes]
    operands = [*operands[:4], lengths, *operands[4:]] if full else operands[:3]
    return Sample(op_type, *operands, **{"hidden_size": 2} | attributes).outputs(3 if op_type == "LSTM" else 2)


def _trust_onnxruntime(op_type: str, **options: Any) -> Sample:
    return (
        _make_layer_sample(op_type, **options)
        .over(*NON_DOUBLE_FLOATS)
        .trusting("onnxruntime", because=IGNORED_INPUTS_REASON)
    )


def _make_common_samples(op_type: str) -> list[Sample]:
    return [
        _make_layer_sample(op_type, full=False),
        *(_make_layer_sample(op_type, direction=direction) for direction in ("forward", "reverse", "bidirectional")),
        _make_layer_sample(op_type, layout=1, direction="bidirectional"),
        _make_layer_sample(op_type, steps=1),
        _trust_onnxruntime(op_type, lengths=[5, 2, 0], direction="bidirectional"),
        _trust_onnxruntime(op_type, clip=0.25),
        _make_layer_sample(op_type, full=False, steps=0)
        .outputs(2)
        .gives(np.empty((0, 1, 3, 2)), np.zeros((1, 3, 2)), because="With no steps the state stays at its default, 0."),
        _make_layer_sample(op_type, lengths=[6, 2, 0]).refused("sequence_lens"),
        _make_layer_sample(op_type, hidden_size=3).refused("recurrence weights"),
        _make_layer_sample(op_type, direction="both").refused("direction"),
        _make_layer_sample(op_type, activations=["Tanh"] * 5).refused("activations"),
    ]


SAMPLES = [
    *(sample for op_type in GATES for sample in _make_common_samples(op_type)),
    *(_trust_onnxruntime("RNN", activations=[name]) for name in ("Relu", "Sigmoid", "Softsign", "Softplus")),
    *(
        _trust_onnxruntime("RNN", activations=[name], activation_alpha=[0.5], activation_beta=[0.25])
        for name in ("Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu")
    ),
    *(_make_layer_sample(op_type, clip=-1.0).refused("clip") for op_type in ("GRU", "LSTM")),
    _make_layer_sample("RNN", activations=["Gelu"]).refused("activation"),
    _make_layer_sample("GRU", linear_before_reset=1),
    _trust_onnxruntime("GRU", activations=["HardSigmoid", "Softsign"]),
    _trust_onnxruntime("LSTM", input_forget=1),
    _trust_onnxruntime(
        "LSTM",
        direction="bidirectional",
        activations=["Sigmoid", "LeakyRelu", "Tanh", "HardSigmoid", "Tanh", "ScaledTanh"],
        activation_alpha=[0.5, 0.25, 2.0],
        activation_beta=[0.375, 0.75],
    ),
]
