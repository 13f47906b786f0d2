"""The interface between the GEMM scheduler and the microkernels of one kind of multiply instruction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt.dims import Dim, Symbol
from tenonrt.plugin import DType, Packing
from tenonrt_cpu.kernels.gemm.microkernel import RegisterTile, select_register_tile
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.kernels.packing import PanelLayout
from tenonrt_cpu.target import VectorUnit


class GemmProblem(NamedTuple):
    a_dtype: DType
    c_dtype: DType
    k_loops: Sequence[Symbol]
    column_count: Dim
    can_prepack: bool
    """Whether B is a weight that is packed at compile time."""

    @property
    def terms_per_lane(self) -> int:
        """How many elements of A fill one lane of an accumulator."""
        return self.c_dtype.itemsize // self.a_dtype.itemsize


@dataclass
class MicrokernelFamily:
    """Its defaults describe the plain multiply-add, which takes any operands, one term at a time."""

    a_dtype: DType | None = None
    """The narrow type of A that it multiplies, if it takes only one."""
    activation_bias = 0
    """Its microkernel sums `(a - activation_bias) * b`, which the epilogue corrects."""
    groups_per_step = 1
    """The innermost k loop is padded to a multiple of this many k groups."""
    reads_padding = True
    """Whether it reads past the end of a row of A, where the weights are 0."""

    def supports_problem(self, problem: GemmProblem) -> bool:
        return self.a_dtype is None or problem.a_dtype == self.a_dtype

    def prefers_int8(self, unit: VectorUnit, weights: NDArray[np.int8]) -> bool:
        """For a family with an 8-bit A, whether it is faster for `weights` than int16 operands are."""
        return True

    def select_tile(self, unit: VectorUnit, problem: GemmProblem) -> RegisterTile:
        return select_register_tile(unit, problem.c_dtype, problem.column_count)

    def create_packing(self, layout: PanelLayout) -> Packing:
        """How a constant B is stored, given its panels."""
        return layout

    def create_generator(self, gemm: TiledGemm, problem: GemmProblem) -> TiledGemm:
        """`gemm` with this family's microkernel, and any setup and teardown around that."""
        return gemm


class DotProductFamily(MicrokernelFamily):
    """An instruction adds to each lane the products of the adjacent elements that fill it, as VNNI and SDOT do."""

    def select_tile(self, unit: VectorUnit, problem: GemmProblem) -> RegisterTile:
        return select_register_tile(unit, problem.c_dtype, problem.column_count, k_group=problem.terms_per_lane)
