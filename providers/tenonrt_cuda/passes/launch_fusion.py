"""Horizontal fusion of independent elementwise kernels, so that they share one launch."""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt_cuda.ir.kernel_list import AnyKernel, KernelList
from tenonrt_cuda.ir.scatter import is_scatter
from tenonrt_loops.ir.loop_ir import Kernel

_MAX_GROUP_SIZE = 8
_LOOKAHEAD = 16
"""The maximum distance that a kernel is hoisted. A longer one would extend its output's lifetime too much."""


def group_launches(kernels: Sequence[AnyKernel]) -> list[KernelList]:
    """Each group is one kernel of any type, or several independent kernels without reductions."""
    groups: list[KernelList] = []
    grouped: set[AnyKernel] = set()
    for index, first in enumerate(kernels):
        if first in grouped:
            continue
        candidates = kernels[index + 1 : index + _LOOKAHEAD]
        group = _collect_group(first, candidates, grouped) if _is_elementwise(first) else [first]
        grouped.update(group)
        groups.append(group)
    return groups


def _collect_group(first: AnyKernel, candidates: Sequence[AnyKernel], grouped: set[AnyKernel]) -> KernelList:
    group = [first]
    preceding = [first]
    for kernel in candidates:
        if kernel.enclosing_loop is not first.enclosing_loop or len(group) == _MAX_GROUP_SIZE:
            break
        if kernel in grouped:
            continue
        if _is_elementwise(kernel) and not any(_depends_on(kernel, earlier) for earlier in preceding):
            group.append(kernel)
        preceding.append(kernel)
    return group


def _is_elementwise(kernel: AnyKernel) -> bool:
    """A sequential loop overwrites its buffers, so its kernels are excluded and keep their order."""
    return isinstance(kernel, Kernel) and kernel.enclosing_loop is None and not kernel.find_reductions()


def _depends_on(kernel: AnyKernel, earlier: AnyKernel) -> bool:
    """Kernels that share an output buffer write disjoint ranges of it, except for a scatter."""
    has_write_conflict = kernel.buffer is earlier.buffer and is_scatter(kernel)
    return has_write_conflict or earlier.buffer in kernel.get_read_buffers()
