"""Reverse-mode automatic differentiation.

`Tape` is a namespace that computes on NumPy and records each operation, so every traceable operator has a gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from tenonrt import errors
from tenonrt.plugin import NUMPY, Array, Namespace
from tenonrt_loops.ir.tensor_ir import Tensor, sort_topologically
from tenonrt_loops.tracing.traced_array import TracedArray

_DERIVATIVES: dict[str, Callable[..., Sequence[Any]]] = {
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    "multiply": lambda y, a, b: (b, a),
    **dict.fromkeys(["divide", "true_divide"], lambda y, a, b: (1 / b, -y / b)),
    "fmod": lambda y, a, b: (1, -np.trunc(a / b)),
    "power": lambda y, a, b: (b * a ** (b - 1), y * np.log(np.where(a == 0, 1, a))),
    "maximum": lambda y, a, b: (a > b, a <= b),
    "minimum": lambda y, a, b: (a < b, a >= b),
    "where": lambda y, condition, a, b: (0, condition, ~condition),
    "negative": lambda y, x: [-1],
    "abs": lambda y, x: [np.sign(x)],
    **dict.fromkeys(["floor", "ceil", "rint"], lambda y, x: [0]),
    "sqrt": lambda y, x: [0.5 / y],
    **dict.fromkeys(["exp", "expm1"], lambda y, x: [np.exp(x)]),
    "log": lambda y, x: [1 / x],
    "log1p": lambda y, x: [1 / (1 + x)],
    "erf": lambda y, x: [2 / np.sqrt(np.pi) * np.exp(-x * x)],
    "sin": lambda y, x: [np.cos(x)],
    "cos": lambda y, x: [-np.sin(x)],
    "tan": lambda y, x: [1 + y * y],
    "arcsin": lambda y, x: [1 / np.cos(y)],
    "arccos": lambda y, x: [-1 / np.sin(y)],
    "arctan": lambda y, x: [1 / (1 + x * x)],
    "sinh": lambda y, x: [np.cosh(x)],
    "cosh": lambda y, x: [np.sinh(x)],
    "tanh": lambda y, x: [1 - y * y],
    "arcsinh": lambda y, x: [1 / np.cosh(y)],
    "arccosh": lambda y, x: [1 / np.sinh(y)],
    "arctanh": lambda y, x: [1 / (1 - x * x)],
}
"""For each elementwise function, its partial derivatives in terms of its result `y` and its operands."""


@dataclass(eq=False, kw_only=True)
class _TapeEntry(Tensor):
    backward: Callable[[Array], Sequence[Array]]
    """Maps the result's gradient to the operands' gradients."""


def _define_data_movement(method_name: str) -> Callable[..., Array]:
    """Returns a `Tape` method for a namespace function that only moves the elements of its first operand."""

    def apply_method(tape: "Tape", x: Array, *arguments: Any) -> Array:
        return tape.record_data_movement([x], lambda x: getattr(NUMPY, method_name)(x, *map(_get_value, arguments)))

    return apply_method


class Tape(Namespace):
    reshape = _define_data_movement("reshape")
    transpose = _define_data_movement("transpose")
    broadcast_to = _define_data_movement("broadcast_to")
    slice = _define_data_movement("slice")
    windows = _define_data_movement("windows")
    take = _define_data_movement("take")

    @property
    def library(self) -> Any:
        raise errors.NotImplemented("it has no gradient, as its function needs the whole array library")

    def compute_gradients(self, y: TracedArray, xs: Sequence[TracedArray]) -> list[Array]:
        gradients: dict[Tensor, Array] = {y.tensor: np.ones_like(_get_value(y), np.float64)}
        for entry in reversed(sort_topologically([y.tensor])):
            if isinstance(entry, _TapeEntry) and entry.operands and entry in gradients:
                for operand, gradient in zip(entry.operands, entry.backward(gradients[entry])):
                    gradients[operand] = gradients.get(operand, 0) + gradient
        return [gradients.get(x.tensor, np.zeros_like(x.static_value)) for x in xs]

    def _record(self, value: Array, operands: Sequence[TracedArray] = (), backward: Any = None) -> Array:
        value = np.asarray(value)
        sources = tuple(x.tensor for x in operands) if "float" in value.dtype.name else ()
        return TracedArray(self, _TapeEntry(value.shape, value.dtype, sources, backward=backward), value)

    def record_data_movement(self, operands: Sequence[Array], move: Callable[..., Array]) -> Array:
        """The backward pass applies `move` to element ids, which gives the source of each output element."""
        *first_ids, element_count = accumulate((x.static_value.size for x in operands), initial=0)

        def backpropagate(gradient: Array) -> list[Array]:
            ids = [first + np.arange(x.static_value.size).reshape(x.shape) for x, first in zip(operands, first_ids)]
            gradient_by_id = np.bincount(np.ravel(move(*ids)), np.ravel(gradient), element_count)
            return [gradient_by_id[operand_ids] for operand_ids in ids]

        return self._record(move(*(x.static_value for x in operands)), operands, backpropagate)

    def constant(self, value: Any, dtype: Any) -> Array:
        return self._record(NUMPY.constant(value, dtype))

    def arange(self, count: Any) -> Array:
        return self._record(NUMPY.arange(count))

    def cast(self, x: Array, dtype: Any) -> Array:
        operands = [x] if isinstance(x, TracedArray) else []
        return self._record(NUMPY.cast(_get_value(x), dtype), operands, lambda gradient: [gradient])

    def bitcast(self, x: Array, dtype: Any) -> Array:
        return self._record(NUMPY.bitcast(x.static_value, dtype))

    def check_range(self, x: Array, limit: Any, error_message: str) -> Array:
        return self._record(NUMPY.check_range(x.static_value, limit, error_message))

    def map(self, function: str, *operands: Array) -> Array:
        values = [_get_value(x) for x in operands]
        y = NUMPY.map(function, *values)

        def backpropagate(gradient: Array) -> list[Array]:
            return [
                _unbroadcast(np.where(gradient == 0, 0, gradient * derivative), x.shape)
                for derivative, x in zip(_DERIVATIVES[function](y, *values), operands)
                if isinstance(x, TracedArray)
            ]

        return self._record(y, [x for x in operands if isinstance(x, TracedArray)], backpropagate)

    def pad(self, x: Array, before: Any, after: Any, value: Array) -> Array:
        operands = [x, self.cast(value, x.dtype)]
        return self.record_data_movement(operands, lambda x, value: NUMPY.pad(x, before, after, value))

    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        return self.record_data_movement(parts, lambda *parts: np.concatenate(parts, axis))

    def reduce(self, op: str, x: Array, axes: Sequence[int]) -> Array:
        axes = tuple(axes)
        y = NUMPY.reduce(op, x.static_value, axes)
        return self._record(y, [x], lambda gradient: [gradient * _differentiate_reduction(op, x.static_value, y, axes)])

    def contract(self, a: Array, b: Array, depth: int) -> Array:
        def backpropagate(gradient: Array) -> list[Array]:
            a_gradient = _compute_contraction_gradient(gradient, a.static_value, b.static_value)
            b_gradient = _compute_contraction_gradient(gradient, b.static_value, a.static_value)
            return [a_gradient, b_gradient]

        return self._record(NUMPY.contract(a.static_value, b.static_value, depth), [a, b], backpropagate)

    def iterate(self, count: Any, states: Sequence[Array], step: Callable[..., Sequence[Array]]) -> list[Array]:
        states_by_step = [states]
        for time in range(count):
            states_by_step.append(step(time, *states_by_step[-1]))
        return [self.record_data_movement(values, lambda *values: np.stack(values)) for values in zip(*states_by_step)]


def _differentiate_reduction(op: str, x: Array, y: Array, axes: tuple[int, ...]) -> Array:
    """Returns the derivative of the reduction `y` with respect to each element of `x`."""
    if op == "sum":
        return np.ones(x.shape)
    if op == "prod":  # The product of the other elements. Dividing `y` by the element would fail at zeros.
        is_zero = x == 0
        nonzero = np.where(is_zero, 1, x)
        others_are_nonzero = is_zero.sum(axes, keepdims=True) == is_zero
        return nonzero.prod(axes, keepdims=True) / nonzero * others_are_nonzero
    is_extremum = x == y
    return is_extremum / is_extremum.sum(axes, keepdims=True)


def _compute_contraction_gradient(gradient: Array, operand: Array, other: Array) -> Array:
    """Returns the gradient of `operand`, given the `gradient` of its contraction with `other`."""
    operand_axes = [axis for axis, size in enumerate(operand.shape) if size != 1]
    other_axes = [axis for axis, size in enumerate(other.shape) if size != 1]
    gradient_axes = list(range(gradient.ndim))
    contracted = np.einsum(gradient, gradient_axes, other.squeeze(), other_axes, operand_axes, optimize=True)
    return contracted.reshape(operand.shape)


def _get_value(x: Any) -> Any:
    return x.static_value if isinstance(x, TracedArray) else x


def _unbroadcast(gradient: Array, shape: Sequence[Any]) -> Array:
    """Sums `gradient` over the axes along which an operand of the given `shape` was broadcast."""
    padded = (1,) * (gradient.ndim - len(shape)) + tuple(shape)
    return gradient.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)
