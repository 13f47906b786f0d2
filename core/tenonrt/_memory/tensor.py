"""Device tensors, and transfers between memories. A host tensor is a plain NumPy array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from tenonrt._memory.device import HOST, Device, Memory, address_of
from tenonrt._shapes.types import DType


@dataclass(eq=False)
class DeviceTensor:
    """A tensor outside main memory, with its device."""

    device: Device
    tensor: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


type Tensor = NDArray[Any] | DeviceTensor
TENSOR_TYPES = (np.ndarray, DeviceTensor)


def wrap_device_tensor(value: Any, device: Device) -> Any:
    """Wraps a value in `device`'s native form. Only tensors stay on a device; other values are downloaded."""
    if device is HOST:
        return value
    return device.download(value) if isinstance(value, list | dict | None) else DeviceTensor(device, value)


def get_device(value: Any) -> Device:
    return value.device if type(value) is DeviceTensor else HOST


def to_host(value: Any) -> Any:
    return value.device.download(value.tensor) if type(value) is DeviceTensor else value


def all_to_host(values: Sequence[Any]) -> list[Any]:
    """Transfers `values` to the host, with one `download_all` call for each device."""
    downloaded: dict[int, Any] = {}
    for device in dict.fromkeys(map(get_device, values)):
        if device is not HOST:
            indices = [index for index, value in enumerate(values) if get_device(value) is device]
            downloaded.update(zip(indices, device.download_all([values[index].tensor for index in indices])))
    return [downloaded[index] if index in downloaded else to_host(value) for index, value in enumerate(values)]


def to_device(value: Any, device: Device) -> Any:
    """Returns `value` in `device`'s native form. It is transferred only if it is in another memory."""
    if type(value) is DeviceTensor and value.device.memory == device.memory:
        return value.tensor
    return device.upload(to_host(value))


def copy_into(target: Tensor, source: Tensor) -> None:
    """`target` and `source` have the same shape and dtype."""
    device = get_device(target)
    if get_device(source).memory == device.memory:
        device = get_device(source)  # Its queue may still be writing the source.
    device.copy(to_device(target, device), to_device(source, device))


def copy_value(value: Any) -> Any:
    if type(value) is DeviceTensor:
        result = DeviceTensor(value.device, value.device.empty(value.shape, value.dtype))
        copy_into(result, value)
        return result
    if isinstance(value, list):
        return [item.copy() if type(item) is np.ndarray else copy_value(item) for item in value]
    return None if value is None else value.copy()


def get_address(tensor: Tensor) -> int:
    return tensor.device.address(tensor.tensor) if isinstance(tensor, DeviceTensor) else address_of(tensor)


def is_contiguous(tensor: Tensor) -> bool:
    """Whether `tensor` is row-major and aligned, as kernels require."""
    if isinstance(tensor, DeviceTensor):
        return tensor.tensor.flags.c_contiguous and get_address(tensor) % tensor.dtype.itemsize == 0
    flags = tensor.flags
    return flags.c_contiguous and flags.aligned


def is_same_buffer(first: Tensor, second: Tensor) -> bool:
    """Whether both tensors cover the same memory with the same shape and dtype."""
    if (first.shape, first.dtype, get_device(first).memory) != (second.shape, second.dtype, get_device(second).memory):
        return False
    return is_contiguous(first) and is_contiguous(second) and get_address(first) == get_address(second)


def group_overlapping(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Groups the indices of `tensors` so that no two groups overlap in memory."""
    groups: list[list[int]] = []
    current = None
    end = 0
    for memory, start, stop, index in sorted((*get_byte_range(tensor), index) for index, tensor in enumerate(tensors)):
        if memory != current or start >= end:
            groups.append([])
            current = memory
            end = 0
        groups[-1].append(index)
        end = max(end, stop)
    return groups


def get_byte_range(tensor: Tensor) -> tuple[Memory, int, int]:
    """The memory of `tensor`, and the start and the stop of the addresses that it spans."""
    if not tensor.size:
        return Memory(""), 0, 0
    if is_contiguous(tensor):
        start = get_address(tensor)
        return get_device(tensor).memory, start, start + tensor.nbytes
    if isinstance(tensor, DeviceTensor):  # Its strides are unknown, so it may overlap anything.
        return tensor.device.memory, 0, 1 << 64
    return HOST.memory, *byte_bounds(tensor)
