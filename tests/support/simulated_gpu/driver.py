"""A fake of the CUDA driver API subset in use."""

import ctypes
from enum import IntEnum
from types import SimpleNamespace

from tenonrt_cuda.codegen.writer import BLOCK_SIZE

CUlaunchAttributeID = IntEnum("CUlaunchAttributeID", {"CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION": 6})


class CUlaunchAttribute:
    def __init__(self):
        self.value = SimpleNamespace()


class CUlaunchConfig:
    pass


def cuLaunchKernelEx(config, f, kernelParams, extra):
    arguments, types = kernelParams
    assert types == (ctypes.c_int64,) * len(arguments) and config.numAttrs == len(config.attrs)
    assert (config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimY, config.blockDimZ) == (
        1,
        1,
        BLOCK_SIZE,
        1,
        1,
    )
    f.launch(config.gridDimX, arguments, config.hStream)
    return (0,)
