"""Splits each encoder that has strings into a lookup of its input, FindIndices, and a node on the indices."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from tenonrt.editing import add_constant, replace_node
from tenonrt.plugin import Array, Namespace, Node, Rewrite, TensorType, operator
from tenonrt_ops.internal.nodes import DOMAIN, add_internal_node, get_parameters, list_typed_nodes
from tenonrt_ops.ml.encoders import category_mapper, label_encoder_1, label_encoder_2, one_hot_encoder, select_table
from tenonrt_ops.vocabulary import Vocabulary


def infer_find_indices_shape(x: TensorType, *, node: Node) -> TensorType:
    get_parameters(node).require_key_type(x)
    return TensorType(np.int64, x.shape)


def specialize_find_indices(x: TensorType, *, node: Node) -> Callable[..., Array] | None:
    vocabulary: Vocabulary = get_parameters(node)
    return partial(Vocabulary.find_string_indices, vocabulary) if x.dtype == object else None


@operator(
    "FindIndices", domain=DOMAIN, shape=infer_find_indices_shape, arithmetic=False, specialize=specialize_find_indices
)
def find_indices(xp: Namespace, x: Array, *, node: Node) -> Array:
    return get_parameters(node).find_indices(xp, x)


def extract_lookups(rewrite: Rewrite) -> bool:
    changes = []
    for node in list_typed_nodes(rewrite):
        if node.operator is one_hot_encoder:
            changes.append(_split_one_hot_encoder(rewrite, node))
        elif node.operator in (category_mapper, label_encoder_1, label_encoder_2):
            changes.append(_split_mapper(rewrite, node))
    return any(changes)


def _add_lookup(rewrite: Rewrite, node: Node, vocabulary: Vocabulary) -> ir.Value:
    x = node.source.inputs[0]
    assert x is not None
    return add_internal_node(rewrite, node.source, "FindIndices", [x], vocabulary)


def _split_one_hot_encoder(rewrite: Rewrite, node: Node) -> bool:
    """An unknown category becomes -1. If that is an error, the run on the unedited model names the string."""
    categories: Vocabulary = node.prepared
    if categories.keys.dtype != object:
        return False
    source = node.source
    source.replace_input_with(0, _add_lookup(rewrite, node, categories))
    del source.attributes["cats_strings"]
    source.attributes["cats_int64s"] = ir.AttrInt64s("cats_int64s", list(range(len(categories.keys))))
    return True


def _split_mapper(rewrite: Rewrite, node: Node) -> bool:
    x = node.input_types[0]
    assert x is not None
    keys, values = select_table(node.prepared, x.dtype)
    if x.dtype != object and values.dtype != object:
        return False
    table = add_constant(rewrite, node.source.graph, values, "values")
    return replace_node(rewrite, node.source, "Gather", [table, _add_lookup(rewrite, node, keys)])
