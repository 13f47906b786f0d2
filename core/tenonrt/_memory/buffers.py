"""Creates tensors from a caller's element type, shape and optional pointer."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenonrt._memory.device import Device
from tenonrt._memory.tensor import Tensor, wrap_device_tensor
from tenonrt._shapes.element_types import get_bit_width, get_dtype
from tenonrt._shapes.types import DType, type_name
from tenonrt.errors import BindingError


def to_numeric_dtype(element_type: Any) -> DType:
    """Accepts a NumPy type or an ONNX element type code."""
    try:
        if element_type is not None:
            dtype = get_dtype(element_type) if isinstance(element_type, int) else np.dtype(element_type)
            if dtype.kind not in "OSUT" and dtype.isnative and get_bit_width(dtype):
                return dtype
    except (TypeError, ValueError):
        pass
    raise BindingError(f"{element_type!r} is not a numeric element type. Give a NumPy type, or ONNX's number for one.")


def allocate_zeros(device: Device, element_type: Any, shape: Sequence[int]) -> Tensor:
    """The tensor is zeroed, so that it leaks nothing of the memory's earlier contents."""
    return wrap_device_tensor(device.upload(np.zeros(_validate_shape(shape), to_numeric_dtype(element_type))), device)


def wrap_pointer(device: Device, element_type: Any, shape: Sequence[int], pointer: int, owner: Any = None) -> Tensor:
    dtype = to_numeric_dtype(element_type)
    sizes = _validate_shape(shape)
    if get_bit_width(dtype) < 8:
        raise BindingError(f"{type_name(dtype)} is packed in memory, but unpacked in a run. Bind an OrtValue of it.")
    if not math.prod(sizes):
        return wrap_device_tensor(device.empty(sizes, dtype), device)
    if not hasattr(pointer, "__index__") or not 0 < pointer < 1 << 64:
        raise BindingError(f"A tensor of shape {list(sizes)} needs memory, but its pointer is {pointer!r}.")
    return wrap_device_tensor(device.wrap(int(pointer), sizes, dtype, owner), device)


def reinterpret_bits(data: NDArray[Any], element_type: int) -> NDArray[Any]:
    """Views `data` as `element_type`. Sub-byte elements are packed at the start of `data`, and are unpacked."""
    dtype = to_numeric_dtype(element_type)
    if data.itemsize != dtype.itemsize or data.dtype.hasobject:
        raise BindingError(f"{type_name(dtype)} needs an array of {dtype.itemsize}-byte numbers, not {data.dtype}.")
    bits = get_bit_width(dtype)
    if bits >= 8 or data.dtype == dtype:
        return data.view(dtype)
    stream = np.unpackbits(data.view(np.uint8).ravel(), bitorder="little")[: data.size * bits]
    return np.packbits(stream.reshape(-1, bits), axis=1, bitorder="little").view(dtype).reshape(data.shape)


def _validate_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
        if min(sizes, default=0) >= 0:
            return sizes
    except TypeError:
        pass
    raise BindingError(f"A shape is a list of integers from 0 up, not {shape!r}.")
