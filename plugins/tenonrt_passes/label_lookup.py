"""Makes a classifier with string labels output label indices, followed by a Gather, so that it can be compiled."""

import numpy as np
import onnx_ir as ir

from tenonrt.editing import add_constant, node_for_readers
from tenonrt.plugin import Node, Rewrite

_STRING_LABELS = "classlabels_strings"
_INTEGER_LABELS = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}
CLASSIFIERS = tuple(_INTEGER_LABELS)


def extract_label_lookup(rewrite: Rewrite, node: Node) -> bool:
    integer_labels = _INTEGER_LABELS[node.op_type]
    source = node.source
    if node.domain != "ai.onnx.ml" or not node.attributes.get(_STRING_LABELS) or node.attributes.get(integer_labels):
        return False
    labels = np.array(node.attributes[_STRING_LABELS], object)
    indices = source.outputs[0]
    del source.attributes[_STRING_LABELS]
    source.attributes[integer_labels] = ir.AttrInt64s(integer_labels, list(range(len(labels))))
    table = add_constant(rewrite, source.graph, labels, "labels")
    node_for_readers(rewrite, indices, ir.DataType.STRING, "Gather", [table, indices])
    indices.type = ir.TensorType(ir.DataType.INT64)
    return True
