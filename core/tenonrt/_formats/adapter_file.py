"""Reads and writes onnxruntime's `.onnx_adapter` files.

The file is a FlatBuffer. Its root table has three int32 versions and a vector of parameters, each of which is a table
with a name, int64 dims, an ONNX element type and little-endian bytes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt._formats.flatbuffer_schema import FlatBufferSchema
from tenonrt._shapes.element_types import get_dtype, get_type_code
from tenonrt._support.atomic_write import replacing
from tenonrt.errors import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile

FORMAT_VERSION = 1
_FILE_IDENTIFIER = b"TORT"
_SCHEMA = FlatBufferSchema(
    {
        "Header": "format_version:int32",  # The part of the root table that every format version has.
        "Adapter": "format_version:int32 adapter_version:int32 model_version:int32 parameters:[Parameter]",
        "Parameter": "name:text dims:[int64] element_type:int32 raw_data:[uint8]",
    }
)
_FORMAT_VERSION_SLOT, _ADAPTER_VERSION_SLOT, _MODEL_VERSION_SLOT, _PARAMETERS_SLOT = range(4)
_NAME_SLOT, _DIMS_SLOT, _ELEMENT_TYPE_SLOT, _DATA_SLOT = range(4)
_SLOT_COUNT = 4
_ELEMENT_TYPES = frozenset(range(1, 21)) - {8}
"""ONNX's codes from FLOAT to FLOAT8E5M2FNUZ, without STRING."""
_DATA_ALIGNMENT = 8
_MAX_RANK = 64  # NumPy's limit.
_MAX_FILE_BYTES = (1 << 31) - 1  # Offsets to vtables are int32.
_MAX_TABLE_OVERHEAD_BYTES = 96  # A table, its vtable, its vectors' lengths and their padding.


class AdapterFile(NamedTuple):
    adapter_version: int
    model_version: int
    parameters: Mapping[str, NDArray[Any]]


def read_adapter_file(path: Path) -> AdapterFile:
    try:
        with path.open("rb") as stream:
            return _decode_adapter(stream, path)
    except OSError as error:
        raise NoSuchFile(f"The adapter file {str(path)!r} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise InvalidProtobuf(f"The adapter file {str(path)!r} is truncated or corrupt: {error}.") from None


def _decode_adapter(stream: BinaryIO, path: Path) -> AdapterFile:
    if stream.read(8)[4:] != _FILE_IDENTIFIER:
        raise InvalidProtobuf(f"{str(path)!r} is not an adapter file: it lacks the identifier {_FILE_IDENTIFIER!r}.")
    format_version = _SCHEMA.decode_root(stream, "Header").get("format_version", 0)
    if format_version != FORMAT_VERSION:
        raise InvalidProtobuf(
            f"The adapter file {str(path)!r} has format version {format_version}, "
            f"but only version {FORMAT_VERSION} is supported."
        )
    root = _SCHEMA.decode_root(stream, "Adapter")
    parameters = {}
    for table in _get_required_field(root, "parameters"):
        name = _get_required_field(table, "name")
        if name in parameters:
            raise ValueError(f"it has two parameters named {name!r}")
        dims = _get_required_field(table, "dims")
        raw_data = _get_required_field(table, "raw_data")
        parameters[name] = _decode_tensor(name, dims, table.get("element_type", 0), raw_data)
    return AdapterFile(root.get("adapter_version", 0), root.get("model_version", 0), parameters)


def _get_required_field(table: Mapping[str, Any], field_name: str) -> Any:
    if field_name not in table:
        raise ValueError(f"a table lacks the field {field_name!r}")
    return table[field_name]


def _decode_tensor(name: str, dims: NDArray[Any], element_type: int, raw_data: NDArray[np.uint8]) -> NDArray[Any]:
    if element_type not in _ELEMENT_TYPES:
        raise ValueError(f"the parameter {name!r} has the invalid element type {element_type}")
    if dims.size > _MAX_RANK:
        raise ValueError(f"the parameter {name!r} has rank {dims.size}")
    dtype = get_dtype(element_type)
    shape = dims.tolist()
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != raw_data.size:
        raise ValueError(f"the parameter {name!r} is {dtype}{shape}, but has {raw_data.size} bytes")
    return raw_data.view(dtype).reshape(shape)


def write_adapter_file(path: Path, adapter: AdapterFile) -> None:
    """Replaces `path` atomically."""
    contents = _encode_adapter(adapter)
    try:
        with replacing(path) as stream:
            stream.write(contents)
    except OSError as error:
        raise Fail(f"The adapter file {str(path)!r} cannot be written: {error.strerror}.") from None


def _encode_adapter(adapter: AdapterFile) -> memoryview:
    import flatbuffers  # Only writing needs it.

    max_size = _MAX_TABLE_OVERHEAD_BYTES
    for name, array in adapter.parameters.items():
        max_size += _MAX_TABLE_OVERHEAD_BYTES + len(name.encode()) + 8 * array.ndim + array.nbytes
    if max_size > _MAX_FILE_BYTES:
        raise InvalidArgument(f"The parameters need {max_size} bytes, but an adapter file holds {_MAX_FILE_BYTES}.")
    builder = flatbuffers.Builder(max_size)
    tables = [_encode_parameter(builder, name, array) for name, array in adapter.parameters.items()]
    builder.StartVector(4, len(tables), 4)
    for table in reversed(tables):
        builder.PrependUOffsetTRelative(table)
    parameters_offset = builder.EndVector()
    builder.StartObject(_SLOT_COUNT)
    builder.PrependUOffsetTRelativeSlot(_PARAMETERS_SLOT, parameters_offset, 0)
    builder.PrependInt32Slot(_MODEL_VERSION_SLOT, adapter.model_version, 0)
    builder.PrependInt32Slot(_ADAPTER_VERSION_SLOT, adapter.adapter_version, 0)
    builder.PrependInt32Slot(_FORMAT_VERSION_SLOT, FORMAT_VERSION, 0)
    builder.Finish(builder.EndObject(), _FILE_IDENTIFIER)
    return memoryview(builder.Bytes)[builder.Head() :]


def _encode_parameter(builder: Any, name: str, array: NDArray[Any]) -> int:
    element_type = get_type_code(array.dtype)
    if element_type not in _ELEMENT_TYPES:
        raise InvalidArgument(
            f"The parameter {name!r} is of type {array.dtype.name.upper()}, which an adapter file cannot hold."
        )
    name_offset = builder.CreateString(name)
    dims_offset = builder.CreateNumpyVector(np.array(array.shape, np.int64))
    builder.Prep(_DATA_ALIGNMENT, array.nbytes)
    data_offset = builder.CreateByteVector(array.tobytes())
    builder.StartObject(_SLOT_COUNT)
    builder.PrependUOffsetTRelativeSlot(_DATA_SLOT, data_offset, 0)
    builder.PrependInt32Slot(_ELEMENT_TYPE_SLOT, element_type, 0)
    builder.PrependUOffsetTRelativeSlot(_DIMS_SLOT, dims_offset, 0)
    builder.PrependUOffsetTRelativeSlot(_NAME_SLOT, name_offset, 0)
    return builder.EndObject()
