"""The type variables of a node's inputs, and the dtypes that each allows."""

from typing import NamedTuple

import onnx
import onnx_ir as ir

from tenonrt.plugin import Node


class TypeVariable(NamedTuple):
    input_indices: list[int]
    """The inputs that must have the same dtype."""
    allowed_types: frozenset[str]

    def allows(self, dtype: ir.DataType) -> bool:
        return f"tensor({dtype.name.lower()})" in self.allowed_types


def get_type_variables(node: Node) -> list[TypeVariable]:
    """Empty for an operator that onnx has no schema for. Omitted inputs are skipped."""
    if not onnx.defs.has(node.op_type, node.version, node.domain):
        return []
    formals = onnx.defs.get_schema(node.op_type, node.version, node.domain).inputs
    variables: dict[str, TypeVariable] = {}
    for index, value in enumerate(node.source.inputs):
        formal = formals[min(index, len(formals) - 1)]
        if value is not None and formal.is_homogeneous:
            variable = variables.setdefault(formal.type_str, TypeVariable([], frozenset(formal.types)))
            variable.input_indices.append(index)
    return list(variables.values())
