"""Queries the processor on macOS, through `sysctlbyname`."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Collection

_MAX_VALUE_BYTES = 256
# The name in Linux's /proc/cpuinfo of each key of `hw.optional.arm`.
_ARM_FEATURE_NAMES = {
    "FEAT_LSE": "atomics",
    "FEAT_FP16": "asimdhp",
    "FEAT_RDM": "asimdrdm",
    "FEAT_DotProd": "asimddp",
    "FEAT_FHM": "asimdfhm",
    "FEAT_I8MM": "i8mm",
    "FEAT_BF16": "bf16",
}


def read_processor_model() -> str:
    return _read_sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")


def read_processor_features() -> frozenset[str]:
    if not _read_integer("hw.optional.arm64"):
        raise OSError("the processor's features are listed only on Apple Silicon")
    optional_names = [name for key, name in _ARM_FEATURE_NAMES.items() if _read_integer(f"hw.optional.arm.{key}")]
    return frozenset(["fp", "asimd", *optional_names])


def read_cache_sizes() -> dict[int, int]:
    """A performance core's share in bytes of its data caches, by level."""
    prefix = "hw.perflevel0" if _read_integer("hw.nperflevels") else "hw"
    cores_per_l2 = max(_read_integer(f"{prefix}.cpusperl2"), 1)
    return {1: _read_integer(f"{prefix}.l1dcachesize"), 2: _read_integer(f"{prefix}.l2cachesize") // cores_per_l2}


def count_physical_cores(cpus: Collection[int]) -> int:
    """macOS has no affinity masks, so `cpus` are all the CPUs."""
    return _read_integer("hw.physicalcpu") or len(cpus)


def read_cpu_quota() -> float:
    return math.inf


def request_amx_permission() -> bool:
    return False


def _read_integer(name: str) -> int:
    """Returns 0 if this release of macOS lacks `name`."""
    return int.from_bytes(_read_sysctl(name), "little")


def _read_sysctl(name: str) -> bytes:
    """Returns no bytes if this release of macOS lacks `name`."""
    value = ctypes.create_string_buffer(_MAX_VALUE_BYTES)
    size = ctypes.c_size_t(_MAX_VALUE_BYTES)
    status = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return value.raw[: size.value] if status == 0 else b""
