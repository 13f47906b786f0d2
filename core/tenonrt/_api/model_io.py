"""Loads, validates and saves a model without a session."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from tenonrt._formats import loader
from tenonrt._formats.format import find_format
from tenonrt._formats.loader import PathOrBytes
from tenonrt._formats.onnx.reader import ONNX
from tenonrt._formats.onnx.serializer import DEFAULT_MIN_EXTERNAL_BYTES, write_onnx
from tenonrt._graph.resolved_node import describe_node
from tenonrt._graph.rewriter import Rewrite
from tenonrt._graph.subgraph_signatures import restore_subgraph_signatures
from tenonrt._graph.traversal import get_model_graphs, get_root_graphs, values_defined
from tenonrt._graph.validation import find_use_before_definition, validate_types
from tenonrt._plugins import registry
from tenonrt._shapes.containers import spell
from tenonrt._shapes.ir_types import from_ir
from tenonrt._support.atomic_write import replacing
from tenonrt.errors import Fail, InvalidArgument, InvalidGraph


def load_model(model: PathOrBytes | onnx.ModelProto) -> ir.Model:
    """Loads `model` as a session does: in any installed format, with its external data, topologically sorted."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return loader.load_model(source, registry.get_registry().formats)


@np.errstate(all="ignore")
def check_model(model: PathOrBytes | onnx.ModelProto | ir.Model) -> None:
    """Raises `InvalidGraph`, with the node and the cause, if the model breaks a rule of ONNX.

    It is stricter than a session, which accepts a missing opset import and a wrongly declared output type.
    """
    model = model if isinstance(model, ir.Model) else load_model(model)
    for body in get_root_graphs(model):
        violation = find_use_before_definition(body)
        if violation:
            raise InvalidGraph(f"{violation}.")
        for node in body.all_nodes():
            if node.domain not in body.opset_imports:
                raise InvalidGraph(f"{describe_node(node)} is of the domain {node.domain!r}, which is not imported.")
    for graph in get_model_graphs(model):
        _validate_names(graph)
    typed_graph = validate_types(Rewrite(model, registry.get_registry().operators))
    for value in model.graph.outputs:
        declared = spell(from_ir(value.type))
        actual = spell(typed_graph.get_type(value))
        if "?" not in declared + actual and declared not in (actual, f"optional({actual})"):
            raise InvalidGraph(f"The output {value.name!r} is declared as {declared}, but is {actual}.")


def _validate_names(graph: ir.Graph) -> None:
    values = values_defined(graph)
    for value in values:
        if not value.name and (value.uses() or value.is_graph_output()):
            raise InvalidGraph(f"A value that is in use in the graph {graph.name!r} has no name.")
        if value.is_initializer() and value.const_value is None:
            raise InvalidGraph(f"The initializer {value.name!r} has no tensor.")
    for name, count in Counter(value.name for value in values).items():
        if name and count > 1:
            raise InvalidGraph(f"The graph {graph.name!r} has {count} values named {name!r}.")


@np.errstate(all="ignore")
def save_model(
    model: ir.Model,
    path: str | os.PathLike[str],
    *,
    external_data: str | None = None,
    format_name: str = "",
    min_external_bytes: int = DEFAULT_MIN_EXTERNAL_BYTES,
) -> None:
    """Writes the format `format_name`, or else the one that the extension of `path` names, or else ONNX.

    In ONNX, initializers of at least `min_external_bytes` go to the file `external_data` beside the model. By default
    there is such a file only for a model above 2 GiB.
    """
    path = Path(path)
    formats = [*(candidate for candidate in registry.get_registry().formats if candidate.save), ONNX]
    if format_name:
        model_format = find_format(formats, format_name)
    else:
        model_format = next((candidate for candidate in formats if candidate.has_name(path.suffix[1:])), ONNX)
    if model_format.save is not None and external_data is not None:
        raise InvalidArgument(
            f"The format {model_format.name!r} has no data file, but {external_data!r} was asked for."
        )
    model = restore_subgraph_signatures(model)
    try:
        if model_format.save is None:
            write_onnx(model, path, external_data, min_external_bytes)
        else:
            with replacing(path) as stream:
                model_format.save(model, stream)
    except OSError as error:
        raise Fail(f"The model cannot be written to {str(path)!r}: {error.strerror or error}.") from None
