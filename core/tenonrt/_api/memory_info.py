"""onnxruntime's descriptors of devices and memories."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from tenonrt._memory.device import HOST, Memory
from tenonrt._memory.memory_names import PINNED_SUFFIX, format_memory_kind, parse_memory


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtMemoryInfoDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtDeviceVendorId(IntEnum):
    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


@dataclass(frozen=True)
class OrtDevice:
    memory: Memory

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        """`vendor_id` is ignored, since `ort_device_name` implies it."""
        return OrtDevice(parse_memory(ort_device_name, device_id))

    def _get_c_device(self) -> OrtDevice:
        """In onnxruntime, this unwraps the extension module's object."""
        return self

    def device_id(self) -> int:
        return self.memory.number

    def device_type(self) -> int:
        return OrtMemoryInfoDeviceType.CPU if self.memory == HOST.memory else OrtMemoryInfoDeviceType.GPU

    def device_vendor_id(self) -> int:
        return OrtDeviceVendorId.NVIDIA if self.memory.kind.startswith("cuda") else OrtDeviceVendorId.NONE

    def device_mem_type(self) -> OrtDeviceMemoryType:
        is_pinned = self.memory.kind.endswith(PINNED_SUFFIX)
        return OrtDeviceMemoryType.HOST_ACCESSIBLE if is_pinned else OrtDeviceMemoryType.DEFAULT


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    """ "Cpu", "Cuda", "CudaPinned", or the name of a plugin's `DeviceKind`."""
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_ARENA_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> OrtMemoryInfo:
        """`device_type`, `vendor_id` and `alignment` are ignored, since `name` implies them."""
        is_pinned = device_mem_type == OrtDeviceMemoryType.HOST_ACCESSIBLE
        return OrtMemoryInfo(name, allocator_type, device_id, OrtMemType.CPU if is_pinned else OrtMemType.DEFAULT)

    @property
    def memory(self) -> Memory:
        return parse_memory(self.name, self.device_id)

    @property
    def device_mem_type(self) -> OrtDeviceMemoryType:
        return OrtDevice(self.memory).device_mem_type()

    @property
    def device_vendor_id(self) -> int:
        return OrtDevice(self.memory).device_vendor_id()


def create_memory_info(memory: Memory) -> OrtMemoryInfo:
    return OrtMemoryInfo(format_memory_kind(memory), device_id=memory.number)
