"""Encodes records, which are dicts or ONNX messages, as FlatBuffers tables."""

from __future__ import annotations

from typing import Any

import flatbuffers
import numpy as np

from tenonrt.plugin import CACHE_LINE, FlatBufferField
from tenonrt_ort_format.schema import SCHEMA, TYPE_KINDS


def encode(record: Any, table_name: str, identifier: bytes) -> memoryview:
    builder = flatbuffers.Builder()
    builder.Finish(_write_table(builder, record, table_name), identifier)
    return memoryview(builder.Bytes)[builder.Head() :]


def _write_table(builder: Any, record: Any, table_name: str) -> int:
    """Empty strings and vectors are written too, since onnxruntime treats many missing ones as corruption."""
    values = {field: _get_field_value(record, field) for field in SCHEMA.tables[table_name]}
    offsets = {}
    for field, value in values.items():
        if value is None:
            continue
        type_name = TYPE_KINDS[record["kind"]] if field.type_name == "union" else field.type_name
        if field.repeated:
            offsets[field] = _write_vector(builder, value, type_name)
        elif type_name not in SCHEMA.scalar_dtypes:
            offsets[field] = _write_element(builder, value, type_name)
    builder.StartObject(SCHEMA.tables[table_name][-1].slot + 1)
    for field, value in values.items():
        if field in offsets:
            builder.PrependUOffsetTRelativeSlot(field.slot, offsets[field], 0)
        elif value is not None:
            getattr(builder, f"Prepend{field.type_name.capitalize()}Slot")(field.slot, value, None)
    return builder.EndObject()


def _get_field_value(record: Any, field: FlatBufferField) -> Any:
    return record.get(field.name) if isinstance(record, dict) else getattr(record, field.name)


def _write_vector(builder: Any, elements: Any, type_name: str) -> int:
    if type_name in SCHEMA.scalar_dtypes:
        dtype = SCHEMA.scalar_dtypes[type_name]
        data = elements if isinstance(elements, bytes) else np.array(list(elements), dtype).tobytes()
        alignment = CACHE_LINE if type_name == "uint8" and len(data) >= CACHE_LINE else 8
        builder.StartVector(dtype.itemsize, len(elements), alignment)
        builder.head -= len(data)
        builder.Bytes[builder.head : builder.head + len(data)] = data
        return builder.EndVector()
    offsets = [_write_element(builder, element, type_name) for element in elements]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def _write_element(builder: Any, value: Any, type_name: str) -> int:
    if type_name in SCHEMA.string_types:
        return builder.CreateSharedString(value)
    return _write_table(builder, value, type_name)
