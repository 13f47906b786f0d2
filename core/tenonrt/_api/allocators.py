"""The public functions of the allocator registry."""

from __future__ import annotations

from collections.abc import Mapping

from tenonrt._api.memory_info import OrtAllocatorType, OrtMemoryInfo
from tenonrt._memory import allocator_registry
from tenonrt._memory.arena import Arena, Unpooled
from tenonrt._memory.arena_config import OrtArenaCfg
from tenonrt._memory.device import Allocator
from tenonrt._plugins.adapter import is_allocator
from tenonrt._plugins.device_lookup import get_device_for_memory
from tenonrt._plugins.lazy_registry import load_registry
from tenonrt.errors import InvalidArgument


def register_allocator(mem_info: OrtMemoryInfo, allocator: Allocator) -> None:
    """Makes later sessions with `session.use_env_allocators` use `allocator`. It replaces any earlier one."""
    if not is_allocator(allocator):
        raise InvalidArgument(f"{allocator!r} is not an allocator: it needs take(size) and give_back(block).")
    allocator_registry.ALLOCATORS[mem_info.memory] = allocator


def unregister_allocator(mem_info: OrtMemoryInfo) -> None:
    """Sessions that already use the allocator keep it."""
    if allocator_registry.ALLOCATORS.pop(mem_info.memory, None) is None:
        raise InvalidArgument(f"No allocator is registered for {mem_info.memory}.")


def get_registered_allocator(mem_info: OrtMemoryInfo) -> Allocator | None:
    return allocator_registry.ALLOCATORS.get(mem_info.memory)


def create_and_register_allocator(mem_info: OrtMemoryInfo, arena_config: OrtArenaCfg | None = None) -> None:
    device = get_device_for_memory(mem_info.memory)
    is_arena = mem_info.allocator_type == OrtAllocatorType.ORT_ARENA_ALLOCATOR
    register_allocator(mem_info, Arena(device, arena_config) if is_arena else Unpooled(device))


def create_and_register_allocator_v2(
    provider_type: str, mem_info: OrtMemoryInfo, options: Mapping[str, str], arena_config: OrtArenaCfg | None = None
) -> None:
    """`options` is ignored, since `mem_info` and `arena_config` determine the allocator."""
    providers = load_registry().providers
    if provider_type not in providers:
        raise InvalidArgument(f"{provider_type} is not installed; the providers are {list(providers)}.")
    create_and_register_allocator(mem_info, arena_config)
