"""Bindings to NVRTC, which needs no GPU. CuPy's wrapper is not used, because it flushes denormals to zero."""

from __future__ import annotations

import hashlib
from typing import Any

from cuda.bindings import nvrtc

from tenonrt.errors import CompileError, EPFail
from tenonrt_loops.disk_cache import load_or_build

# Implicit FMA contraction changes rounding, which could move a sampling coordinate across a pixel boundary.
_OPTIONS = ("--std=c++17", "--fmad=false", "--disable-warnings")


def get_version() -> tuple[int, int]:
    major, minor = _call_checked(nvrtc.nvrtcVersion)
    return major, minor


def compute_cache_key(source: str, architecture: int) -> str:
    return hashlib.sha256(f"NVRTC {get_version()} {_get_options(architecture)}\n{source}".encode()).hexdigest()


def compile_cubin(source: str, architecture: int) -> bytes:
    """Returns a cubin for the compute capability `architecture`, such as 90. The result is cached on disk."""
    options = _get_options(architecture)
    key = compute_cache_key(source, architecture)
    return load_or_build(key, lambda: _compile_program(source, options, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))


def compile_ptx(source: str, architecture: int) -> str:
    """Returns the PTX from which `compile_cubin` assembles its result."""
    ptx = _compile_program(source, _get_options(architecture), nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    return ptx.rstrip(b"\0").decode()


def _get_options(architecture: int) -> tuple[str, ...]:
    return (*_OPTIONS, f"--gpu-architecture=sm_{architecture}")


def _compile_program(source: str, options: tuple[str, ...], get_output_size: Any, get_output: Any) -> bytes:
    (program,) = _call_checked(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            log = _read_output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            raise CompileError(f"NVRTC could not compile a CUDA kernel: {log[:-1].decode()}")
        return _read_output(get_output_size, get_output, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read_output(get_size: Any, get_data: Any, program: Any) -> bytes:
    result = bytearray(*_call_checked(get_size, program))
    _call_checked(get_data, program, result)
    return bytes(result)


def _call_checked(function: Any, *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status:
        raise EPFail(f"CUDA's {function.__name__} failed with {status.name}.")
    return results
