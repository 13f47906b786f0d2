"""Finds the device of an installed provider by name, by memory or by DLPack device type."""

from __future__ import annotations

from typing import Any

from tenonrt._memory import dlpack
from tenonrt._memory.device import HOST, Device, DeviceKind, Memory
from tenonrt._memory.memory_names import parse_memory
from tenonrt._memory.tensor import Tensor, wrap_device_tensor
from tenonrt._plugins.adapter import adapt_device
from tenonrt._plugins.lazy_registry import load_registry
from tenonrt.errors import InvalidArgument


def get_device_by_name(name: str, index: int) -> Device:
    return HOST if name == "cpu" else get_device_for_memory(parse_memory(name, index))


def get_device_for_memory(memory: Memory) -> Device:
    if memory == HOST.memory:
        return HOST
    kinds = {kind.name: kind for kind in _list_device_kinds()}
    if memory.kind not in kinds:
        raise InvalidArgument(f"No installed provider has the device {memory.kind!r}. There are {['cpu', *kinds]}.")
    return adapt_device(kinds[memory.kind].open(memory.number))


def import_dlpack(source: Any) -> Tensor:
    """Returns a view of `source`, which has `__dlpack__`. Raises `BufferError` if that is not possible."""
    try:
        device = _get_dlpack_device(*source.__dlpack_device__())
        return wrap_device_tensor(device.from_dlpack(source), device)
    except (RuntimeError, TypeError, ValueError) as error:  # Libraries differ in what they raise.
        raise BufferError(str(error)) from error


def _get_dlpack_device(device_type: int, index: int) -> Device:
    if device_type in dlpack.HOST_DEVICE_TYPES:
        return HOST
    for kind in _list_device_kinds():
        if kind.dlpack_type == device_type:
            return adapt_device(kind.open(index))
    raise BufferError(f"no installed provider can read DLPack's device type {int(device_type)}; move it to the CPU")


def _list_device_kinds() -> list[DeviceKind]:
    return [kind for factory in load_registry().providers.values() for kind in factory.devices]
