"""The container of a compiled model. Users keep these files, so every later release must read each version.

Version 1, little-endian:

    prefix      the magic (8 bytes), the version (u32), the manifest's size (u32), and a CRC-32 of all that precedes
                this field followed by the manifest (u32)
    manifest    UTF-8 JSON: {"sections": {name: {"offset", "size", "crc32"}}, "environment": {...}}
    sections    each `offset` counts from the first multiple of 4,096 after the manifest, and the last ends the file

The section "model" is an ONNX model, and "weights" is its data file of that name. "plans" and the manifest's
"environment" are private to the release that wrote them. This module imports no onnx, and unpickles nothing.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Buffer, Mapping
from typing import Any, BinaryIO

from tenonrt._support.platform import map_file
from tenonrt.errors import InvalidProtobuf

MAGIC = b"\x89TENON\r\n"
MODEL_SECTION = "model"
WEIGHTS_SECTION = "weights"
PLANS_SECTION = "plans"
_VERSION = 1
_FIELDS = struct.Struct("<8sII")
_CHECKSUM = struct.Struct("<I")
_PREFIX_SIZE = _FIELDS.size + _CHECKSUM.size
_ALIGNMENT = 4096


def write_container(stream: BinaryIO, sections: Mapping[str, memoryview], environment: Mapping[str, Any]) -> None:
    table = {}
    end = 0
    for name, data in sections.items():
        offset = _align(end)
        table[name] = {"offset": offset, "size": data.nbytes, "crc32": zlib.crc32(data)}
        end = offset + data.nbytes
    manifest = json.dumps({"sections": table, "environment": environment}).encode()
    fields = _FIELDS.pack(MAGIC, _VERSION, len(manifest))
    position = stream.write(fields + _CHECKSUM.pack(zlib.crc32(fields + manifest)) + manifest)
    for data in sections.values():
        position += stream.write(bytes(_align(position) - position))
        position += stream.write(data)


class Container:
    """Validates the prefix, the manifest and the size. A section's checksum is verified when it is read."""

    def __init__(self, contents: Buffer, description: str) -> None:
        """`description` names the file in errors."""
        self.contents = memoryview(contents)
        self.description = description
        manifest_end = self._validate_prefix()
        self._sections_start = _align(manifest_end)
        try:
            manifest = json.loads(bytes(self.contents[_PREFIX_SIZE:manifest_end]))
            self.environment: Any = manifest["environment"]
            self._sections = {
                name: (int(section["offset"]), int(section["size"]), section["crc32"])
                for name, section in manifest["sections"].items()
            }
            expected_size = self._sections_start + max(offset + size for offset, size, _ in self._sections.values())
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
            raise self.make_damage_error(f"its manifest is invalid ({type(error).__name__}: {error})") from None
        if len(self.contents) != expected_size:
            raise self.make_damage_error(f"it has {len(self.contents)} bytes, but must have {expected_size}")

    @classmethod
    def from_file(cls, stream: BinaryIO, description: str) -> Container:
        """Maps the file. The mapping outlives `stream`."""
        size = os.fstat(stream.fileno()).st_size
        return cls(map_file(stream.fileno(), size) if size else b"", description)

    def read_section(self, name: str) -> memoryview:
        data = self.get_unverified_section(name)
        if zlib.crc32(data) != self._sections[name][2]:
            raise self.make_damage_error(f"its section {name!r} fails its checksum")
        return data

    def get_unverified_section(self, name: str) -> memoryview:
        """For a section that has checksums of its own, and of which a process uses only a part."""
        if name not in self._sections:
            raise self.make_damage_error(f"it has no section {name!r}")
        offset, size, _ = self._sections[name]
        start = self._sections_start + offset
        return self.contents[start : start + size]

    def make_damage_error(self, cause: str) -> InvalidProtobuf:
        return InvalidProtobuf(
            f"The compiled model in {self.description} is damaged: {cause}. Copy or compile it again."
        )

    def _validate_prefix(self) -> int:
        """Returns the offset at which the manifest ends."""
        contents = self.contents
        if not MAGIC.startswith(bytes(contents[: len(MAGIC)])):
            raise InvalidProtobuf(
                f"Expected a compiled model in {self.description}, but it does not start with {MAGIC!r}. "
                "Create one with `tenonrt compile`."
            )
        if len(contents) < _PREFIX_SIZE:
            raise self.make_damage_error(f"it has only {len(contents)} bytes")
        _, version, manifest_size = _FIELDS.unpack_from(contents)
        manifest_end = _PREFIX_SIZE + manifest_size
        checksum = zlib.crc32(contents[_PREFIX_SIZE:manifest_end], zlib.crc32(contents[: _FIELDS.size]))
        if (checksum,) != _CHECKSUM.unpack_from(contents, _FIELDS.size):
            raise self.make_damage_error("its manifest fails its checksum")
        if version != _VERSION:
            raise InvalidProtobuf(
                f"The compiled model in {self.description} has the format version {version}, but this release reads "
                f"only version {_VERSION}. Upgrade tenonrt."
            )
        return manifest_end


def _align(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
