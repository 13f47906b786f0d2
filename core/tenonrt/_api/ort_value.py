"""`OrtValue`: an input or output of a run, on any device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenonrt._api.memory_info import OrtDevice, OrtMemoryInfo
from tenonrt._api.sparse_tensor import SparseTensor
from tenonrt._api.value_holder import ValueHolder
from tenonrt._memory import buffers, dlpack
from tenonrt._memory.device import Device
from tenonrt._memory.tensor import (
    TENSOR_TYPES,
    DeviceTensor,
    Tensor,
    copy_into,
    get_address,
    get_device,
    is_contiguous,
    to_host,
    wrap_device_tensor,
)
from tenonrt._plugins.device_lookup import get_device_by_name, get_device_for_memory, import_dlpack
from tenonrt._shapes.containers import MapType, SequenceType, spell, type_of
from tenonrt._shapes.element_types import get_type_code
from tenonrt._shapes.types import type_name
from tenonrt.errors import BindingError

_PYTHON_SCALAR_DTYPES: dict[type, Any] = {int: np.dtype(np.int64), float: np.dtype(np.float32), str: np.dtype(object)}


class OrtValue(ValueHolder):
    """A tensor in main memory shares its elements with the array that it was created from, and with `numpy()`."""

    __slots__ = ("__weakref__",)

    def __init__(self, value: Any) -> None:
        self.value = value.value if isinstance(value, OrtValue) else value

    def _get_c_value(self) -> OrtValue:
        """In onnxruntime, this unwraps the extension module's object."""
        return self

    _ortvalue = property(_get_c_value)

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: NDArray[Any], /, device_type: str | OrtDevice = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """An array that is not contiguous is copied."""
        device = _get_device(device_type, device_id)
        array = _to_contiguous_array(numpy_obj)
        buffers.to_numeric_dtype(array.dtype)  # Raises for any other dtype.
        return cls(wrap_device_tensor(device.upload(array), device))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> OrtValue:
        return cls(buffers.reinterpret_bits(_to_contiguous_array(data), onnx_element_type))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        device = (
            _get_device(device_type, device_id) if memory_info is None else get_device_for_memory(memory_info.memory)
        )
        return cls(buffers.allocate_zeros(device, element_type, shape))

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: SparseTensor) -> OrtValue:
        return cls(sparse_tensor)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """Wraps a contiguous tensor of any library, or a DLPack capsule, without copying it."""
        try:
            tensor = import_dlpack(data if hasattr(data, "__dlpack__") else dlpack.CapsuleExporter(data))
        except BufferError as error:
            raise BindingError(f"DLPack cannot import this {type(data).__name__}: {error}") from None
        if not is_contiguous(tensor):
            raise BindingError("An OrtValue is contiguous, but this tensor is not. Make a contiguous copy first.")
        return cls(tensor)

    def numpy(self) -> NDArray[Any]:
        """Returns a view of a tensor in main memory, or a copy of one on a device."""
        return to_host(self._get_tensor()).view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and isinstance(self.value, DeviceTensor):
            raise ValueError(f"A value on {self.value.device.memory} cannot become an array without a copy.")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, *, stream: Any = None, **request: Any) -> Any:
        tensor = self._get_tensor()
        if isinstance(tensor, DeviceTensor):
            return tensor.tensor.__dlpack__(stream=stream, **request)
        return dlpack.to_capsule(tensor, stream=stream, **request)

    def __dlpack_device__(self) -> tuple[int, int]:
        tensor = self._get_tensor()
        return (tensor.tensor if isinstance(tensor, DeviceTensor) else tensor).__dlpack_device__()

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Copies `data`, which must have the same dtype and element count, into this value's memory."""
        target = get_writable_tensor(self)
        source = data._get_tensor() if isinstance(data, OrtValue) else _to_contiguous_array(data)
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise BindingError(
                f"This value is {_format_tensor_type(target)}, so {_format_tensor_type(source)} cannot replace it."
            )
        copy_into(target, source if source.shape == target.shape else to_host(source).reshape(target.shape))

    def data_ptr(self) -> int:
        tensor = self._get_tensor()
        return get_address(tensor) if tensor.size else 0

    def device_name(self) -> str:
        return self.value.device_name() if self.is_sparse_tensor() else get_device(self.value).memory.kind

    def shape(self) -> list[int]:
        return self.value.dense_shape() if self.is_sparse_tensor() else list(self._get_tensor().shape)

    def data_type(self) -> str:
        return self.value.data_type() if self.is_sparse_tensor() else spell(_infer_type(self.value))

    def element_type(self) -> int:
        tensor = self.value.values() if self.is_sparse_tensor() else self._get_tensor()
        return get_type_code(tensor.dtype)

    def tensor_size_in_bytes(self) -> int:
        return self._get_tensor().nbytes

    def has_value(self) -> bool:
        return self.value is not None

    def is_tensor(self) -> bool:
        return isinstance(self.value, TENSOR_TYPES)

    def is_sparse_tensor(self) -> bool:
        return isinstance(self.value, SparseTensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.value, list) and all(isinstance(element, TENSOR_TYPES) for element in self.value)

    def as_sparse_tensor(self) -> SparseTensor:
        if not self.is_sparse_tensor():
            raise BindingError(f"This value is {self.data_type()}, not a sparse tensor.")
        return self.value

    def _get_tensor(self) -> Tensor:
        if not self.is_tensor():
            raise BindingError(f"This value is {self.data_type() if self.has_value() else 'empty'}, not a tensor.")
        return self.value


class OrtValueVector(list[OrtValue]):
    def push_back(self, dlpack_tensor: Any, is_bool_tensor: bool = False) -> None:
        """Appends an `OrtValue`, or anything that `OrtValue.from_dlpack` takes."""
        self.append(dlpack_tensor if isinstance(dlpack_tensor, OrtValue) else OrtValue.from_dlpack(dlpack_tensor))

    def push_back_batch(
        self,
        owners: Sequence[Any],
        data_ptrs: Sequence[int],
        element_types: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        devices: Sequence[OrtDevice],
    ) -> None:
        """Appends a tensor over each pointer. Each keeps its owner alive."""
        resolved_devices = [get_device_for_memory(device.memory) for device in devices]
        descriptions = zip(resolved_devices, element_types, shapes, data_ptrs, owners, strict=True)
        self.extend([OrtValue(buffers.wrap_pointer(*description)) for description in descriptions])

    def element_type_at(self, idx: int) -> int:
        return self[idx].element_type()

    def dlpack_at(self, idx: int) -> Any:
        return self[idx].to_dlpack()

    def to_dlpacks(self, to_tensor: Callable[[Any], Any] | None = None) -> list[Any]:
        capsules = [value.to_dlpack() for value in self]
        return capsules if to_tensor is None else list(map(to_tensor, capsules))

    def reserve(self, count: int) -> None:
        """Has no effect, since a list grows by itself."""

    def shrink_to_fit(self) -> None:
        """Has no effect."""


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    """Copies each value of `src` into the corresponding one of `dst`, between any devices."""
    if len(src) != len(dst):
        raise BindingError(f"There are {len(src)} values to copy, but {len(dst)} to copy into.")
    for source, target in zip(src, dst):
        target.update_inplace(source)


def get_writable_tensor(value: OrtValue) -> Tensor:
    tensor = value._get_tensor()
    if isinstance(tensor, np.ndarray) and not tensor.flags.writeable:
        raise BindingError("This value was made from a read-only array, so it cannot be written. Copy that first.")
    return tensor


def _get_device(device_type: str | OrtDevice, device_id: int) -> Device:
    """The factories of onnxruntime's extension module take an `OrtDevice` where the public ones take a name."""
    if isinstance(device_type, OrtDevice):
        return get_device_for_memory(device_type.memory)
    return get_device_by_name(device_type, device_id)


def _to_contiguous_array(array: Any) -> NDArray[Any]:
    """Returns a new view or a copy, so that the caller cannot change its shape."""
    if not isinstance(array, np.ndarray | np.generic):
        raise BindingError(f"A NumPy array is needed, not {type(array).__name__}.")
    array = np.asarray(array, None if array.dtype.isnative else array.dtype.newbyteorder())
    return array.view() if is_contiguous(array) else array.copy()


def _infer_type(value: Any) -> Any:
    if isinstance(value, list) and value:
        return SequenceType(_infer_type(value[0]))
    if isinstance(value, dict) and value:
        first_entry = next(iter(value.items()))
        return MapType(*(_PYTHON_SCALAR_DTYPES.get(type(member)) or _infer_type(member) for member in first_entry))
    return value.dtype if hasattr(value, "dtype") else type_of(value)


def _format_tensor_type(tensor: Tensor) -> str:
    return f"{type_name(tensor.dtype)}{list(tensor.shape)}"
