"""The names of onnxruntime's extension module. Each class is the public one, so no value needs unwrapping."""

from __future__ import annotations

from types import SimpleNamespace

import tenonrt
from tenonrt._api.operator_schemas import OpSchema
from tenonrt.errors import Error
from tenonrt_compat.unsupported_api import create_module_getattr
from tenonrt_compat.weight_quantizers import *

from .. import *

kNextPowerOfTwo = tenonrt.ArenaExtendStrategy.kNextPowerOfTwo
kSameAsRequested = tenonrt.ArenaExtendStrategy.kSameAsRequested
schemadef = SimpleNamespace(OpSchema=OpSchema)
__getattr__ = create_module_getattr(__name__)

_NEVER_RAISED = "DeviceReset EngineError ModelLoadCanceled ModelLoaded ModelRequiresCompilation NoModel NotFound"
globals().update({name: type(name, (Error,), {}) for name in _NEVER_RAISED.split()})
_DEVICE_TYPES = {"cpu": 0, "cuda": 1, "gpu": 1, "webgpu": 1, "fpga": 2, "npu": 3, "cann": 3, "dml": 4}


class OrtDevice(tenonrt.OrtDevice):  # type: ignore[no-redef]
    """`OrtDevice(device_type, mem_type, device_id)`, or `OrtDevice(device_type, mem_type, vendor_id, device_id)`."""

    def __init__(
        self, device_type: int, mem_type: int, vendor_or_device_id: int, device_id: int | None = None, /
    ) -> None:
        name = next((name for name, code in _DEVICE_TYPES.items() if code == device_type), None)
        if name is None:
            raise tenonrt.InvalidArgument(f"There is no device type {device_type!r}. Use OrtDevice.cpu() or .cuda().")
        suffix = "_pinned" if name != "cpu" and mem_type != self.default_memory() else ""
        if device_id is None:
            device_id = vendor_or_device_id
        super().__init__(self.make(name + suffix, device_id).memory)

    @staticmethod
    def default_memory() -> int:
        return tenonrt.OrtDeviceMemoryType.DEFAULT

    vendor_id = tenonrt.OrtDevice.device_vendor_id
    mem_type = tenonrt.OrtDevice.device_mem_type


for _name, _code in _DEVICE_TYPES.items():
    setattr(OrtDevice, _name, staticmethod(lambda code=_code: code))
