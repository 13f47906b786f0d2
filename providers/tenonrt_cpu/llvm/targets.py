"""The x86-64 levels that a compiled model may target in place of the host."""

from __future__ import annotations

from functools import cache

from tenonrt.plugin import InvalidArgument
from tenonrt_cpu.llvm.machine import TargetMachine, get_host_machine

_X86_64_V2 = "sse sse2 sse3 ssse3 sse4.1 sse4.2 popcnt cx16 sahf".split()
_X86_64_V3 = [*_X86_64_V2, *"avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave".split()]
_X86_64_V4 = [*_X86_64_V3, *"avx512f avx512bw avx512cd avx512dq avx512vl".split()]
_TARGET_FEATURES = {"x86-64-v2": _X86_64_V2, "x86-64-v3": _X86_64_V3, "x86-64-v4": _X86_64_V4}


@cache
def get_target_machine(target: str) -> TargetMachine:
    """`target` is an x86-64 level, or empty for the host. The host must be able to run it."""
    host = get_host_machine()
    if not target:
        return host
    if target not in _TARGET_FEATURES:
        raise InvalidArgument(f"The target must be one of {list(_TARGET_FEATURES)}, not {target!r}.")
    features = _TARGET_FEATURES[target]
    missing_features = [feature for feature in features if feature not in host.enabled_features]
    if missing_features:
        raise InvalidArgument(
            f"The target {target!r} needs {', '.join(missing_features)}, which this processor lacks. "
            "Compile on a machine that can run the target."
        )
    return TargetMachine(host.triple, target, ",".join(f"+{feature}" for feature in features))
