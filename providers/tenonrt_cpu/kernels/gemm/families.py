"""The microkernel family of each multiply instruction, and the selection among those that a vector unit has."""

from __future__ import annotations

from tenonrt_cpu.codegen.float16 import BFLOAT16
from tenonrt_cpu.kernels.gemm.amx import AmxFamily
from tenonrt_cpu.kernels.gemm.int8_pmaddubsw import PmaddubswFamily
from tenonrt_cpu.kernels.gemm.int8_smmla import SmmlaFamily
from tenonrt_cpu.kernels.gemm.int8_weights import Int16PairFamily
from tenonrt_cpu.kernels.gemm.microkernel_family import DotProductFamily, GemmProblem, MicrokernelFamily
from tenonrt_cpu.llvm.values import INT8, INT16, UINT8
from tenonrt_cpu.target import MultiplyInstruction, VectorUnit

_FAMILIES: dict[MultiplyInstruction, MicrokernelFamily] = {
    MultiplyInstruction.PMADDUBSW: PmaddubswFamily(UINT8),
    MultiplyInstruction.VNNI: DotProductFamily(UINT8),
    MultiplyInstruction.SDOT: DotProductFamily(INT8),
    MultiplyInstruction.SMMLA: SmmlaFamily(INT8),
    MultiplyInstruction.BFLOAT16_DOT: DotProductFamily(BFLOAT16),
    MultiplyInstruction.AMX_INT8: AmxFamily(UINT8),
    MultiplyInstruction.AMX_BFLOAT16: AmxFamily(BFLOAT16),
}
_PORTABLE_FAMILIES = (Int16PairFamily(INT16), DotProductFamily())


def list_families(unit: VectorUnit) -> list[MicrokernelFamily]:
    """In order of preference. The last takes any problem."""
    return [*(_FAMILIES[instruction] for instruction in unit.instructions), *_PORTABLE_FAMILIES]


def select_family(unit: VectorUnit, problem: GemmProblem) -> MicrokernelFamily:
    """For an A that is contiguous along k."""
    return next(family for family in list_families(unit) if family.supports_problem(problem))
