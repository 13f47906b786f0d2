"""One time step of RNN, GRU and LSTM, and the activation functions that they accept."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tenonrt.plugin import Array, Namespace, require_choice
from tenonrt_ops.index_arithmetic import select_first_axis

Activation = Callable[[Namespace, Array], Array]

_ACTIVATIONS: dict[str, tuple[Callable[..., Array], dict[str, float]]] = {
    "relu": (lambda xp, x: xp.maximum(x, 0), {}),
    "tanh": (lambda xp, x: xp.tanh(x), {}),
    "sigmoid": (lambda xp, x: 1 / (1 + xp.exp(-x)), {}),
    "affine": (lambda xp, x, alpha, beta: alpha * x + beta, {"alpha": 1, "beta": 0}),
    "leakyrelu": (lambda xp, x, alpha: xp.where(x < 0, alpha * x, x), {"alpha": 0.01}),
    "thresholdedrelu": (lambda xp, x, alpha: xp.where(x < alpha, 0, x), {"alpha": 1}),
    "scaledtanh": (lambda xp, x, alpha, beta: alpha * xp.tanh(beta * x), {"alpha": 1, "beta": 1}),
    "hardsigmoid": (lambda xp, x, alpha, beta: xp.clip(alpha * x + beta, 0, 1), {"alpha": 0.2, "beta": 0.5}),
    "elu": (lambda xp, x, alpha: xp.where(x < 0, alpha * xp.map("expm1", x), x), {"alpha": 1}),
    "softsign": (lambda xp, x: x / (1 + xp.abs(x)), {}),
    "softplus": (lambda xp, x: xp.maximum(x, 0) + xp.map("log1p", xp.exp(-xp.abs(x))), {}),
}
"""Each activation, with the default values of its parameters."""


def resolve_activations(names: Sequence[str], attributes: Mapping[str, Any]) -> Iterator[Activation]:
    """Only an activation with such a parameter consumes an entry of `activation_alpha` or `activation_beta`."""
    remaining = {name: iter(attributes[f"activation_{name}"] or ()) for name in ("alpha", "beta")}
    for name in names:
        require_choice("an activation", name.lower(), _ACTIVATIONS)
        function, defaults = _ACTIVATIONS[name.lower()]
        yield partial(function, **{key: next(remaining[key], default) for key, default in defaults.items()})


class Cell(NamedTuple):
    """The parameters of one direction of a recurrent layer, named as in the ONNX specification.

    Each `step_*` method takes `xw = Xt*(W^T) + Wb` for all gates and the previous states, and returns the new states.
    """

    xp: Namespace
    r: Array
    """The transposed recurrence weights, [hidden_size, gate_count * hidden_size]."""
    r_bias: Array
    peepholes: Array
    activations: Sequence[Activation]
    attributes: Mapping[str, Any]

    def step_rnn(self, xw: Array, h: Array) -> list[Array]:
        (f,) = self.activations
        return [self._activate(f, xw + self._project_hidden(h, 0))]

    def step_gru(self, xw: Array, h: Array) -> list[Array]:
        """The gates are stored in the order update, reset, hidden."""
        f, g = self.activations
        gates = self._activate(f, self._slice_gates(xw, 0, 2) + self._project_hidden(h, 0, 2))
        update_gate = self._slice_gates(gates, 0)
        reset_gate = self._slice_gates(gates, 1)
        if self.attributes["linear_before_reset"]:
            recurrence = reset_gate * self._project_hidden(h, 2)
        else:
            recurrence = self._project_hidden(reset_gate * h, 2)
        return [(1 - update_gate) * self._activate(g, self._slice_gates(xw, 2) + recurrence) + update_gate * h]

    def step_lstm(self, xw: Array, h: Array, c: Array) -> list[Array]:
        """The gates are stored in the order input, output, forget, cell."""
        f, g, output_activation = self.activations
        preactivations = xw + self._project_hidden(h, 0, 4)

        def compute_gate(index: int, c: Array) -> Array:
            preactivation = self._slice_gates(preactivations, index)
            if self.peepholes is not None:
                preactivation = preactivation + select_first_axis(self.xp, self.peepholes, index) * c
            return self._activate(f, preactivation)

        input_gate = compute_gate(0, c)
        forget_gate = 1 - input_gate if self.attributes["input_forget"] else compute_gate(2, c)
        c = forget_gate * c + input_gate * self._activate(g, self._slice_gates(preactivations, 3))
        output_gate = compute_gate(1, c)
        # As in onnxruntime, `clip` applies to the gates' preactivations but not to the cell state.
        return [output_gate * output_activation(self.xp, c), c]

    def _activate(self, activation: Activation, x: Array) -> Array:
        clip = self.attributes["clip"]
        return activation(self.xp, x if clip is None else self.xp.clip(x, -clip, clip))

    def _slice_gates(self, x: Array, first_gate: int, gate_count: int = 1) -> Array:
        hidden_size = self.r.shape[0]
        return self.xp.slice(x, x.ndim - 1, first_gate * hidden_size, gate_count * hidden_size)

    def _project_hidden(self, h: Array, first_gate: int, gate_count: int = 1) -> Array:
        """Returns `h*(R^T) + Rb` for the selected gates."""
        projection = self.xp.matmul(h, self._slice_gates(self.r, first_gate, gate_count))
        return projection + self._slice_gates(self.r_bias, first_gate, gate_count)
