"""Restores names that optimization made unique, as onnxruntime checks those of a generation subgraph."""

from __future__ import annotations

import onnx_ir as ir

from tenonrt._graph.traversal import find_captured_values, get_model_graphs, subgraphs_of

ORIGINAL_NAME = "tenonrt.original_name"
"""The key, in a renamed value's `meta`, of its name in the source file."""


def restore_subgraph_signatures(model: ir.Model) -> ir.Model:
    """Returns `model`, or a copy in which the subgraphs of non-standard nodes have their input and output names."""
    if not _find_renamed_values(model):
        return model
    restored = model.clone()
    restored.meta.update(model.meta)  # It names the source's data files, which a save must not destroy.
    for value in _find_renamed_values(restored):
        value.name = value.meta[ORIGINAL_NAME]
    return restored


def _find_renamed_values(model: ir.Model) -> list[ir.Value]:
    """Omits a value whose original name would hide one that its subgraph captures."""
    nodes = [node for graph in get_model_graphs(model) for node in graph if node.domain]
    renamed_values = []
    for subgraph in (subgraph for node in nodes for subgraph in subgraphs_of(node)):
        captured_names = {value.name for value in find_captured_values(subgraph)}
        for value in (*subgraph.inputs, *subgraph.outputs):
            original_name = value.meta.get(ORIGINAL_NAME, value.name)
            if original_name != value.name and original_name not in captured_names:
                renamed_values.append(value)
    return renamed_values
