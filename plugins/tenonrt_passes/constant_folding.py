"""Replaces a node whose outputs are the same in every run with constants.

Requires a pure node with statically known outputs or constant inputs, whose outputs take at most `max_growth` bytes
more than the inputs that they free. The total growth stays within `MAX_FOLDED_BYTES`. Quantized weights stay quantized.
"""

from typing import Any

from numpy.typing import NDArray

from tenonrt.editing import replace_with_constants
from tenonrt.limits import MAX_FOLDED_BYTES, count_characters
from tenonrt.matching import constant_of, is_constant
from tenonrt.plugin import Error, Node, Rewrite, TensorType

MAX_GROWTH = 1 << 16
_TOTAL_GROWTH_KEY = "folded_growth"


def fold_constants(rewrite: Rewrite, node: Node, *, max_growth: int = MAX_GROWTH) -> bool:
    types = [tensor for tensor in node.output_types if isinstance(tensor, TensorType)]
    if len(types) < len(node.outputs) or node.op_type == "DequantizeLinear":
        return False
    static_values = [tensor.constant for tensor in types if tensor.constant is not None]
    arrays = static_values if len(static_values) == len(types) else _evaluate_node(rewrite, node, types, max_growth)
    if arrays is None or not node.pure or _has_unfolded_inputs(node):
        return False
    replace_with_constants(rewrite, node.source, arrays)
    return True


def _has_unfolded_inputs(node: Node) -> bool:
    """Shape inference knows the values of small weights even after a DequantizeLinear that was not folded."""
    if node.op_type in ("Shape", "Size"):
        return False
    return any(
        tensor is not None and tensor.constant is not None and not is_constant(value)
        for value, tensor in zip(node.inputs, node.input_types)
    )


def _evaluate_node(rewrite: Rewrite, node: Node, types: list[TensorType], max_growth: int) -> list[NDArray[Any]] | None:
    if not all(value is None or is_constant(value) for value in node.inputs) or not node.pure:
        return None
    freed_bytes = _count_freed_bytes(node)
    total_growth = rewrite.model.meta.get(_TOTAL_GROWTH_KEY, 0)
    byte_limit = freed_bytes + min(max_growth, MAX_FOLDED_BYTES - total_growth)
    estimated_bytes = sum(tensor.size * tensor.dtype.itemsize for tensor in types)
    if isinstance(estimated_bytes, int) and estimated_bytes > byte_limit:
        return None
    try:
        arrays = node.evaluate([constant_of(value) for value in node.inputs])
    except Error:  # The run that needs this node will report it.
        return None
    output_bytes = sum(array.nbytes + count_characters(array) for array in arrays)
    if output_bytes > byte_limit:
        return None
    rewrite.model.meta[_TOTAL_GROWTH_KEY] = total_growth + output_bytes - freed_bytes
    return [_detach_from_base(array) for array in arrays]


def _count_freed_bytes(node: Node) -> int:
    """The size of the inputs that only `node` uses."""
    freed_types = {
        value: tensor
        for value, tensor in zip(node.inputs, node.input_types)
        if value is not None and not value.is_graph_output() and all(use.node is node.source for use in value.uses())
    }
    return sum(tensor.size * tensor.dtype.itemsize for tensor in freed_types.values() if tensor)  # type: ignore[misc]


def _detach_from_base(array: NDArray[Any]) -> NDArray[Any]:
    """Copies a view of part of a weight, which would otherwise keep the whole weight alive."""
    return array.copy() if getattr(array.base, "nbytes", 0) > array.nbytes else array
