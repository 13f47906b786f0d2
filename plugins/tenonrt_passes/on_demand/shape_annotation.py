"""Declares the inferred types and shapes on the graph's values and outputs, replacing their declarations.

As in ONNX, input dims with the same name count as equal. A dim that follows from named ones is written as a formula of
them. A value whose type cannot be inferred keeps its declaration.
"""

import onnx_ir as ir

from tenonrt import dims
from tenonrt.plugin import Dim, Rewrite, TensorType, graphs_in


def annotate_shapes(rewrite: Rewrite) -> bool:
    graph = rewrite.model.graph
    input_dim_names = {
        dim.value for value in graph.inputs for dim in value.shape or () if isinstance(dim, ir.SymbolicDim)
    }
    trusting_rewrite = Rewrite(rewrite.model, rewrite.operators, trust_names=True)
    for node in trusting_rewrite.walk():
        for value, tensor in zip(node.outputs, node.output_types):
            if value.name and isinstance(tensor, TensorType) and _declare_type(value, tensor, input_dim_names):
                rewrite.notes.append(f"declared {value.name!r} as {value.type}{value.shape}")
    return bool(rewrite.notes)


def reannotate_shapes(rewrite: Rewrite) -> None:
    """Discards all declared dims before annotating, for use after the input shapes have changed."""
    for graph in graphs_in(rewrite.model.graph):
        values = [value for node in graph for value in node.outputs]
        if graph is not rewrite.model.graph:
            values += graph.inputs
        for value in values:
            value.shape = value.shape and ir.Shape([None] * len(value.shape))
    annotate_shapes(rewrite)


def get_dim_names(declared: ir.Shape | None, rank: int) -> list[str | None]:
    """The name of each dim of `declared`, or None where it has none. All are None unless it has rank `rank`."""
    if declared is None or len(declared) != rank:
        return [None] * rank
    return [dim.value if isinstance(dim, ir.SymbolicDim) else None for dim in declared]


def _declare_type(value: ir.Value, tensor: TensorType, input_dim_names: set[str | None]) -> bool:
    """Returns whether the declaration of `value` changed."""
    previous = (value.dtype, value.shape)
    declared_names = get_dim_names(value.shape, tensor.ndim)
    value.type = ir.TensorType(ir.DataType.from_numpy(tensor.dtype))
    value.shape = ir.Shape(
        [_to_onnx_dim(dim, name, input_dim_names) for dim, name in zip(tensor.shape, declared_names)]
    )
    return previous != (value.dtype, value.shape)


def _to_onnx_dim(dim: Dim, declared_name: str | None, input_dim_names: set[str | None]) -> int | str | None:
    if isinstance(dim, int):
        return dim
    if all(symbol.name in input_dim_names for symbol in dims.get_symbols(dim)):
        return dims.format_dim(dim, lambda symbol: symbol.name)
    return declared_name
