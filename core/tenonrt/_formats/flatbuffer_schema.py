"""Decodes a FlatBuffer's tables into dicts. The flatbuffers library checks no offsets, so it is used only to encode."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt._shapes.limits import MAX_NESTING

_SCALAR_TYPE_NAMES = ("int8", "uint8", "int32", "uint32", "int64", "float32")
_MAX_DEPTH = 3 * MAX_NESTING + 10  # Each subgraph level nests a graph, a node and an attribute.
_STRING_SHARING_FACTOR = 64  # Strings are shared, so a read costs only this fraction of a string's size.


class FlatBufferField(NamedTuple):
    slot: int
    name: str
    type_name: str
    """The name of a scalar type, a struct, a string type or a table, or `union`."""
    repeated: bool


class FlatBufferSchema:
    """The tables of a FlatBuffers format."""

    string_types = ("text", "bytes")

    def __init__(
        self,
        table_specs: Mapping[str, str],
        struct_dtypes: Mapping[str, np.dtype[Any]] | None = None,
        union_members: Mapping[int, str] | None = None,
    ) -> None:
        """A table's spec lists `name:type` in slot order. `[type]` is a vector, and `-` is a slot that is skipped.

        `union_members` names the table in a `union` field, by the value of the field `kind` that comes before it.
        """
        self.tables = {name: _parse_fields(spec) for name, spec in table_specs.items()}
        self.scalar_dtypes = {name: np.dtype(name).newbyteorder("<") for name in _SCALAR_TYPE_NAMES}
        self.scalar_dtypes.update(struct_dtypes or {})
        self.union_members = union_members or {}

    def decode_root(self, stream: BinaryIO, table_name: str) -> dict[str, Any]:
        """Raises ValueError for any malformed input. A field that the file omits is missing from its dict."""
        return _Decoder(self, stream).read_root(table_name)


def _parse_fields(spec: str) -> list[FlatBufferField]:
    fields = []
    for slot, entry in enumerate(spec.split()):
        if entry != "-":
            name, type_name = entry.split(":")
            fields.append(FlatBufferField(slot, name, type_name.strip("[]"), repeated=type_name.startswith("[")))
    return fields


class _Decoder:
    """Reads one file within a budget of bytes.

    Tables and vectors never overlap, so their sizes cannot add up to more than the file's size. Enforcing that budget
    bounds the time and memory of decoding, even if many offsets point to the same data.
    """

    def __init__(self, schema: FlatBufferSchema, stream: BinaryIO) -> None:
        self._schema = schema
        self._stream = stream
        self._size = stream.seek(0, io.SEEK_END)
        self._remaining_budget = self._size
        self._vtables: dict[int, list[int]] = {}

    def read_root(self, table_name: str) -> dict[str, Any]:
        return self._read_table(self._follow_offset(0), table_name, 0)

    def _read_table(self, start: int, table_name: str, depth: int) -> dict[str, Any]:
        if depth > _MAX_DEPTH:
            raise ValueError(f"its tables nest over {_MAX_DEPTH} deep")
        self._consume_budget(4)
        vtable_offset = int.from_bytes(self._read_bytes(start, 4), "little", signed=True)
        vtable = self._read_vtable(start - vtable_offset)
        record: dict[str, Any] = {}
        for slot, name, type_name, repeated in self._schema.tables[table_name]:
            if slot >= len(vtable) or not vtable[slot]:
                continue
            if type_name == "union":
                if record.get("kind") not in self._schema.union_members:
                    raise ValueError(f"the type at byte {start} has an unknown kind")
                type_name = self._schema.union_members[record["kind"]]
            read = self._read_vector if repeated else self._read_element
            record[name] = read(start + vtable[slot], type_name, depth)
        return record

    def _read_vtable(self, start: int) -> list[int]:
        if start not in self._vtables:
            size = int.from_bytes(self._read_bytes(start, 2), "little")
            self._consume_budget(size)
            self._vtables[start] = np.frombuffer(self._read_bytes(start, size), "<u2")[2:].tolist()
        return self._vtables[start]

    def _read_element(self, position: int, type_name: str, depth: int) -> Any:
        if type_name in self._schema.scalar_dtypes:
            dtype = self._schema.scalar_dtypes[type_name]
            return np.frombuffer(self._read_bytes(position, dtype.itemsize), dtype).item()
        start = self._follow_offset(position)
        if type_name not in self._schema.string_types:
            return self._read_table(start, type_name, depth + 1)
        data = self._read_bytes(start + 4, self._read_uint32(start))
        self._consume_budget(len(data) // _STRING_SHARING_FACTOR)
        return data.decode() if type_name == "text" else data

    def _read_vector(self, position: int, type_name: str, depth: int) -> list[Any] | NDArray[Any]:
        start = self._follow_offset(position)
        count = self._read_uint32(start)
        dtype = self._schema.scalar_dtypes.get(type_name)
        size = count * (4 if dtype is None else dtype.itemsize)
        self._seek(start + 4, size)
        self._consume_budget(size)
        if dtype is None:
            return [
                self._read_element(element_position, type_name, depth)
                for element_position in range(start + 4, start + 4 + size, 4)
            ]
        array = np.empty(count, dtype)
        if self._stream.readinto(array.view(np.uint8)) != size:  # type: ignore[attr-defined]
            raise ValueError("it was truncated while being read")
        return array

    def _follow_offset(self, position: int) -> int:
        return position + self._read_uint32(position)

    def _read_uint32(self, position: int) -> int:
        return int.from_bytes(self._read_bytes(position, 4), "little")

    def _read_bytes(self, start: int, size: int) -> bytes:
        self._seek(start, size)
        return self._stream.read(size)

    def _seek(self, start: int, size: int) -> None:
        if not 0 <= start <= self._size - size:
            raise ValueError(f"it refers to {size} bytes at byte {start}, but has only {self._size}")
        self._stream.seek(start)

    def _consume_budget(self, size: int) -> None:
        self._remaining_budget -= size
        if self._remaining_budget < 0:
            raise ValueError("its tables overlap")
