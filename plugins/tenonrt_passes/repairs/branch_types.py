"""Makes the branches of an If agree on each output's dtype, and declares on the If a shape that covers both.

The branch with the narrower dtype is cast, by the rule for operands. Requires that both dtypes are known. A dim on
which the branches differ becomes dynamic, and the rank becomes unknown if they differ in rank.
"""

import onnx_ir as ir

from tenonrt.editing import add_output_node
from tenonrt.matching import dtype_of
from tenonrt.plugin import Node, Rewrite, TensorType, subgraphs_of
from tenonrt_passes.on_demand.shape_annotation import get_dim_names
from tenonrt_passes.repairs.operand_types import promote_dtypes


def merge_branch_types(rewrite: Rewrite, node: Node) -> bool:
    branches = subgraphs_of(node.source)
    for index, output in enumerate(node.outputs):
        dtypes = [dtype_of(rewrite, branch.outputs[index]) for branch in branches]
        dtype = dtypes[0] if dtypes[0] == dtypes[1] else promote_dtypes(dtypes)
        if dtype is None:
            continue
        for branch, branch_dtype in zip(branches, dtypes):
            value = branch.outputs[index]
            _declare_type(rewrite, value, branch_dtype or dtype, _infer_shape(rewrite, value))
            if branch_dtype != dtype:
                rewrite.notes.append(f"cast {value.name!r} to {dtype.name.lower()} for {node}")
                add_output_node(rewrite, branch, index, "Cast", value, to=dtype)
        _declare_type(
            rewrite, output, dtype, _merge_shapes(output.shape, *(branch.outputs[index].shape for branch in branches))
        )
    return bool(rewrite.notes)


def _infer_shape(rewrite: Rewrite, value: ir.Value) -> ir.Shape | None:
    """The inferred shape, with the declared names for its dynamic dims."""
    tensor = rewrite.type_of(value)
    if not isinstance(tensor, TensorType):
        return value.shape
    names = get_dim_names(value.shape, tensor.ndim)
    return ir.Shape([dim if isinstance(dim, int) else name for dim, name in zip(tensor.shape, names)])


def _merge_shapes(declared: ir.Shape | None, a: ir.Shape | None, b: ir.Shape | None) -> ir.Shape | None:
    """The most specific shape that covers `a` and `b`, with the `declared` names for the dims in which they differ."""
    if a is None or b is None:
        return declared
    if len(a) != len(b):
        return None
    names = get_dim_names(declared, len(a))
    return ir.Shape([a_dim if a_dim == b_dim else name for a_dim, b_dim, name in zip(a, b, names)])


def _declare_type(rewrite: Rewrite, value: ir.Value, dtype: ir.DataType, shape: ir.Shape | None) -> None:
    if (value.dtype, value.shape) != (dtype, shape):
        value.type = ir.TensorType(dtype)
        value.shape = shape
        rewrite.notes.append(f"declared {value.name!r} as {value.type}{'' if shape is None else shape}")
