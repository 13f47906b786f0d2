"""Queries the processor on Linux, through procfs, sysfs, cgroups and the auxiliary vector.

A warm load imports this module, so it avoids `pathlib` and `re`.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import os
from collections.abc import Collection
from contextlib import suppress
from functools import cache

_CPU_INFO_FILE = "/proc/cpuinfo"
_CPU_DIRECTORY = "/sys/devices/system/cpu"
_CGROUP_DIRECTORY = "/sys/fs/cgroup"
_CGROUP_MEMBERSHIP_FILE = "/proc/self/cgroup"

_MODEL_FIELDS = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])  # For cgroup v2 and v1.

_AT_HWCAP = 16
_AT_HWCAP2 = 26
# In the order of their bits in <asm/hwcap.h>.
_ARM_FEATURE_NAMES = {
    _AT_HWCAP: """fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm jscvt fcma lrcpc dcpop
        sha3 sm3 sm4 asimddp sha512 sve asimdfhm dit uscat ilrcpc flagm ssbs sb paca pacg""",
    _AT_HWCAP2: """dcpodp sve2 sveaes svepmull svebitperm svesha3 svesm4 flagm2 frint svei8mm svef32mm svef64mm svebf16
        i8mm bf16 dgh rng bti mte ecv afp rpres mte3 sme""",
}

_SYS_ARCH_PRCTL = 158
_ARCH_REQ_XCOMP_PERM = 0x1023
_XFEATURE_XTILEDATA = 18


def read_processor_model() -> str:
    fields = _read_cpu_info()
    return " ".join(fields[name] for name in _MODEL_FIELDS if name in fields)


def read_processor_features() -> frozenset[str]:
    """Arm's come from the auxiliary vector, since under an emulator /proc/cpuinfo may describe the host."""
    if os.uname().machine == "aarch64":
        return frozenset(
            name
            for key, names in _ARM_FEATURE_NAMES.items()
            for bit, name in enumerate(names.split())
            if _read_auxiliary_value(key) >> bit & 1
        )
    flags = _read_cpu_info().get("flags")
    if not flags:
        raise OSError(f"{_CPU_INFO_FILE} lists no features")
    return frozenset(flags.split())


def read_cache_sizes() -> dict[int, int]:
    """The first core's share in bytes of its data caches, by level."""
    sizes: dict[int, int] = {}
    threads_per_core = len(_read_sibling_cpus(0))
    for index in itertools.count():
        directory = f"{_CPU_DIRECTORY}/cpu0/cache/index{index}"
        if _read_text(f"{directory}/type") != "Instruction":
            level = int(_read_text(f"{directory}/level"))
            byte_count = int(_read_text(f"{directory}/size").removesuffix("K")) << 10
            core_count = len(_read_cpu_list(f"{directory}/shared_cpu_list")) // threads_per_core
            sizes[level] = byte_count // max(core_count, 1)
            if level >= 2:
                break
    return sizes


def count_physical_cores(cpus: Collection[int]) -> int:
    """The cores that have at least one of the logical `cpus`."""
    return len({min(_read_sibling_cpus(cpu)) for cpu in cpus})


def read_cpu_quota() -> float:
    """The lowest quota of the process's cgroups, in CPUs."""
    return min(map(_read_quota, _find_cgroup_directories()))


def request_amx_permission() -> bool:
    """Linux kills a process that uses the tile registers without this request. A small `sigaltstack` makes it fail."""
    system = os.uname()
    if (system.sysname, system.machine) != ("Linux", "x86_64"):
        return False
    arguments = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)


@cache
def _read_cpu_info() -> dict[str, str]:
    """The fields of the first CPU. The kernel generates the others only if they are read."""
    fields = {}
    with open(_CPU_INFO_FILE) as stream:
        for line in itertools.takewhile(str.strip, stream):
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    return fields


@cache
def _read_auxiliary_value(key: int) -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(getauxval(key))


def _read_text(path: str) -> str:
    with open(path, "rb", buffering=0) as stream:
        return os.fsdecode(stream.read()).strip()


def _read_sibling_cpus(cpu: int) -> list[int]:
    """The logical CPUs of the core of `cpu`."""
    return _read_cpu_list(f"{_CPU_DIRECTORY}/cpu{cpu}/topology/thread_siblings_list")


def _read_cpu_list(path: str) -> list[int]:
    """Parses a list such as `0-3,8`."""
    cpus: list[int] = []
    for item in _read_text(path).split(","):
        first, _, last = item.partition("-")
        cpus.extend(range(int(first), int(last or first) + 1))
    return cpus


def _find_cgroup_directories() -> set[str]:
    """The directories of the process's CPU cgroups and of all their ancestors."""
    directories = {_CGROUP_DIRECTORY, f"{_CGROUP_DIRECTORY}/cpu"}
    with suppress(OSError):
        for line in _read_text(_CGROUP_MEMBERSHIP_FILE).splitlines():
            controllers, _, group = line.partition(":")[2].partition(":/")
            if controllers and "cpu" not in controllers.split(","):
                continue
            # cgroup v2 lists no controllers. v1 is mounted under their names.
            mounts = [controllers, "cpu"] if controllers else [""]
            names = group.split("/")
            levels = [names[:depth] for depth in range(len(names) + 1)]
            directories.update(os.path.join(_CGROUP_DIRECTORY, mount, *level) for mount in mounts for level in levels)
    return set(map(os.path.normpath, directories))


def _read_quota(directory: str) -> float:
    """In CPUs."""
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # A quota of "max" raises ValueError, and means no limit.
            quota, period = map(int, " ".join(_read_text(f"{directory}/{name}") for name in names).split())
            return quota / period if quota > 0 else math.inf
    return math.inf
