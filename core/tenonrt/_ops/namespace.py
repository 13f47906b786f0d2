"""The array API that operators are written in, so that one definition can be either computed or traced.

docs/namespace.md is generated from the signatures and docstrings of `Namespace`.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tenonrt._shapes.guards import SizeCheck
from tenonrt._shapes.symbolic import Dim, product
from tenonrt._shapes.types import DType, TensorType
from tenonrt.errors import InvalidArgument, Unknown

Array: TypeAlias = Any  # noqa: UP040 (operator signatures are inspected for it at run time)
"""An array of the namespace in use: NumPy's, or a traced one whose shape may hold symbols."""

type Turn = tuple[Array | None, Sequence[Any], Sequence[Array]]
"""The result of one loop iteration: the loop condition, the next states, and one element of each scan output."""

FLOAT_FUNCTIONS = frozenset(
    "sqrt exp expm1 log log1p erf floor ceil rint "
    "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh".split()
)
"""The unary float functions that `Namespace.map` accepts. All but `erf` have the semantics of NumPy's."""

INDEX_FAULT = "index {0} is outside axis {axis} of size {1}. Does whatever made the indices match this model?"
DIVISION_FAULT = "the integer division {0} / {1} has no result"


def reduction_identity(op: str, dtype: DType) -> Any:
    """Returns the identity element of the reduction `op`, which is its result for no elements."""
    if op == "sum":
        return dtype.type(0)
    if op == "prod":
        return dtype.type(1)
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max)
    if dtype.kind == "b":
        return dtype.type(op == "min")
    return dtype.type(-np.inf if op == "max" else np.inf)


def _is_true(condition: Array) -> bool:
    if condition.size != 1:
        raise InvalidArgument(f"its condition must have one element, but has shape {list(condition.shape)}")
    return condition.item()


class Namespace(ABC):
    """The first argument, `xp`, of an operator's function.

    Arrays have `shape`, `ndim` and `dtype`, and the operators `+ - * / ** == != < <= > >= & | ^ ~ << >>`. Operands
    broadcast but are never promoted: they share a dtype, which a Python number adopts. `/` is for floats. Integers
    wrap around, and a shift by a negative count or by the full width shifts every bit out.

    Reductions take a list of axes and keep dims: `xp.sum(x, [-1])` has the rank of `x`.

    During tracing a dim, such as `n = x.shape[-1]`, may be symbolic. It supports `+ - * // %` with other dims, and
    adopts an array's dtype as a number does: `x / n` compiles. For any other arithmetic, convert it with `xp.constant`
    first: write `xp.sqrt(xp.constant(n, x.dtype))`, not `n ** 0.5`.
    """

    # A subclass implements the abstract methods. The others are defined here in terms of those.

    inlines_subgraphs = False
    checks_sizes = False

    @property
    @abstractmethod
    def library(self) -> Any:
        """The full library, with NumPy's API. Using it prevents compilation."""

    @abstractmethod
    def constant(self, value: Any, dtype: DTypeLike) -> Array:
        """Converts a number, dim, list or NumPy array."""

    @abstractmethod
    def arange(self, count: Dim) -> Array:
        """The int64 values from 0 to `count - 1`."""

    @abstractmethod
    def cast(self, x: Array, dtype: DTypeLike) -> Array:
        """Floats become integers by truncation and saturation, with NaN as 0."""

    @abstractmethod
    def bitcast(self, x: Array, dtype: DTypeLike) -> Array:
        """Reinterprets the bits as a `dtype` of the same width."""

    @abstractmethod
    def reshape(self, x: Array, shape: Sequence[Dim]) -> Array:
        """`shape` lists every dim: -1 is not allowed."""

    @abstractmethod
    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        """Axis `i` of the result is axis `order[i]` of `x`."""

    @abstractmethod
    def broadcast_to(self, x: Array, shape: Sequence[Dim]) -> Array:
        """Repeats `x` along new leading axes and axes of size 1."""

    @abstractmethod
    def slice(self, x: Array, axis: int, start: Dim, count: Dim, step: int = 1) -> Array:
        """`count` elements along a non-negative `axis`. All must be in bounds."""

    @abstractmethod
    def windows(self, x: Array, axis: int, count: Dim, size: Dim, stride: int, dilation: int) -> Array:
        """`count` in-bounds sliding windows along a non-negative `axis`. A new last axis indexes each window."""

    @abstractmethod
    def pad(self, x: Array, before: Sequence[Dim], after: Sequence[Dim], value: Array) -> Array:
        """Pads with the scalar `value`. `before` and `after` have one width for each axis."""

    @abstractmethod
    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        """Joins `parts` along an existing `axis`."""

    @abstractmethod
    def take(self, x: Array, indices: Array, axis: int) -> Array:
        """Gathers along `axis`. Negative indices count from the end. Out-of-range ones raise."""

    @abstractmethod
    def check_range(self, x: Array, limit: Dim, error_message: str) -> Array:
        """Returns the int64 `x`. An element outside [0, `limit`] raises `error_message.format(element, limit)`."""

    def bind_size(self, size: Array, upper_bound: Dim | None, symbol: Dim | None = None) -> Dim:
        """The non-negative, one-element int64 `size` as a dim, which is `symbol` if the shape rule left that unknown.

        `upper_bound` only guides allocation and threading.
        """
        return int(self.reshape(size, []))

    def is_bound(self, dim: Dim) -> bool:
        """Whether `dim` has a value. One that the shape rule left unknown has none until `bind_size`."""
        return True

    @abstractmethod
    def reduce(self, op: str, x: Array, axes: Sequence[int]) -> Array:
        """The "sum", "prod", "max" or "min" over `axes`, which keep size 1."""

    def sum(self, x: Array, axes: Sequence[int]) -> Array:
        """The reduction over `axes`, which keep size 1."""
        return self.reduce("sum", x, axes)

    def max(self, x: Array, axes: Sequence[int]) -> Array:
        """The reduction over `axes`, which keep size 1."""
        return self.reduce("max", x, axes)

    def min(self, x: Array, axes: Sequence[int]) -> Array:
        """The reduction over `axes`, which keep size 1."""
        return self.reduce("min", x, axes)

    def mean(self, x: Array, axes: Sequence[int]) -> Array:
        """The reduction over `axes`, which keep size 1."""
        return self.divide(self.sum(x, axes), self.constant(product(x.shape[axis] for axis in axes), x.dtype))

    def accumulate(self, op: str, x: Array) -> Array:
        """The cumulative "sum" or "prod" along axis 0, with the identity prepended."""

        def accumulate_row(index: Dim, accumulator: Array) -> list[Array]:
            row = self.reshape(self.slice(x, 0, index, 1), x.shape[1:])
            return [accumulator + row if op == "sum" else accumulator * row]

        initial = self.broadcast_to(self.constant(reduction_identity(op, x.dtype), x.dtype), x.shape[1:])
        return self.iterate(x.shape[0], [initial], accumulate_row)[0]

    @abstractmethod
    def contract(self, a: Array, b: Array, contracted_rank: int) -> Array:
        """`a * b` summed over the last `contracted_rank` axes, which are removed. `a` and `b` have equal rank."""

    def matmul(self, a: Array, b: Array) -> Array:
        """Batched matrix multiplication. Both operands have rank 2 or more."""
        rank = max(a.ndim, b.ndim)
        b = self.transpose(b, [*range(b.ndim - 2), b.ndim - 1, b.ndim - 2])
        a = self.reshape(a, [*[1] * (rank - a.ndim), *a.shape[:-1], 1, a.shape[-1]])  # [..., m, 1, k]
        b = self.reshape(b, [*[1] * (rank - b.ndim), *b.shape[:-2], 1, *b.shape[-2:]])  # [..., 1, n, k]
        return self.contract(a, b, 1)

    @abstractmethod
    def map(self, function: str, *operands: Array) -> Array:
        """Applies an elementwise function by name: one of `FLOAT_FUNCTIONS`, or one with a method here but `clip`."""

    def where(self, condition: Array, a: Array, b: Array) -> Array:
        """`a` where `condition` is true, else `b`."""
        return self.map("where", condition, a, b)

    def equal(self, a: Array, b: Array) -> Array:
        """Elementwise `a == b`."""
        return self.map("equal", a, b)

    def divide(self, a: Array, b: Array) -> Array:
        """Integer division rounds toward zero, and raises on a zero divisor or overflow."""
        return self.map("divide", a, b)

    def fmod(self, a: Array, b: Array) -> Array:
        """The remainder, with the sign of `a`. An integer zero divisor raises."""
        return self.map("fmod", a, b)

    def power(self, base: Array, exponent: Array) -> Array:
        """`base ** exponent`. A negative power of an integer rounds toward zero."""
        return self.map("power", base, exponent)

    def maximum(self, a: Array, b: Array) -> Array:
        """Elementwise, propagating NaN."""
        return self.map("maximum", a, b)

    def minimum(self, a: Array, b: Array) -> Array:
        """Elementwise, propagating NaN."""
        return self.map("minimum", a, b)

    def clip(self, x: Array, low: Array, high: Array) -> Array:
        """`minimum(maximum(x, low), high)`."""
        return self.minimum(self.maximum(x, low), high)

    def abs(self, x: Array) -> Array:
        """The absolute value, of floats or integers."""
        return self.map("abs", x)

    def floor(self, x: Array) -> Array:
        return self.map("floor", x)

    def ceil(self, x: Array) -> Array:
        return self.map("ceil", x)

    def sqrt(self, x: Array) -> Array:
        return self.map("sqrt", x)

    def exp(self, x: Array) -> Array:
        return self.map("exp", x)

    def log(self, x: Array) -> Array:
        return self.map("log", x)

    def sin(self, x: Array) -> Array:
        return self.map("sin", x)

    def cos(self, x: Array) -> Array:
        return self.map("cos", x)

    def tanh(self, x: Array) -> Array:
        return self.map("tanh", x)

    def erf(self, x: Array) -> Array:
        return self.map("erf", x)

    @abstractmethod
    def iterate(self, count: Dim, states: Sequence[Array], step: Callable[..., Sequence[Array]]) -> list[Array]:
        """Runs `states = step(index, *states)` `count` times. `index` is a dim, and the states keep their types.

        Returns each state's `count + 1` values, stacked on a new first axis.
        """

    def loop(
        self, count: Dim | None, condition: Array | None, states: Sequence[Any], step: Callable[..., Turn]
    ) -> tuple[list[Any], list[Array] | None]:
        """Runs `condition, states, elements = step(index, *states)` up to `count` times, while `condition` is true.

        None disables either limit. Returns the final states and the stacked `elements`, which may be None after no
        iteration.
        """
        rows = []
        for index in itertools.count() if count is None else range(count):  # type: ignore[arg-type]
            if condition is not None and not _is_true(condition):
                break
            condition, states, elements = step(index, *states)
            rows.append(elements)
        scan_outputs = [self._stack(column) for column in zip(*rows)] if rows else None
        return list(states), scan_outputs

    def _stack(self, parts: Sequence[Array]) -> Array:
        for part in parts:
            if part.shape != parts[0].shape:
                raise InvalidArgument(f"shapes {list(parts[0].shape)} and {list(part.shape)} cannot be stacked")
        return self.concatenate([self.reshape(part, [1, *part.shape]) for part in parts], 0)

    def branch(
        self, condition: Array, when_true: Callable[[], Sequence[Any]], when_false: Callable[[], Sequence[Any]]
    ) -> Sequence[Any]:
        """Runs only the function that the one-element `condition` selects, and returns its results."""
        return when_true() if _is_true(condition) else when_false()

    def inline_subgraph(self, partition: Any, inputs: Sequence[Array]) -> list[Array]:
        """For subclasses that set `inlines_subgraphs`: applies a subgraph's `partition` to `inputs`."""
        raise Unknown("it has a subgraph")

    def check_sizes(self, check: SizeCheck) -> None:
        """For subclasses that set `checks_sizes`: makes each run evaluate a requirement on unbacked symbols."""
        raise Unknown("it is valid for only some values of a size that depends on data")

    def call_extern_kernel(
        self, params: object, fallback: Callable[..., Array], result_type: TensorType, *inputs: Array
    ) -> Array:
        """Calls the provider's extern kernel for `params`, if any, or else `fallback(xp, params, *inputs)`.

        The class of `params` identifies the kernel. The built-in classes are in `tenonrt_loops.ir.extern`.
        """
        return fallback(self, params, *inputs)
