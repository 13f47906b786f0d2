"""The extern kernels that selection substitutes for loop IR kernels. Their `params` describe the launch."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tenonrt.dims import Dim, is_nonnegative
from tenonrt.plugin import Shape
from tenonrt_cuda.codegen.writer import KernelSchedule
from tenonrt_cuda.ir.kernel_list import AnyKernel, KernelList, merge_source_nodes
from tenonrt_cuda.libraries.problem import LibraryOperation
from tenonrt_loops.ir.extern import ExternParams
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel
from tenonrt_loops.passes.constant_folding import is_constant_kernel


class StridedOperand(NamedTuple):
    """A strided view of `buffer`. `offset` and `strides` are in elements."""

    buffer: Buffer
    offset: Dim
    shape: Shape
    strides: Shape


@dataclass
class LibraryCall(ExternParams):
    """A call of cuBLASLt or cuDNN. `operands` are keyed by role, and the output has the role "y"."""

    operation: LibraryOperation
    operands: dict[str, StridedOperand]
    settings: dict[str, Hashable]
    fallback: KernelList
    """Kernels that compute the same output, for shapes or alignments that the library does not support."""

    def to_extern_kernel(self, replaced: Sequence[AnyKernel]) -> ExternKernel:
        """`replaced` are the kernels that the call computes. They have one enclosing loop."""
        inputs = [operand.buffer for role, operand in self.operands.items() if role != "y"]
        inputs += [buffer for kernel in self.fallback for buffer in kernel.get_read_buffers()]
        return _create_extern_kernel(self, inputs, self.operands["y"].buffer, replaced)


@dataclass
class GeneratedCall(ExternParams):
    schedule: KernelSchedule


@dataclass
class ShapeDispatch(ExternParams):
    """Runs `if_true` if all `margins` are nonnegative for the run's sizes, and otherwise `if_false`."""

    margins: tuple[Dim, ...]
    if_true: KernelList
    if_false: KernelList


def create_generated_call(schedule: KernelSchedule, target: Buffer | None = None) -> ExternKernel:
    """Unlike a loop IR kernel, the result is never constant-folded, even if it reads only weights."""
    kernel = schedule.kernel
    call = GeneratedCall(schedule)
    return _create_extern_kernel(call, kernel.get_read_buffers(), target or kernel.buffer, [kernel])


def may_be_nonnegative(margins: Iterable[Dim]) -> bool:
    """Returns False if one of `margins` is provably negative."""
    return not any(is_nonnegative(-1 - margin) for margin in margins)


def create_shape_dispatch(
    margins: Iterable[Dim], if_true: KernelList, if_false: KernelList, replaced: AnyKernel
) -> KernelList:
    """Both branches write the buffer of `replaced`. Their constant kernels are hoisted, so that they can be folded."""
    margins = tuple(margin for margin in margins if not is_nonnegative(margin))
    if not margins:
        return if_true
    if not may_be_nonnegative(margins):
        return if_false
    target = replaced.buffer
    constants = [
        kernel for kernel in (*if_true, *if_false) if kernel.buffer is not target and is_constant_kernel(kernel)
    ]
    if_true = [kernel for kernel in if_true if kernel not in constants]
    if_false = [kernel for kernel in if_false if kernel not in constants]
    accessed = [buffer for kernel in (*if_true, *if_false) for buffer in (*kernel.get_read_buffers(), kernel.buffer)]
    inputs = [buffer for buffer in accessed if buffer is not target]
    dispatch = ShapeDispatch(margins, if_true, if_false)
    return [*constants, _create_extern_kernel(dispatch, inputs, target, [replaced])]


def _create_extern_kernel(
    params: ExternParams, inputs: Iterable[Buffer], target: Buffer, replaced: Sequence[AnyKernel]
) -> ExternKernel:
    unique_inputs = tuple(dict.fromkeys(inputs))
    source_nodes = merge_source_nodes(replaced)
    return ExternKernel(params, unique_inputs, (), target, source_nodes, replaced[-1].enclosing_loop)
