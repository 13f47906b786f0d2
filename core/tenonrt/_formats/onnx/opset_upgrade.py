"""Upgrades a model to the oldest supported opset, with onnx's version converter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
from numpy.typing import NDArray

from tenonrt import errors
from tenonrt._ops.schema import OLDEST_OPSET, find_schema

_MAX_INLINED_BYTES = 1024
_UNCONVERTED_DOMAIN = "tenonrt.unconverted"
"""The converter rejects a node of the default domain with no schema, such as ImageScaler, but skips other domains."""


def upgrade_opset(model: onnx.ModelProto, raw_data: Mapping[str, NDArray[np.uint8]]) -> onnx.ModelProto:
    """Converts `model` if an operator differs in `OLDEST_OPSET`. `raw_data` has the bytes of its initializers."""
    version = next((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), OLDEST_OPSET)
    if version >= OLDEST_OPSET:
        return model
    if not any(_has_changed_since(node.op_type, version) for node in _walk_nodes(model.graph, "")):
        return model
    from onnx import version_converter  # Few models need it, so its import is deferred.

    for tensor in model.graph.initializer:  # The converter infers shapes, for which it reads small operands.
        if tensor.name in raw_data and raw_data[tensor.name].size <= _MAX_INLINED_BYTES:
            tensor.raw_data = raw_data[tensor.name].tobytes()
    model.opset_import.add(domain=_UNCONVERTED_DOMAIN, version=1)
    for node in _walk_nodes(model.graph, ""):
        if not onnx.defs.has(node.op_type, OLDEST_OPSET):
            node.domain = _UNCONVERTED_DOMAIN
    try:
        converted = version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:
        raise errors.NotImplemented(
            f"The model has opset {version}, and onnx cannot convert it to {OLDEST_OPSET}: {error}. Export it again."
        ) from None
    for node in _walk_nodes(converted.graph, _UNCONVERTED_DOMAIN):
        node.domain = ""
    converted.opset_import.remove(onnx.helper.make_opsetid(_UNCONVERTED_DOMAIN, 1))
    return converted


def _walk_nodes(graph: onnx.GraphProto, domain: str) -> Iterator[onnx.NodeProto]:
    """Yields the nodes of `domain` in `graph` and its subgraphs."""
    for node in graph.node:
        if node.domain.removeprefix("ai.onnx") == domain:
            yield node
        for attribute in node.attribute:
            yield from _walk_nodes(attribute.g, domain)


def _has_changed_since(op_type: str, version: int) -> bool:
    old_schema = find_schema("", op_type, version)
    new_schema = find_schema("", op_type, OLDEST_OPSET)
    return old_schema is not None and new_schema is not None and old_schema.since != new_schema.since
