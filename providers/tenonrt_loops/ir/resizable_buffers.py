"""The loop IR's buffers for state whose shape differs between branches or iterations."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt_loops.ir.loop_ir import Buffer


class Allocation:
    """Memory that is enlarged for each `AliasBuffer` that needs more, and keeps its contents when it moves."""


@dataclass(eq=False, repr=False, kw_only=True)
class AliasBuffer(Buffer):
    """The first `size` elements of `allocation`. Each store and each load has its own, with the size at that step."""

    allocation: Allocation


def get_allocation(buffer: Buffer) -> Buffer | Allocation:
    """Equal for buffers that share their memory."""
    return buffer.allocation if isinstance(buffer, AliasBuffer) else buffer
