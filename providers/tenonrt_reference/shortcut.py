"""Generates the shortcut of a small partition: one Python function that calls its nodes in order."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tenonrt.plugin import Node, Partition

_MAX_INTERPRETED_NODES = 4  # A shortcut frees no value before it ends.


class Shortcut(NamedTuple):
    function: Callable[[Sequence[Any]], Sequence[Any]]
    unaliased_outputs: list[int]


def _needs_call(node: Node) -> bool:
    """A run that fails in a shortcut may be repeated, which only a pure or a standard random operator allows."""
    return not (node.pure or (node.operator is not None and not node.bodies and not node.declaration))


def generate_shortcut(part: Partition, constants: Mapping[Any, Any]) -> Shortcut | None:
    """Returns None unless each node is pure or standard, none has a subgraph, and few are not specialized.

    Only indices are interpolated into the source.
    """
    specialized = {node: node.specialize() for node in part.nodes}
    interpreted = [node for node, function in specialized.items() if function is None]
    if len(interpreted) > _MAX_INTERPRETED_NODES or any(map(_needs_call, interpreted)):
        return None
    values = dict.fromkeys([*constants, *part.inputs, *(value for node in part.nodes for value in node.outputs)])
    names = {value: f"v{index}" for index, value in enumerate(values)}
    scope = {names[value]: constant for value, constant in constants.items()}

    def format_values(values: Iterable[Any]) -> str:
        return ", ".join(names[value] for value in values)

    lines = ["def run_nodes(inputs):", f"[{format_values(part.inputs)}] = inputs"]
    for index, (node, function) in enumerate(specialized.items()):
        scope[f"evaluate{index}"] = node.evaluate
        evaluation = f"[{format_values(node.outputs)}] = evaluate{index}([{format_values(node.inputs)}])"
        if function is None:
            lines.append(evaluation)
        else:
            scope[f"specialized{index}"] = function
            lines.append(f"try: {format_values(node.outputs)} = specialized{index}({format_values(node.inputs)})")
            lines.append(f"except Exception: {evaluation}")  # This names the node and the cause.
    lines.append(f"return [{format_values(part.outputs)}]")
    exec("\n    ".join(lines), scope)

    # A view of a new array is copied by the core, so the array itself need not be.
    new_values = {node.outputs[0] for node, function in specialized.items() if function}
    unaliased_outputs = [index for index, value in enumerate(part.outputs) if value in new_values]
    return Shortcut(scope.pop("run_nodes"), unaliased_outputs)
