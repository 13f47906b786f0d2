"""onnxruntime's names for the kinds of memory."""

from __future__ import annotations

from tenonrt._memory.device import HOST, Memory
from tenonrt.errors import InvalidArgument

PINNED_SUFFIX = "_pinned"


def format_memory_kind(memory: Memory) -> str:
    """The inverse of `parse_memory`, for the name."""
    return memory.kind.capitalize().replace(PINNED_SUFFIX, "Pinned")


def parse_memory(name: str, index: int = 0) -> Memory:
    """Maps "Cpu", "Cuda" and "CudaPinned" to the kinds "cpu", "cuda" and "cuda_pinned". "gpu" means "cuda"."""
    if not isinstance(name, str) or not hasattr(index, "__index__") or index < 0:
        raise InvalidArgument(f"A device is a name and a number from 0, such as 'cuda' and 0, not {name!r}, {index!r}.")
    kind = name.replace("Pinned", PINNED_SUFFIX).lower()
    if kind == "cpu":
        return HOST.memory
    return Memory("cuda" if kind == "gpu" else kind, int(index))
