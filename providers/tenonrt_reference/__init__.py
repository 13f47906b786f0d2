"""`ReferenceExecutionProvider`: runs each operator's function on NumPy. It is the oracle and the last fallback."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tenonrt.plugin import (
    BaseExecutable,
    Call,
    Claim,
    Executable,
    Provider,
    ProviderFactory,
    compute_last_uses,
    hookimpl,
)
from tenonrt_reference.stored_executable import StoredExecutable, StoredNode, StoredPartition

if TYPE_CHECKING:
    from tenonrt.plugin import Node, Partition

TENONRT_CONTRACT = 1


class ReferenceExecutable(BaseExecutable):
    def __init__(self, part: Partition) -> None:
        from tenonrt_reference.shortcut import generate_shortcut

        self.in_place = part.overwritable()
        self._part = part
        self._constants: dict[Any, Any] = {value: weight.numpy() for value, weight in part.weights.items()}
        self._constants[None] = None  # An omitted optional input.
        releases = compute_last_uses([(*node.inputs, *node.outputs) for node in part.nodes], {None, *part.outputs})
        self._schedule = list(zip(part.nodes, releases))
        self._producers = {value: node for node in part.nodes for value in node.outputs}
        shortcut = generate_shortcut(part, self._constants)
        if shortcut:
            self.shortcut, self.unaliased_outputs = shortcut

    def __call__(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        part = self._part
        record = call.run.record
        values = self._constants.copy()
        values.update(zip(part.inputs, inputs))
        in_place_nodes = [self._producers[part.outputs[index]] for index in call.in_place] if call.in_place else []
        for node, releases in self._schedule:
            call.run.check()
            start_ns = time.perf_counter_ns()
            operands = list(map(values.__getitem__, node.inputs))
            values.update(zip(node.outputs, node.evaluate(operands, in_place=node in in_place_nodes)))
            if record:
                record("NumPy", [str(node)], start_ns, time.perf_counter_ns() - start_ns)
            for value in releases:
                del values[value]
        return list(map(values.__getitem__, part.outputs))


class SerializableExecutable(ReferenceExecutable):
    """For nodes that all specialize to a `partial`, which is how a function declares that it pickles."""

    def serialize(self) -> object:
        part = self._part
        values = [*self._constants, *part.inputs, *(node.outputs[0] for node in part.nodes)]
        indices = {value: index for index, value in enumerate(values)}
        nodes = []
        for node in part.nodes:
            function = node.specialize()
            assert function is not None
            nodes.append(StoredNode(str(node), function, [indices[value] for value in node.inputs]))
        outputs = [indices[value] for value in part.outputs]
        return StoredPartition(list(self._constants.values()), nodes, outputs, list(self.unaliased_outputs))

    @classmethod
    def deserialize(cls, data: Any) -> BaseExecutable:
        return StoredExecutable(data)


class ReferenceProvider(Provider):
    def claim(self, node: Node) -> Claim:
        return Claim() if node.operator else Claim("its operator has no definition")

    def compile(self, part: Partition) -> Executable:
        if all(isinstance(node.specialize(), partial) for node in part.nodes):
            return SerializableExecutable(part)
        return ReferenceExecutable(part)


@hookimpl
def tenonrt_providers() -> list[ProviderFactory]:
    factory = ProviderFactory(
        "ReferenceExecutionProvider",
        lambda settings: ReferenceProvider(),
        priority=0,
        fallback=True,
        listed=False,
        thread_safe=True,
        cacheable=True,
    )
    return [factory]
