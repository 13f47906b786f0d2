"""The process-wide registry of allocators that sessions may share."""

from __future__ import annotations

from tenonrt._memory.device import Allocator, Memory

ALLOCATORS: dict[Memory, Allocator] = {}
"""Each access is a single dict operation, so there is no lock that `fork` could leave held."""
