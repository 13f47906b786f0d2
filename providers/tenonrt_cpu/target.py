"""The description of a processor's SIMD unit, which is all that a kernel generator knows about its target."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from tenonrt.plugin import Dim, DType, SessionSettings

GRAIN_SIZE = 1 << 15
"""The minimum work, in elementwise operations, that is worth running on another thread: about a microsecond."""


class MultiplyInstruction(Enum):
    """An instruction that multiplies low-precision operands. `kernels.gemm.families` has each one's microkernels."""

    PMADDUBSW = "pmaddubsw"
    """x86: uint8 × int8, with pairs of products summed into saturating int16 lanes."""
    VNNI = "vnni"
    """x86 `vpdpbusd`: uint8 × int8, with four products accumulated into each int32 lane."""
    SDOT = "sdot"
    """Arm: int8 × int8, with four products accumulated into each int32 lane."""
    SMMLA = "smmla"
    """Arm's i8mm: a 2 × 8 matrix of int8 times an 8 × 2 one."""
    BFLOAT16_DOT = "bfloat16_dot"
    """Two products of bfloat16 accumulated into each float32 lane."""
    AMX_INT8 = "amx_int8"
    AMX_BFLOAT16 = "amx_bfloat16"


@dataclass(frozen=True)
class VectorUnit:
    vector_bits: int
    register_count: int
    instructions: tuple[MultiplyInstruction, ...] = ()
    """In order of preference."""

    @property
    def int8_instruction(self) -> MultiplyInstruction | None:
        """The one that multiplies 8-bit integers within each lane, as block-quantized GEMMs need."""
        lane_instructions = (*_PMADDUBSW, *_VNNI, *_SDOT)
        return next((instruction for instruction in self.instructions if instruction in lane_instructions), None)

    def get_lane_count(self, dtype: DType | None = None) -> int:
        """The elements per vector. Types below 32 bits get float32's count, as they are computed alongside floats."""
        is_64_bit = dtype is not None and dtype.itemsize == 8
        return self.vector_bits // (64 if is_64_bit else 32)


_PMADDUBSW = (MultiplyInstruction.PMADDUBSW,)
_VNNI = (MultiplyInstruction.VNNI,)
_VNNI_BFLOAT16 = (*_VNNI, MultiplyInstruction.BFLOAT16_DOT)
_AMX = (MultiplyInstruction.AMX_INT8, MultiplyInstruction.AMX_BFLOAT16, *_VNNI_BFLOAT16)
_SDOT = (MultiplyInstruction.SDOT,)
_SDOT_BFLOAT16 = (*_SDOT, MultiplyInstruction.BFLOAT16_DOT)
_I8MM = (MultiplyInstruction.SMMLA, *_SDOT_BFLOAT16)

# Each unit with the LLVM features that it requires, in order of preference.
_UNITS_AND_FEATURES: dict[str, tuple[VectorUnit, set[str]]] = {
    "avx512+amx": (VectorUnit(512, 32, _AMX), {"avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16"}),
    "avx512+bf16": (VectorUnit(512, 32, _VNNI_BFLOAT16), {"avx512vnni", "avx512bf16"}),
    "avx512+vnni": (VectorUnit(512, 32, _VNNI), {"avx512vnni"}),
    "avx512": (VectorUnit(512, 32, _PMADDUBSW), {"avx512f"}),
    "avx2+vnni": (VectorUnit(256, 16, _VNNI), {"avxvnni"}),
    "avx2": (VectorUnit(256, 16, _PMADDUBSW), {"avx"}),
    "neon+i8mm": (VectorUnit(128, 32, _I8MM), {"dotprod", "bf16", "i8mm"}),
    "neon+bf16": (VectorUnit(128, 32, _SDOT_BFLOAT16), {"dotprod", "bf16"}),
    "neon+dot": (VectorUnit(128, 32, _SDOT), {"dotprod"}),
    "neon": (VectorUnit(128, 32), {"neon"}),
    "sse": (VectorUnit(128, 16), set()),
}
VECTOR_UNITS = {name: unit for name, (unit, _) in _UNITS_AND_FEATURES.items()}


def get_target(options: SessionSettings) -> str:
    """The x86-64 level to generate code for. It is empty for the host."""
    return options.get_config_entry("tenonrt.target")


def select_vector_unit(features: Collection[str]) -> VectorUnit:
    """The best unit for a processor with these LLVM `features`."""
    return next(unit for unit, required in _UNITS_AND_FEATURES.values() if required.issubset(features))


def select_vector_width(trip_count: Dim, lanes: int) -> int:
    """The vectorization factor for a loop, given the `lanes` of one register.

    Two registers per iteration hide latency. A loop that is shorter than a register gets the next power of two.
    """
    if not isinstance(trip_count, int):
        return lanes
    if trip_count % (2 * lanes) == 0 or trip_count > 16 * lanes:
        return 2 * lanes
    next_power_of_two = 1 << max(trip_count - 1, 0).bit_length()
    return min(lanes, next_power_of_two)
