"""Reads a model's metadata, inputs and outputs into the plain data of `signature`."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from tenonrt import errors
from tenonrt._api.input_validation import InputDeclaration
from tenonrt._api.signature import ModelInterface, ModelMetadata, NodeArg
from tenonrt._graph.shape_inference import TypedGraph, make_axis_symbol
from tenonrt._graph.traversal import values_defined
from tenonrt._shapes.containers import spell
from tenonrt._shapes.ir_types import from_ir
from tenonrt._shapes.symbolic import Dim

_MISSING_VERSION = (1 << 63) - 1  # As in onnxruntime.


def read_metadata(model: ir.Model) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name or "",
        graph_name=model.graph.name or "",
        domain=model.domain or "",
        description=model.doc_string or "",
        graph_description=model.graph.doc_string or "",
        version=_MISSING_VERSION if model.model_version is None else model.model_version,
        custom_metadata_map=dict(model.metadata_props),
    )


def read_interface(graph: ir.Graph, typed_graph: TypedGraph) -> ModelInterface:
    dim_names: dict[Dim, Any] = {
        make_axis_symbol(value, axis): dim for value in graph.inputs for axis, dim in enumerate(NodeArg.of(value).shape)
    }
    intermediates = [value for value in values_defined(graph) if not value.is_graph_output()]
    return ModelInterface(
        inputs=[NodeArg.of(value) for value in graph.inputs if not value.is_initializer()],
        overridable_initializers=[NodeArg.of(value) for value in graph.inputs if value.is_initializer()],
        outputs=[NodeArg.of(value, typed_graph.get_type(value), dim_names) for value in graph.outputs],
        intermediate_names=[value.name for value in intermediates if value.name],
        declarations=list(map(_read_declaration, graph.inputs)),
    )


def _read_declaration(value: ir.Value) -> InputDeclaration:
    declared_type = from_ir(value.type)
    if declared_type is None or "?" in spell(declared_type):
        raise errors.NotImplemented(f"The input {value.name!r} is of type {value.type}, which cannot be fed.")
    shape = None
    if value.shape is not None:
        shape = [dim.value if isinstance(dim, ir.SymbolicDim) else dim for dim in value.shape]
    return InputDeclaration(value.name or "", declared_type, shape, isinstance(value.type, ir.SparseTensorType))
