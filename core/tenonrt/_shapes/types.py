"""The static type of a tensor, and the functions that shape rules are written with."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tenonrt._shapes.guards import broadcast_dim, get_broadcast_stride
from tenonrt._shapes.symbolic import Dim, Expr, Symbol, get_unbacked_symbols, product
from tenonrt.errors import InvalidArgument, Unknown

DType = np.dtype[Any]
Shape = tuple[Dim, ...]
MAX_STATIC_ELEMENTS = 256
"""Shape inference propagates the values of tensors with up to this many elements."""

_ONNX_TYPE_NAMES = {
    **{name: name for name in ("bool", "float16", "bfloat16", "complex64", "complex128")},
    **{f"{prefix}{bits}": f"{prefix}{bits}" for prefix in ("int", "uint") for bits in (2, 4, 8, 16, 32, 64)},
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "float8e4m3fn",
    "float8_e4m3fnuz": "float8e4m3fnuz",
    "float8_e5m2": "float8e5m2",
    "float8_e5m2fnuz": "float8e5m2fnuz",
    "float8_e8m0fnu": "float8e8m0",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
    "float4_e2m1fn": "float4e2m1",
}
"""By NumPy's name. onnx-ir has the same table, but running a plan must not import it."""


@dataclass(frozen=True, eq=False, init=False)
class TensorType:
    """A dtype and a symbolic shape."""

    dtype: DType
    shape: Shape
    static_value: NDArray[Any] | None
    """The elements, if they are known before a run. It is an object array if any of them is a symbolic dim."""
    partial_value: tuple[Dim | None, ...] = ()
    """For an integer vector of which only some elements are known before a run, those, and None for the others."""

    def __init__(
        self,
        dtype: DTypeLike,
        shape: Iterable[Dim],
        static_value: NDArray[Any] | None = None,
        *,
        partial_value: tuple[Dim | None, ...] = (),
    ) -> None:
        vars(self).update(dtype=np.dtype(dtype), shape=tuple(shape), static_value=static_value)
        if partial_value:
            vars(self).update(partial_value=partial_value)

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> TensorType:
        return cls(array.dtype, array.shape, array)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def constant(self) -> NDArray[Any] | None:
        """The static value, unless it holds symbolic dims."""
        return self.static_value if self.static_value is not None and self.static_value.dtype == self.dtype else None

    @property
    def unbacked_symbols(self) -> frozenset[Symbol]:
        """Those in the shape and in the static or partial value."""
        if self.partial_value:
            return get_unbacked_symbols(*(dim for dim in self.partial_value if dim is not None))
        if self.static_value is None or self.constant is not None:
            return get_unbacked_symbols(*self.shape)
        return get_unbacked_symbols(*self.shape, *self.static_value.flat)

    @cached_property
    def cache_key(self) -> Hashable:
        """Equal only for types with the same dtype, shape and known elements."""
        value = self.static_value
        if value is None:
            return self.dtype, self.shape, None, self.partial_value
        if value.size > MAX_STATIC_ELEMENTS:
            return object()
        value_key = tuple(value.flat) if value.dtype.hasobject else value.tobytes()
        return self.dtype, self.shape, value_key

    def __repr__(self) -> str:
        return f"{type_name(self.dtype)}{list(self.shape)}"


def elements(operand: Any) -> list[Any]:
    """Returns the elements of an attribute, an array or a `TensorType` as Python numbers or dims.

    Raises `Unknown` if `operand` has no static value.
    """
    value = getattr(operand, "static_value", operand)
    if value is None:
        raise Unknown("it needs the elements of an input that is known only at run time")
    return list(value) if isinstance(value, list | tuple) else np.ravel(value).tolist()


def integers(operand: Any) -> list[int]:
    """Like `elements`, for an operand that cannot be symbolic, such as axes."""
    if type(operand) is np.ndarray and operand.dtype.kind == "i":  # The case of every run on NumPy.
        return operand.ravel().tolist()
    values = elements(operand)
    if any(isinstance(value, Expr) for value in values):
        raise Unknown("it needs a constant input, but that input depends on a symbolic dim")
    return values


def axis_index(axis: int, ndim: int) -> int:
    """Validates `axis` against the rank `ndim`, and normalizes a negative one."""
    if not -ndim <= axis < ndim:
        raise InvalidArgument(f"axis {axis} is outside a tensor of rank {ndim}")
    return axis % ndim


def axis_indices(axes: Any, ndim: int) -> list[int]:
    """Applies `axis_index` to each element of `axes`, and rejects duplicates."""
    indices = [axis_index(axis, ndim) for axis in integers(axes)]
    if len(set(indices)) < len(indices):
        raise InvalidArgument(f"axes {integers(axes)} name an axis twice")
    return indices


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * (rank - len(shapes[0]))
    result += shapes[0]
    for shape in shapes[1:]:
        for axis, dim in enumerate(shape, rank - len(shape)):
            merged = broadcast_dim(result[axis], dim)
            if merged is None:
                names = " and ".join(str(list(shape)) for shape in shapes)
                raise InvalidArgument(f"shapes {names} do not broadcast: {result[axis]} and {dim} must be equal or 1")
            result[axis] = merged
    return tuple(result)


def require_broadcastable(shape: Sequence[Dim], target: Sequence[Dim], description: str) -> None:
    """Requires that `shape` broadcasts unidirectionally to `target`."""
    try:
        if len(shape) > len(target) or None in map(get_broadcast_stride, reversed(shape), reversed(target)):
            raise InvalidArgument(f"{description} has shape {list(shape)}, which does not broadcast to {list(target)}")
    except Unknown:
        pass


def like_input(x: TensorType, *others: TensorType | None) -> TensorType:
    """The shape rule of an operator whose result has the dtype and shape of its first input."""
    return TensorType(x.dtype, x.shape)


def like_broadcast(first: TensorType, *others: TensorType | None) -> TensorType:
    """The shape rule of an elementwise operator: the first input's dtype, and all shapes broadcast together."""
    return TensorType(first.dtype, broadcast_shapes(first.shape, *(x.shape for x in others if x is not None)))


@cache
def type_name(dtype: DType) -> str:
    """Formats `dtype` in ONNX's notation, such as `tensor(float)`."""
    dtype = np.dtype(dtype)
    if dtype.kind in "OSU":
        return "tensor(string)"
    if dtype.isnative and dtype.name in _ONNX_TYPE_NAMES:
        return f"tensor({_ONNX_TYPE_NAMES[dtype.name]})"
    return str(dtype)


@cache
def is_low_precision_float(dtype: DType) -> bool:
    """Whether `dtype` is a float of fewer than 32 bits."""
    return dtype.itemsize < 4 and "float" in dtype.name
