"""The optimized graph in a cache entry, from which a session builds new plans even if its model file is gone.

Its weights are the blocks that the plans use, so a packed weight is stored once, and a new plan shares it.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import onnx_ir as ir

from tenonrt._api.model_source import serialize_without_data
from tenonrt._formats.loader import load_model
from tenonrt._formats.onnx.serializer import find_large_initializers
from tenonrt._memory.weights import Weight, WeightForms


class StoredGraph(NamedTuple):
    model_bytes: bytes
    weights: dict[str, WeightForms]
    """By the name of each initializer that has no data in `model_bytes`."""


def export_graph(optimized_model: ir.Model) -> StoredGraph:
    model = optimized_model.clone()
    name_counts = Counter(name for graph in model.graphs() for name in graph.initializers)
    weights = {}
    for value, tensor in find_large_initializers(model):
        if value.name and name_counts[value.name] == 1:
            weight = tensor if isinstance(tensor, Weight) else Weight(tensor.numpy())
            weights[value.name] = weight.export_forms()
    values = [value for graph in model.graphs() for name, value in graph.initializers.items() if name in weights]
    return StoredGraph(serialize_without_data(model, values), weights)


def import_graph(stored: StoredGraph) -> ir.Model:
    model = load_model(stored.model_bytes, (), supplied_initializers=stored.weights)
    for graph in model.graphs():
        for name in graph.initializers.keys() & stored.weights.keys():
            graph.initializers[name].const_value = Weight.from_forms(stored.weights[name], name)
    return model
