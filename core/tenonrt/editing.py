"""Graph edits for passes. docs/writing-passes.md describes each."""

from tenonrt._graph.editing import (
    FIRST_OPSET_WITH_BFLOAT16,
    add_constant,
    add_node,
    add_output_node,
    bypass,
    cast_for_readers,
    is_used,
    node_for_readers,
    redeclare_dtypes,
    release,
    remove,
    replace_node,
    replace_with_constants,
)

__all__ = [
    "FIRST_OPSET_WITH_BFLOAT16",
    "add_constant",
    "add_node",
    "add_output_node",
    "bypass",
    "cast_for_readers",
    "is_used",
    "node_for_readers",
    "redeclare_dtypes",
    "release",
    "remove",
    "replace_node",
    "replace_with_constants",
]
