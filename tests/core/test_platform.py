"""The processor queries of each operating system, on simulated files and libraries."""

import ctypes
import os
import re
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tenonrt._support import platform
from tenonrt._support.platform import CacheSizes, linux, macos, windows

ROOT = Path(__file__).parents[2]
KIB = 1 << 10


@pytest.fixture
def select_system(monkeypatch):
    """Returns a function that selects an operating system's module. The process has 16 CPUs."""
    cached_functions = [platform.describe_processor, platform.list_processor_features, platform.get_cache_sizes]

    def select(module):
        monkeypatch.setattr(platform, "_system", module)
        for function in cached_functions:
            function.cache_clear()

    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16), raising=False)
    yield select
    select(platform._system)


@pytest.fixture
def write_files(select_system, tmp_path, monkeypatch):
    """Returns a function that writes files into one directory, which stands for both sysfs and the cgroups."""
    monkeypatch.setattr(linux, "_CPU_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(linux, "_CGROUP_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(linux, "_CGROUP_MEMBERSHIP_FILE", str(tmp_path / "membership"))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        select_system(linux)

    return write


def describe_caches(siblings, l1_size, l2_size, l2_cpus):
    files = {"cpu0/topology/thread_siblings_list": siblings}
    caches = [(1, "Data", l1_size, siblings), (1, "Instruction", "1K", siblings), (2, "Unified", l2_size, l2_cpus)]
    for index, values in enumerate(caches):
        for name, value in zip(["level", "type", "size", "shared_cpu_list"], values):
            files[f"cpu0/cache/index{index}/{name}"] = value
    return files


@pytest.mark.parametrize(
    ("files", "expected_count"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 3),
        ({"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu,cpuacct/box/cpu.cfs_quota_us": "400000", "cpu,cpuacct/box/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/other/cpu.cfs_quota_us": "50000", "cpu/other/cpu.cfs_period_us": "100000"}, 16),
        ({"cpu.max": "6400000 100000"}, 16),
        ({"cpu.max": "", "membership": "nonsense"}, 16),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_a_cgroup_quota_limits_the_core_count(write_files, files, expected_count):
    write_files({"membership": "5:memory:/other\n4:cpu,cpuacct:/box\n0::/pod/app", **files})
    assert platform.count_usable_cpus() == platform.count_usable_cores() == expected_count


@pytest.mark.parametrize(
    ("allowed_cpus", "quota", "expected_cpu_count", "expected_core_count"),
    [(range(16), "max", 16, 8), (range(8), "max", 8, 8), ([0, 8, 9], "max", 3, 2), (range(16), "3", 3, 3)],
)
def test_the_hardware_threads_of_a_core_count_once(
    write_files, monkeypatch, allowed_cpus, quota, expected_cpu_count, expected_core_count
):
    write_files({f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    write_files({"cpu.max": f"{quota} 1"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: allowed_cpus)
    assert platform.count_usable_cpus() == expected_cpu_count
    assert platform.count_usable_cores() == expected_core_count


@pytest.mark.parametrize(
    ("files", "expected_sizes"),
    [
        (describe_caches("0,8", "32K", "512K", "0,8"), CacheSizes(32 * KIB, 512 * KIB)),
        (describe_caches("0", "32K", "4096K", "0-3"), CacheSizes(32 * KIB, 1024 * KIB)),
        (describe_caches("0", "0K", "0K", "0"), None),
        (describe_caches("0", "", "", ""), None),
        ({}, None),
    ],
    ids=["private", "shared-l2", "zero", "empty", "absent"],
)
def test_linux_cache_sizes(write_files, files, expected_sizes):
    write_files(files)
    assert platform.get_cache_sizes() == expected_sizes


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc/cpuinfo.")
def test_the_processor_description_depends_on_the_cache_sizes(write_files):
    write_files(describe_caches("0", "32K", "512K", "0"))
    description = platform.describe_processor()
    write_files(describe_caches("0", "32K", "1024K", "0"))
    assert platform.describe_processor() != description


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "expected_features"),
    [(0x8FB, 0, set()), (0x119FFB, 0, {"asimddp"}), (0xECFFFFFB, 0x7F877FFF, {"asimddp", "i8mm", "bf16"})],
    ids=["cortex-a53", "neoverse-n1", "max"],
)
def test_linux_arm_features(monkeypatch, hwcap, hwcap2, expected_features):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(machine="aarch64"))
    monkeypatch.setattr(linux, "_read_auxiliary_value", {16: hwcap, 26: hwcap2}.__getitem__)
    assert linux.read_processor_features() & {"asimd", "asimddp", "i8mm", "bf16"} == {"asimd", *expected_features}


def test_apple_silicon(select_system, monkeypatch):
    values = {
        b"machdep.cpu.brand_string": b"Apple M1\0",
        b"hw.optional.arm64": struct.pack("<i", 1),
        b"hw.optional.arm.FEAT_DotProd": struct.pack("<i", 1),
        b"hw.optional.arm.FEAT_I8MM": struct.pack("<i", 0),
        b"hw.physicalcpu": struct.pack("<i", 8),
        b"hw.nperflevels": struct.pack("<i", 2),
        b"hw.perflevel0.cpusperl2": struct.pack("<i", 4),
        b"hw.perflevel0.l1dcachesize": struct.pack("<q", 128 * KIB),
        b"hw.perflevel0.l2cachesize": struct.pack("<q", 12288 * KIB),
    }

    def sysctlbyname(name, value, size, new_value, new_size):
        if name not in values:
            return -1
        value.raw = values[name]
        size[0] = len(values[name])
        return 0

    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(sysctlbyname=sysctlbyname))
    select_system(macos)
    assert platform.list_processor_features() == {"fp", "asimd", "asimddp"}
    assert platform.get_cache_sizes() == CacheSizes(128 * KIB, 3072 * KIB)
    assert platform.count_usable_cores() == 8
    assert macos.read_processor_model() == "Apple M1"
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(OSError, match="only on Linux"):
        platform.describe_processor()


def test_windows(select_system, monkeypatch):
    records = b""
    for core in range(8):
        cpu_mask = 0b11 << 2 * core
        records += struct.pack("<QQ16x", cpu_mask, 0)
        for level, size, cache_type in [(1, 48 * KIB, 2), (1, 32 * KIB, 1), (2, 1280 * KIB, 0)]:
            records += struct.pack("<QQBBHII4x", cpu_mask, 2, level, 8, 64, size, cache_type)

    def get_information(contents, size):
        contents.raw = records
        size[0] = len(records)
        return 1

    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(GetLogicalProcessorInformation=get_information))
    select_system(windows)
    assert platform.get_cache_sizes() == CacheSizes(48 * KIB, 1280 * KIB)
    assert platform.count_usable_cores() == 8
    with pytest.raises(OSError, match="features"):
        platform.list_processor_features()


def test_no_other_module_depends_on_the_operating_system():
    pattern = re.compile(r"""CDLL\(None|["']/(proc|sys)/|os\.(sched_|geteuid|register_at_fork|uname)|mmap\.[A-Z]+_""")
    paths = [path for name in ("core", "custom_ops", "plugins", "providers") for path in ROOT.glob(f"{name}/**/*.py")]
    assert [path for path in paths if path.parent.name != "platform" and pattern.search(path.read_text())] == []
