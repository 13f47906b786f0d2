"""Compiles a partition on its provider, and falls back if that raises `CompileError`.

The fallback bisects the partition, which undoes the fusion that failed and leaves the other nodes with their usual
kernels. A single node that still fails goes to the provider's `compile_simple`, and then to the providers after it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from tenonrt._graph.partition import Partition
from tenonrt._planning.partitioner import get_unsupported_reason
from tenonrt._planning.session_state import SessionState
from tenonrt._plugins.adapter import adapt_executable
from tenonrt._plugins.executable import BaseExecutable, Executable
from tenonrt.errors import CompileError, EPFail, Error

STRICT_VARIABLE = "TENONRT_STRICT_COMPILE"


class CompiledPartition(NamedTuple):
    provider_name: str
    part: Partition
    executable: BaseExecutable


def compile_with_fallback(state: SessionState, provider_name: str, part: Partition) -> list[CompiledPartition]:
    """Returns executables that compute `part` when run in order. There is one, unless the provider fails."""
    try:
        return [_compile(state, provider_name, part, state.providers[provider_name].compile)]
    except CompileError as error:
        # The planner handles the failure of a node with unbacked symbols, which other providers must not see.
        if not allows_fallback(state) or any(node.has_unbacked_symbols for node in part.nodes):
            raise
        compiled = _fall_back(state, provider_name, part, error)
        log_fallback(state, error)
        return compiled


def allows_fallback(state: SessionState) -> bool:
    is_disabled = state.options.get_config_entry("session.disable_cpu_ep_fallback") == "1"
    return not is_disabled and os.environ.get(STRICT_VARIABLE) != "1"


def log_fallback(state: SessionState, error: CompileError) -> None:
    log = state.log.info if state.has_warned_of_fallback else state.log.warning
    log("%s. Simpler kernels or a later provider run those nodes, which may be slower.", str(error))
    state.has_warned_of_fallback = True


def _compile_subset(state: SessionState, provider_name: str, part: Partition) -> list[CompiledPartition]:
    try:
        return [_compile(state, provider_name, part, state.providers[provider_name].compile)]
    except CompileError as error:
        return _fall_back(state, provider_name, part, error)


def _fall_back(
    state: SessionState, provider_name: str, part: Partition, error: CompileError
) -> list[CompiledPartition]:
    """Raises `error` if nothing else can run a node."""
    if len(part.nodes) > 1:
        middle = len(part.nodes) // 2
        halves = part.extract_subset(part.nodes[:middle]), part.extract_subset(part.nodes[middle:])
        return [compiled for half in halves for compiled in _compile_subset(state, provider_name, half)]
    with suppress(CompileError):
        return [_compile(state, provider_name, part, state.providers[provider_name].compile_simple)]
    names = list(state.providers)
    for next_name in names[names.index(provider_name) + 1 :]:
        if get_unsupported_reason(next_name, state.providers[next_name], part.nodes[0]) is None:
            return _compile_subset(state, next_name, part)
    raise error


def _compile(
    state: SessionState, provider_name: str, part: Partition, compile_part: Callable[[Partition], Executable]
) -> CompiledPartition:
    state.log.info("%s runs %d nodes", provider_name, len(part.nodes))
    try:
        executable = adapt_executable(compile_part(part))
        state.record_devices(provider_name, part)
        if state.assignment_log:
            executable = state.assignment_log.record_partition(provider_name, part, executable)
    except CompileError as error:
        raise CompileError(f"{provider_name} could not compile the nodes from {part.nodes[0]} on: {error}") from error
    except Error:
        raise
    except Exception as error:
        raise EPFail(f"{provider_name} could not compile the nodes from {part.nodes[0]} on: {error!r}") from error
    return CompiledPartition(provider_name, part, executable)
