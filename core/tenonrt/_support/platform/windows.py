"""Queries the processor on Windows, through `GetLogicalProcessorInformation`."""

from __future__ import annotations

import ctypes
import math
import platform
import struct
from collections.abc import Collection
from typing import NamedTuple

_RECORD = struct.Struct("<QI4xB3xII4x")  # SYSTEM_LOGICAL_PROCESSOR_INFORMATION, with a CACHE_DESCRIPTOR.
_RELATION_PROCESSOR_CORE = 0
_RELATION_CACHE = 2
_CACHE_INSTRUCTION = 1
_MAX_RECORD_COUNT = 1024  # A processor group has at most 64 CPUs, and a CPU has a few records.


class _Record(NamedTuple):
    cpu_mask: int
    relation: int
    cache_level: int
    cache_bytes: int
    cache_type: int


def read_processor_model() -> str:
    return platform.processor()


def read_processor_features() -> frozenset[str]:
    raise OSError("Windows does not list all the processor's features")


def read_cache_sizes() -> dict[int, int]:
    """The first core's share in bytes of its data caches, by level."""
    records = _read_records()
    core_masks = _list_core_masks(records)
    sizes = {}
    for record in records:
        if record.relation == _RELATION_CACHE and record.cpu_mask & 1 and record.cache_type != _CACHE_INSTRUCTION:
            core_count = len([mask for mask in core_masks if mask & record.cpu_mask])
            sizes[record.cache_level] = record.cache_bytes // max(core_count, 1)
    return sizes


def count_physical_cores(cpus: Collection[int]) -> int:
    """The records cover one processor group, so the other groups are taken to have as many threads per core."""
    core_masks = _list_core_masks(_read_records())
    group_cpu_count = sum(mask.bit_count() for mask in core_masks)
    return len(cpus) * len(core_masks) // max(group_cpu_count, 1)


def read_cpu_quota() -> float:
    return math.inf


def request_amx_permission() -> bool:
    return False


def _list_core_masks(records: Collection[_Record]) -> list[int]:
    return [record.cpu_mask for record in records if record.relation == _RELATION_PROCESSOR_CORE]


def _read_records() -> list[_Record]:
    contents = ctypes.create_string_buffer(_MAX_RECORD_COUNT * _RECORD.size)
    size = ctypes.c_uint32(len(contents))
    # 64-bit Windows has one calling convention, so `CDLL` serves for `WinDLL`.
    if not ctypes.CDLL("kernel32").GetLogicalProcessorInformation(contents, ctypes.pointer(size)):
        raise OSError("GetLogicalProcessorInformation failed")
    return list(map(_Record._make, _RECORD.iter_unpack(contents.raw[: size.value])))
