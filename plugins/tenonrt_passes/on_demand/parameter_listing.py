"""Lists a model's parameters without loading their data. The model does not change."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from tenonrt.plugin import Rewrite, get_model_graphs


class Parameter(NamedTuple):
    """An initializer, or the tensor of a Constant node."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    nbytes: int | None
    """The serialized size, in which sub-byte types are packed. None for strings."""
    overridable: bool
    readers: tuple[str, ...]
    """The operator type of each consumer."""


def list_parameters(rewrite: Rewrite) -> bool:
    rewrite.findings["ParameterListing"] = [
        _describe_parameter(value, tensor)
        for graph in get_model_graphs(rewrite.model)
        for value, tensor in _find_tensors(graph)
    ]
    return False


def _find_tensors(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    yield from ((value, value.const_value) for value in graph.initializers.values() if value.const_value is not None)
    for node in graph:
        attribute = node.attributes.get("value") if (node.domain, node.op_type) == ("", "Constant") else None
        if attribute is not None and not attribute.is_ref():
            yield node.outputs[0], attribute.as_tensor()


def _describe_parameter(value: ir.Value, tensor: ir.TensorProtocol) -> Parameter:
    nbytes = None if tensor.dtype == ir.DataType.STRING else tensor.nbytes
    readers = tuple(node.op_type for node in value.consumers())
    dtype = tensor.dtype.name.lower()
    shape = tuple(tensor.shape.numpy())
    return Parameter(value.name or "", dtype, shape, tensor.size, nbytes, value.is_graph_input(), readers)
