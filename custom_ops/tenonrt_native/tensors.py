"""The API functions for `OrtValue` and its type descriptions."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_char, c_char_p, c_int, c_int64, c_size_t
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt import errors
from tenonrt.plugin import DType, address_of, aligned_bytes, type_name
from tenonrt_native.allocators import HOST_MEMORY, MemoryInfo
from tenonrt_native.ffi import CInt, HandleOwner, api_function, create_handle, dereference, read_array, write_bytes

_ONNX_TYPE_TENSOR = 1
_NO_NAME = ctypes.create_string_buffer(1)


def encode_string(text: str | bytes) -> bytes:
    """Invalid UTF-8, such as a partial character from a detokenizer, passes between nodes as surrogate escapes."""
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")


def to_dtype(element_type: int) -> DType:
    if element_type not in set(ir.DataType) or not element_type:
        raise errors.InvalidArgument(f"{element_type} is not a valid element type")
    return ir.DataType(element_type).numpy()


def to_element_type(dtype: DType) -> int:
    data_type = ir.DataType.from_numpy(dtype)
    if data_type != ir.DataType.STRING and data_type.bitwidth < 8:
        raise errors.NotImplemented(f"a library cannot be given {type_name(dtype)}. Cast it to a wider type.")
    return data_type.value


class Tensor:
    """A contiguous tensor. The elements of a string tensor are bytes, or buffers that the library is filling."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.element_type = to_element_type(array.dtype)
        self.array = np.require(array, requirements=["C", "A"])
        self._strings: list[Any] | None = [*map(encode_string, array.flat)] if array.dtype == object else None

    @classmethod
    def allocate(cls, dtype: DType, shape: Sequence[int]) -> Tensor:
        if min(shape, default=0) < 0:
            raise errors.InvalidArgument(f"the shape {list(shape)} has a negative size")
        try:
            if dtype.hasobject:
                return cls(np.full(shape, b"", object))
            return cls(aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape))
        except (MemoryError, ValueError):
            raise errors.Fail(f"there is not enough memory for a tensor of shape {list(shape)}") from None

    @property
    def strings(self) -> list[Any]:
        if self._strings is None:
            raise errors.InvalidArgument(
                f"the function needs a string tensor, but received {type_name(self.array.dtype)}"
            )
        return self._strings

    @property
    def address(self) -> int:
        if self._strings is not None:
            raise errors.NotImplemented(
                "a string tensor has no data pointer. Use GetStringTensorContent and FillStringTensor"
            )
        return address_of(self.array)

    def validate_index(self, index: int) -> int:
        if index >= len(self.strings):
            raise errors.InvalidArgument(f"index {index} is outside a tensor of {len(self.strings)} strings")
        return index

    def numpy(self) -> NDArray[Any]:
        if self._strings is None:
            return self.array
        texts = (str(string, "utf-8", "surrogateescape") for string in self._strings)
        return np.fromiter(texts, object, len(self._strings)).reshape(self.array.shape)


@dataclass
class TensorInfo:
    element_type: int
    shape: Sequence[int]
    """An unknown dim is -1."""


class TypeInfo(HandleOwner):
    def __init__(self, tensor: TensorInfo) -> None:
        super().__init__()
        self.tensor = tensor


def read_shape(address: int, rank: int) -> list[int]:
    return read_array(c_int64, address, rank)


@api_function("CreateTensorAsOrtValue", out_type=c_size_t)
def _create_tensor(allocator: int, shape: int, rank: int, element_type: CInt) -> int:
    return create_handle(Tensor.allocate(to_dtype(element_type), read_shape(shape, rank)))


@api_function("CreateTensorWithDataAsOrtValue", out_type=c_size_t)
def _create_tensor_with_data(
    memory_info: MemoryInfo, data: int, size: int, shape: int, rank: int, element_type: CInt
) -> int:
    dtype = to_dtype(element_type)
    dims = read_shape(shape, rank)
    if dtype.hasobject or min(dims, default=0) < 0 or size < math.prod(dims) * dtype.itemsize:
        raise errors.InvalidArgument(f"{size} bytes cannot hold {type_name(dtype)}{dims}")
    return create_handle(Tensor(np.ndarray(dims, dtype, dereference(c_char * size, data) if size else b"")))


@api_function("IsTensor", "HasValue", "GetValueType", out_type=c_int)
def _is_tensor(tensor: Tensor) -> int:
    return _ONNX_TYPE_TENSOR


@api_function("GetOnnxTypeFromTypeInfo", out_type=c_int)
def _get_onnx_type(info: TypeInfo) -> int:
    return _ONNX_TYPE_TENSOR


@api_function("GetTensorMutableData", "GetTensorData", out_type=c_size_t)
def _get_data(tensor: Tensor) -> int:
    return tensor.address


@api_function("GetTensorSizeInBytes", out_type=c_size_t)
def _get_size_in_bytes(tensor: Tensor) -> int:
    return tensor.array.nbytes


@api_function("GetTensorMemoryInfo", out_type=c_size_t)
def _get_memory_info(tensor: Tensor) -> int:
    return HOST_MEMORY


@api_function("GetTensorTypeAndShape", out_type=c_size_t)
def _get_tensor_info(tensor: Tensor) -> int:
    return create_handle(TensorInfo(tensor.element_type, tensor.array.shape))


@api_function("GetTypeInfo", out_type=c_size_t)
def _get_type_info(tensor: Tensor) -> int:
    return create_handle(TypeInfo(TensorInfo(tensor.element_type, tensor.array.shape)))


@api_function("CastTypeInfoToTensorInfo", out_type=c_size_t)
def _cast_to_tensor_info(info: TypeInfo) -> int:
    return info.get_child_handle("tensor", lambda: info.tensor)


@api_function("GetTensorElementType", out_type=c_int)
def _get_element_type(info: TensorInfo) -> int:
    return info.element_type


@api_function("GetDimensionsCount", out_type=c_size_t)
def _get_rank(info: TensorInfo) -> int:
    return len(info.shape)


@api_function("GetDimensions")
def _get_dims(info: TensorInfo, out_address: int, capacity: int) -> None:
    write_bytes(out_address, np.array(info.shape[:capacity], np.int64).tobytes(), 8 * capacity)


@api_function("GetSymbolicDimensions")
def _get_dim_names(info: TensorInfo, out_address: int, capacity: int) -> None:
    write_bytes(
        out_address,
        np.full(min(capacity, len(info.shape)), ctypes.addressof(_NO_NAME), np.uintp).tobytes(),
        8 * capacity,
    )


@api_function("GetTensorShapeElementCount", out_type=c_int64)
def _get_element_count(info: TensorInfo) -> int:
    return -1 if -1 in info.shape else math.prod(info.shape)


@api_function("GetStringTensorDataLength", out_type=c_size_t)
def _get_total_string_length(tensor: Tensor) -> int:
    return sum(map(len, tensor.strings))


@api_function("GetStringTensorContent")
def _get_string_content(tensor: Tensor, out_address: int, capacity: int, offsets: int, count: int) -> None:
    write_bytes(out_address, b"".join(tensor.strings), capacity)
    boundaries = np.fromiter(accumulate(map(len, tensor.strings), initial=0), np.uintp)
    write_bytes(offsets, boundaries[:-1].tobytes(), 8 * count)


@api_function("GetStringTensorElementLength", out_type=c_size_t)
def _get_string_length(tensor: Tensor, index: int) -> int:
    return len(tensor.strings[tensor.validate_index(index)])


@api_function("GetStringTensorElement")
def _get_string(tensor: Tensor, capacity: int, index: int, out_address: int) -> None:
    write_bytes(out_address, bytes(tensor.strings[tensor.validate_index(index)]), capacity)


@api_function("FillStringTensor")
def _fill_strings(tensor: Tensor, texts: int, count: int) -> None:
    if count != len(tensor.strings):
        raise errors.InvalidArgument(f"received {count} strings for a tensor of {len(tensor.strings)}")
    tensor.strings[:] = [text or b"" for text in read_array(c_char_p, texts, count)]


@api_function("FillStringTensorElement")
def _fill_string(tensor: Tensor, text: bytes, index: int) -> None:
    tensor.strings[tensor.validate_index(index)] = text or b""


@api_function("GetResizedStringTensorElementBuffer", out_type=c_size_t)
def _resize_string_buffer(tensor: Tensor, index: int, length: int) -> int:
    buffer = np.zeros(length + 1, np.uint8)  # A std::string has space for a null terminator.
    tensor.strings[tensor.validate_index(index)] = buffer[:length]
    return address_of(buffer)
