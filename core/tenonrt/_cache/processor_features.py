"""The instruction set extensions that machine code may need, under their names in /proc/cpuinfo."""

from __future__ import annotations

import re

from tenonrt._support.platform import list_processor_features, require_stored_plan_support

_X86_64_V2 = frozenset("sse sse2 pni ssse3 sse4_1 sse4_2 popcnt cx16 lahf_lm".split())
_X86_64_V3 = _X86_64_V2.union("avx avx2 bmi1 bmi2 f16c fma abm movbe xsave".split())
_X86_64_V4 = _X86_64_V3.union("avx512f avx512bw avx512cd avx512dq avx512vl".split())
TARGET_FEATURES = {"x86-64-v2": _X86_64_V2, "x86-64-v3": _X86_64_V3, "x86-64-v4": _X86_64_V4}

_X86_EXTENSION = re.compile(r"s?sse|avx|amx|apx|fma|bmi|adx|gfni|v?aes|v?pclmul|sha|xop|tbm|3dnow")
"""Most other flags describe the kernel or the hypervisor, and differ between machines with one processor."""
_ARM_SYSTEM_FEATURES = frozenset("evtstrm cpuid dit ssbs paca pacg bti mte mte3 ecv".split())
"""These depend on the kernel's configuration, and no generated code needs them."""


def list_host_features() -> frozenset[str]:
    """Raises `OSError` on a system that stores no plans."""
    require_stored_plan_support()
    features = list_processor_features()
    if "asimd" in features:
        return features - _ARM_SYSTEM_FEATURES
    return frozenset(name for name in features if name in _X86_64_V4 or _X86_EXTENSION.match(name))
