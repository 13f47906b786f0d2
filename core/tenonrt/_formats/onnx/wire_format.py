"""Parses protobuf's wire format to extract large tensors, of which the protobuf library would hold two more copies."""

from __future__ import annotations

import io
from functools import lru_cache
from typing import BinaryIO

from tenonrt._formats.onnx.byte_ranges import ByteRange, read_byte_ranges

# The field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data, indexed by message depth.
_RAW_DATA_PATH = (7, 5, 9)
_GRAPH_DEPTH = 1
_TENSOR_DEPTH = 2

_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZE_BY_WIRE_TYPE = {1: 8, 5: 4}


class ModelSplitter:
    """Splits a serialized model into the raw data of the main graph's initializers, and the rest."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._initializer_count = 0
        self._raw_data_ranges: dict[int, ByteRange] = {}
        end = stream.seek(0, io.SEEK_END)
        stream.seek(0)
        self.stripped_model = self._strip_message(end, 0)
        """The serialized model, with those `raw_data` fields empty."""
        arrays = read_byte_ranges(stream, list(self._raw_data_ranges.values()))
        self.raw_data = dict(zip(self._raw_data_ranges, arrays))
        """The bytes of each initializer that has `raw_data`, by its index."""

    def _strip_message(self, end: int, depth: int) -> bytes:
        stream = self._stream
        chunks = []
        while stream.tell() < end:
            tag = self._read_varint()
            field_number = tag >> 3
            wire_type = tag & 7
            chunks.append(_encode_varint(tag))
            if wire_type == _VARINT:
                chunks.append(_encode_varint(self._read_varint()))
                continue
            if wire_type != _LENGTH_DELIMITED and wire_type not in _FIXED_SIZE_BY_WIRE_TYPE:
                raise ValueError(f"byte {stream.tell() - 1} starts no field")
            size = _FIXED_SIZE_BY_WIRE_TYPE.get(wire_type) or self._read_varint()
            if size > end - stream.tell():
                raise ValueError(
                    f"it is truncated: {size} bytes should follow byte {stream.tell()}, but it ends at {end}"
                )
            if wire_type != _LENGTH_DELIMITED:
                chunks.append(stream.read(size))
                continue
            payload = self._strip_field(size, depth) if field_number == _RAW_DATA_PATH[depth] else stream.read(size)
            chunks += [_encode_varint(len(payload)), payload]
        if stream.tell() > end:
            raise ValueError(f"a field runs past byte {end}, where its message ends")
        return b"".join(chunks)

    def _strip_field(self, size: int, depth: int) -> bytes:
        """Returns the payload of a field on `_RAW_DATA_PATH`, without the raw data in it."""
        if depth == _TENSOR_DEPTH:
            self._raw_data_ranges[self._initializer_count - 1] = ByteRange(self._stream.tell(), size)
            self._stream.seek(size, io.SEEK_CUR)
            return b""
        if depth == _GRAPH_DEPTH:
            self._initializer_count += 1
        return self._strip_message(self._stream.tell() + size, depth + 1)

    def _read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._stream.read(1)
            if not byte:
                raise ValueError("it is truncated in the middle of a varint")
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise ValueError(f"the varint at byte {self._stream.tell()} is longer than 10 bytes")


@lru_cache(1024)
def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
