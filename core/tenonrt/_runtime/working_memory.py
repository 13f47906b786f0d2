"""A session's allocators, and their maintenance after each run."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tenonrt._config.run_context import current_run
from tenonrt._config.settings import SessionSettings
from tenonrt._config.shared_allocators import shared_allocators
from tenonrt._memory.arena import Arena, Unpooled
from tenonrt._memory.device import HOST, Allocator, Device, Memory
from tenonrt._memory.memory_names import parse_memory
from tenonrt._runtime.output_bindings import OutputBindings
from tenonrt.errors import InvalidArgument

_SHRINKAGE_KEY = "memory.enable_memory_arena_shrinkage"


class WorkingMemory:
    """A session's allocator for each memory that its providers use."""

    def __init__(self, devices: Iterable[Device], options: SessionSettings) -> None:
        self.devices = [device for device in dict.fromkeys(devices) if device is not HOST]
        self.allocators: dict[Memory, Allocator] = {}
        registered = shared_allocators(options)
        for device in (HOST, *self.devices):
            if device.memory in registered:
                self.allocators[device.memory] = registered[device.memory]
            elif device.memory not in self.allocators:
                self.allocators[device.memory] = _create_allocator(device, options)
        self._arenas = {memory: arena for memory, arena in self.allocators.items() if isinstance(arena, Arena)}
        self.releasable_chunks = self._arenas[HOST.memory].releasable_chunks if HOST.memory in self._arenas else []
        """While it is not empty, the fast path must call `finish_run` too."""

    def run(
        self, compute: Callable[..., list[Any]], inputs: Sequence[Any], bindings: OutputBindings | None
    ) -> list[Any]:
        """Calls `compute`, which is a `Planner.run`, and then updates the arenas and synchronizes the devices."""
        options = current_run.get().options
        shrinkage = options.get_config_entry(_SHRINKAGE_KEY)
        arenas_to_shrink = self._parse_arena_list(shrinkage) if shrinkage else ()
        try:
            results = compute(inputs, unaliased=True, bindings=bindings)
        except MemoryError as error:
            traceback.clear_frames(error.__traceback__)  # Their locals hold memory that the next run will need.
            raise
        except Exception:
            self.synchronize()  # A device may hold an error of this run, which the next run must not see.
            raise
        finally:
            self.finish_run()
            for arena in arenas_to_shrink:
                arena.shrink()
        if bindings and options.get_config_entry("disable_synchronize_execution_providers") != "1":
            self.synchronize()
        return results

    def finish_run(self) -> None:
        for arena in self._arenas.values():
            arena.finish_run()

    def synchronize(self) -> None:
        for device in self.devices:
            device.synchronize()

    def _parse_arena_list(self, text: str) -> list[Arena]:
        """Parses a list such as `cpu:0;gpu:0`."""
        arenas = []
        for name in filter(None, text.split(";")):
            match = re.fullmatch(r"(\w+)(?::(\d+))?", name.strip())
            memory = parse_memory(match[1], int(match[2] or 0)) if match else None
            if memory is None or memory not in self._arenas:
                names = ";".join(map(str, self._arenas))
                raise InvalidArgument(f"{_SHRINKAGE_KEY} names {name!r}, but the arenas of this session are {names!r}.")
            arenas.append(self._arenas[memory])
        return arenas


def _create_allocator(device: Device, options: SessionSettings) -> Allocator:
    if device.allocator is not None:
        return device.allocator
    if device is HOST and not options.enable_cpu_mem_arena:
        return Unpooled(device)
    return Arena(device)
