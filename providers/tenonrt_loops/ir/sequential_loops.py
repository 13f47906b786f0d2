"""The nesting of kernels in sequential loops and branches."""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt_loops.ir.loop_ir import ExternKernel, Kernel, SequentialLoop


def get_enclosing_loops(innermost: SequentialLoop | None) -> list[SequentialLoop]:
    """`innermost` and the loops around it, outermost first."""
    return [*get_enclosing_loops(innermost.parent), innermost] if innermost else []


def group_kernels_by_loop(kernels: Sequence[Kernel | ExternKernel]) -> list[Kernel | ExternKernel]:
    """Makes the kernels of each loop consecutive.

    A loop takes the position of its last kernel, which is after all its producers and before all its consumers.
    """
    paths = {kernel: (*get_enclosing_loops(kernel.enclosing_loop), kernel) for kernel in kernels}
    last_indices = {member: index for index, kernel in enumerate(kernels) for member in paths[kernel]}
    return sorted(kernels, key=lambda kernel: [last_indices[member] for member in paths[kernel]])
