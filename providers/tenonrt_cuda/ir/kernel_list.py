"""The ordered list of kernels that passes and kernel selection transform."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tenonrt_loops.ir.loop_ir import ExternKernel, Kernel

type AnyKernel = Kernel | ExternKernel
type KernelList = list[AnyKernel]


def replace_kernels(kernels: KernelList, replacements: Mapping[Any, Sequence[AnyKernel]]) -> KernelList:
    """Substitutes zero or more kernels for each key of `replacements`."""
    return [replacement for kernel in kernels for replacement in replacements.get(kernel, [kernel])]


def merge_source_nodes(kernels: Iterable[AnyKernel]) -> tuple[str, ...]:
    """Returns the source nodes of `kernels` in order, without duplicates."""
    return tuple(dict.fromkeys(node for kernel in kernels for node in kernel.source_nodes))
