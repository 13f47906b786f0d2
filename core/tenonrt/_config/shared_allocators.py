"""Selects the registered allocators that a session uses."""

from __future__ import annotations

from tenonrt._config.settings import SessionSettings
from tenonrt._memory import allocator_registry
from tenonrt._memory.device import Allocator, Memory


def shared_allocators(options: SessionSettings) -> dict[Memory, Allocator]:
    """Returns a snapshot of the registry if `options` has `session.use_env_allocators`, and otherwise nothing."""
    if options.get_config_entry("session.use_env_allocators") != "1":
        return {}
    return allocator_registry.ALLOCATORS.copy()
