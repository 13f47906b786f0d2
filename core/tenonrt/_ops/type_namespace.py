"""Infers the output types of an operator that has no shape rule, by calling its function on abstract arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tenonrt._ops.namespace import FLOAT_FUNCTIONS, Array, Namespace
from tenonrt._shapes.symbolic import Dim, Expr, total
from tenonrt._shapes.types import DType, Shape, broadcast_shapes
from tenonrt.errors import Unknown


def _make_method(function: str) -> Callable[..., Any]:
    return lambda self, *others: self.xp.map(function, self, *others)


def _make_reflected_method(function: str) -> Callable[..., Any]:
    return lambda self, other: self.xp.map(function, other, self)


def _make_method_pair(function: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _make_method(function), _make_reflected_method(function)


class Outline:
    """An abstract array: a shape, a dtype and Python's operators. It has elements only if they are static."""

    __array_ufunc__ = None

    def __init__(self, xp: Namespace, dtype: DType, shape: Shape, static_value: NDArray[Any] | None = None) -> None:
        self.xp = xp
        self.dtype = dtype
        self.shape = shape
        self.ndim = len(shape)
        self.static_value = static_value

    __add__, __radd__ = _make_method_pair("add")
    __sub__, __rsub__ = _make_method_pair("subtract")
    __mul__, __rmul__ = _make_method_pair("multiply")
    __truediv__, __rtruediv__ = _make_method_pair("true_divide")
    __and__, __rand__ = _make_method_pair("bitwise_and")
    __or__, __ror__ = _make_method_pair("bitwise_or")
    __xor__, __rxor__ = _make_method_pair("bitwise_xor")
    __lshift__, __rlshift__ = _make_method_pair("left_shift")
    __rshift__, __rrshift__ = _make_method_pair("right_shift")
    __pow__, __rpow__ = _make_method_pair("power")
    __lt__, __gt__ = _make_method_pair("less")
    __le__, __ge__ = _make_method_pair("less_equal")
    __neg__ = _make_method("negative")
    __invert__ = _make_method("invert")
    __abs__ = _make_method("abs")

    def __eq__(self, other: object) -> Any:
        return self.xp.equal(self, other)

    def __ne__(self, other: object) -> Any:
        return ~self.xp.equal(self, other)

    def _reject_element_access(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Unknown("its function reads the elements of an array in Python")

    __array__ = __bool__ = __int__ = __float__ = __index__ = __iter__ = __getitem__ = _reject_element_access


class TypeNamespace(Namespace):
    """Propagates types only. It checks little, since the function's real results are validated at run time.

    Where NumPy would promote dtypes, it raises `Unknown`.
    """

    @property
    def library(self) -> Any:
        raise Unknown("its function needs the whole array library")

    def make_array(self, dtype: DTypeLike, shape: Sequence[Dim]) -> Outline:
        return Outline(self, np.dtype(dtype), tuple(shape))

    def constant(self, value: Any, dtype: DTypeLike) -> Array:
        return self.make_array(dtype, np.shape(value))

    def arange(self, count: Dim) -> Array:
        return self.make_array(np.int64, [count])

    def cast(self, x: Array, dtype: DTypeLike) -> Array:
        return self.make_array(dtype, np.shape(x))

    bitcast = cast

    def map(self, function: str, *operands: Array) -> Array:
        dtype = _get_common_dtype(operands[1:] if function == "where" else operands)
        if dtype.kind != "f" and (function == "true_divide" or function in FLOAT_FUNCTIONS):
            raise Unknown(f"its function applies {function} to {dtype}, but that is defined only for floats")
        is_comparison = function in ("equal", "less", "less_equal")
        return self.make_array(bool if is_comparison else dtype, broadcast_shapes(*map(np.shape, operands)))

    def reshape(self, x: Array, shape: Sequence[Dim]) -> Array:
        if -1 in shape:
            raise Unknown("its function reshapes to a dim of -1")
        return self.make_array(x.dtype, shape)

    broadcast_to = reshape

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        return self.make_array(x.dtype, [x.shape[axis] for axis in order])

    def slice(self, x: Array, axis: int, start: Dim, count: Dim, step: int = 1) -> Array:
        return self._replace_axis(x, axis, count)

    def windows(self, x: Array, axis: int, count: Dim, size: Dim, stride: int, dilation: int) -> Array:
        return self.make_array(x.dtype, [*self._replace_axis(x, axis, count).shape, size])

    def pad(self, x: Array, before: Sequence[Dim], after: Sequence[Dim], value: Array) -> Array:
        return self.make_array(x.dtype, [total(dims) for dims in zip(before, x.shape, after)])

    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        joined = self._replace_axis(parts[0], axis, total(part.shape[axis] for part in parts))
        return self.cast(joined, _get_common_dtype(parts))

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return self._replace_axis(x, axis, *np.shape(indices))

    def check_range(self, x: Array, limit: Dim, error_message: str) -> Array:
        return x

    def reduce(self, op: str, x: Array, axes: Sequence[int]) -> Array:
        for axis in axes:
            x = self._replace_axis(x, axis, 1)
        return x

    def contract(self, a: Array, b: Array, contracted_rank: int) -> Array:
        free_rank = a.ndim - contracted_rank
        return self.make_array(_get_common_dtype([a, b]), broadcast_shapes(a.shape[:free_rank], b.shape[:free_rank]))

    def iterate(self, count: Dim, states: Sequence[Array], step: Callable[..., Sequence[Array]]) -> list[Array]:
        return [self.make_array(state.dtype, [count + 1, *state.shape]) for state in states]

    def _replace_axis(self, x: Array, axis: int, *dims: Dim) -> Outline:
        axis = range(x.ndim)[axis]
        return self.make_array(x.dtype, [*x.shape[:axis], *dims, *x.shape[axis + 1 :]])


def _get_common_dtype(operands: Sequence[Array]) -> DType:
    array_dtypes = {x.dtype for x in operands if hasattr(x, "dtype")}
    # At run time a symbolic dim is a Python int.
    scalars = [0 if isinstance(x, Expr) else x for x in operands if not hasattr(x, "dtype")]
    dtype = np.result_type(*array_dtypes, *scalars)
    if array_dtypes - {dtype}:
        raise Unknown("its function mixes dtypes")
    return dtype
