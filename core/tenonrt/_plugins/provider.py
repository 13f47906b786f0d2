"""The compile-time half of the provider contract. `tenonrt._plugins.executable` has the run-time half."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from tenonrt._memory.device import HOST, Device
from tenonrt._plugins.executable import Executable
from tenonrt.errors import CompileError

if TYPE_CHECKING:
    from tenonrt._graph.node import Node
    from tenonrt._graph.partition import Partition
    from tenonrt._plugins.claim import Claim


class Provider:
    """The base class of an execution provider. Only `claim` and `compile` are required.

    A session builds one plan at a time, so those two need no lock.
    """

    device: Device = HOST
    options: Mapping[str, object] | None = None
    """All options in effect, for `get_provider_options`. With None, that returns the requested ones."""
    claims_by_types: bool = False
    """Whether a node's operator, attributes and types determine its claim, so that the core may cache it."""
    supports_unbacked_symbols: bool = False
    """Whether, as a session's first provider, it is offered nodes whose types have a `dims.UnbackedSymbol`.

    It must then compute each symbol that is new in a node's outputs, and use `Call.unbacked_sizes` and
    `Call.allocate_output`. Each run must evaluate `Node.size_checks`, and a symbolic dim may broadcast, as
    `dims.get_broadcast_stride` tells. A node that it refuses is offered again with a graph break.
    """

    def claim(self, node: Node) -> Claim:
        raise NotImplementedError

    def compile(self, part: Partition) -> Executable:
        """Compiles nodes that it has claimed. If it raises `CompileError`, the core retries smaller partitions."""
        raise NotImplementedError

    def compile_simple(self, part: Partition) -> Executable:
        """Compiles a single node for which `compile` raised `CompileError`."""
        raise CompileError("it has no simpler kernels")

    def is_heavy(self, node: Node) -> bool:
        """Returns whether, in parallel mode, a branch that contains `node` is worth a partition of its own."""
        return True

    def release_captured_graph(self, graph_annotation_id: int) -> None:
        """Implements `InferenceSession.release_captured_graph`."""
