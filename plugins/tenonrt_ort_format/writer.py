"""Converts ONNX messages to the records of a `.ort` file, with everything that a minimal onnxruntime build needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import flatbuffers
import onnx
import onnx_ir as ir

import tenonrt
from tenonrt_ort_format.encoder import encode
from tenonrt_ort_format.header import IDENTIFIER, VERSION
from tenonrt_ort_format.kernel_type_resolver import OperatorSignature, build_resolver, get_operator_signature
from tenonrt_ort_format.normalization import get_subgraphs, normalize_model
from tenonrt_ort_format.schema import ATTRIBUTE_FIELDS, DIM_KINDS, TYPE_KINDS, Record

_UNSUPPORTED_HINT = "which a .ort file cannot hold. Save the model as ONNX."


def write_model(model: ir.Model, stream: BinaryIO) -> None:
    weights = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    size = sum(tensor.nbytes for tensor in weights if tensor)
    if size >= flatbuffers.Builder.MAX_BUFFER_SIZE:
        raise tenonrt.Fail(f"The model has {size} bytes of weights, {_UNSUPPORTED_HINT}")
    proto = normalize_model(model)
    converter = _GraphConverter({opset.domain: opset.version for opset in proto.opset_import})
    fields = _get_fields(proto) | {
        "graph": converter.convert_graph(proto.graph, {}),
        "graph_doc_string": proto.graph.doc_string,
    }
    root = {"version": str(VERSION), "model": fields, "resolver": build_resolver(converter.signatures)}
    stream.write(encode(root, "File", IDENTIFIER))


class _GraphConverter:
    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self.signatures: list[OperatorSignature] = []

    def convert_graph(self, graph: onnx.GraphProto, outer_types: Mapping[str, onnx.TypeProto]) -> Record:
        types = {**outer_types, **_collect_types(graph)}
        nodes = [self._convert_node(node, index, types) for index, node in enumerate(graph.node)]
        used = [name for node in nodes for part in ("input", "output") for name in node[part]]
        names = dict.fromkeys([*_list_defined_names(graph), *used, *(value.name for value in graph.output)])
        return _get_fields(graph) | {
            "value_info": [{"name": name, "type": _convert_type(types.get(name), name)} for name in names],
            "node": nodes,
            "node_count": len(nodes),
            "edges": _build_edges(nodes),
            "input": [value.name for value in graph.input],
            "output": [value.name for value in graph.output],
        }

    def _convert_node(self, node: onnx.NodeProto, index: int, types: Mapping[str, onnx.TypeProto]) -> Record:
        signature = get_operator_signature(node.domain, node.op_type, self._opsets.get(node.domain, 1))
        self.signatures.append(signature)
        attributes = {attribute.name: attribute for attribute in [*signature.default_attributes, *node.attribute]}
        return _get_fields(node) | {
            "since_version": signature.since_version,
            "index": index,
            "attribute": [self._convert_attribute(attribute, types) for attribute in attributes.values()],
            "input_counts": signature.get_input_counts(len(node.input)),
            "implicit_inputs": _find_implicit_inputs(node),
        }

    def _convert_attribute(self, attribute: onnx.AttributeProto, types: Mapping[str, onnx.TypeProto]) -> Record:
        if attribute.type not in ATTRIBUTE_FIELDS:
            raise tenonrt.InvalidArgument(f"The attribute {attribute.name!r} is a type, {_UNSUPPORTED_HINT}")
        field = ATTRIBUTE_FIELDS[attribute.type]
        value = getattr(attribute, field)
        if field == "g":
            value = self.convert_graph(value, types)
        elif field == "graphs":
            value = [self.convert_graph(graph, types) for graph in value]
        return {"name": attribute.name, "doc_string": attribute.doc_string, "type": attribute.type, field: value}


def _get_fields(message: Any) -> Record:
    return {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}


def _collect_types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    types = {}
    for tensor in graph.initializer:
        types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    for sparse in graph.sparse_initializer:
        types[sparse.values.name] = onnx.helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
    return types | {value.name: value.type for value in [*graph.value_info, *graph.output, *graph.input]}


def _list_defined_names(graph: onnx.GraphProto) -> list[str]:
    sources = [*graph.input, *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    return [*(source.name for source in sources), *(name for node in graph.node for name in node.output)]


def _find_implicit_inputs(node: onnx.NodeProto) -> list[str]:
    """The names of the outer values that the subgraphs of `node` capture."""
    captured = []
    for graph in get_subgraphs(node):
        local_names = {"", *_list_defined_names(graph)}
        for inner in graph.node:
            captured += [name for name in [*inner.input, *_find_implicit_inputs(inner)] if name not in local_names]
    return list(dict.fromkeys(captured))


def _build_edges(nodes: Sequence[Record]) -> list[Record]:
    producers = {name: (node["index"], index) for node in nodes for index, name in enumerate(node["output"]) if name}
    edges = [{"node": node["index"], "incoming": [], "outgoing": []} for node in nodes]
    for consumer, node in enumerate(nodes):
        for input_index, name in enumerate([*node["input"], *node["implicit_inputs"]]):
            if name in producers:
                producer, output_index = producers[name]
                edges[consumer]["incoming"].append((producer, output_index, input_index))
                edges[producer]["outgoing"].append((consumer, output_index, input_index))
    return edges


def _convert_type(value_type: onnx.TypeProto | None, name: str) -> Record | None:
    member = None if value_type is None else value_type.WhichOneof("value")
    if value_type is None or member is None:
        return None
    if member not in TYPE_KINDS.values():
        raise tenonrt.InvalidArgument(f"The type of {name!r} is {member.removesuffix('_type')}, {_UNSUPPORTED_HINT}")
    fields = {}
    for field, field_value in getattr(value_type, member).ListFields():
        if field.name == "shape":
            field_value = {"dim": [_convert_dim(dim) for dim in field_value.dim]}
        fields[field.name] = (
            _convert_type(field_value, name) if isinstance(field_value, onnx.TypeProto) else field_value
        )
    return {"denotation": value_type.denotation or None, "kind": _get_union_tag(TYPE_KINDS, member), "value": fields}


def _convert_dim(dim: onnx.TensorShapeProto.Dimension) -> Record:
    member = dim.WhichOneof("value")
    size = {"kind": _get_union_tag(DIM_KINDS, member), member: getattr(dim, member)} if member else {}
    return {"value": size, "denotation": dim.denotation or None}


def _get_union_tag(kinds: Mapping[int, str], member: str) -> int:
    return next(tag for tag, name in kinds.items() if name == member)
