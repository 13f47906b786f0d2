"""This process's resident memory, on Linux."""

import os
from pathlib import Path

MIB = 1 << 20


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure_memory_growth(step, count):
    """Measures over the last three quarters of the steps. The first quarter fills the bounded caches."""
    for index in range(count):
        if index == count // 4:
            baseline = get_resident_bytes()
        step(index)
    return get_resident_bytes() - baseline
