"""Converts a `.ort` file to ONNX messages, which the core then loads like any other model."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

import tenonrt
from tenonrt.plugin import ModelSource, from_proto
from tenonrt_ort_format.header import IDENTIFIER, VERSION
from tenonrt_ort_format.schema import ATTRIBUTE_FIELDS, DIM_KINDS, SCHEMA, TYPE_KINDS, Record

_LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


def read_model(source: ModelSource) -> ir.Model:
    try:
        if source.head[4:8] != IDENTIFIER:
            raise ValueError(f"it lacks the identifier {IDENTIFIER.decode()}")
        root = SCHEMA.decode_root(source.stream, "File")
        if not 1 <= int(root["version"]) <= VERSION:
            raise tenonrt.Fail(f"The model in {source} has .ort version {root['version']}, but the last is {VERSION}.")
        # Of initializers that share a name, the last one counts.
        initializers = {tensor["name"]: tensor for tensor in root["model"]["graph"].get("initializer", ())}
        raw_data = {name: tensor.pop("raw_data") for name, tensor in initializers.items() if _is_numeric(tensor)}
        return from_proto(_convert_model(root["model"]), raw_data, source)
    except KeyError as error:
        raise tenonrt.Fail(f"Expected a .ort model in {source}, but it lacks {error}. Is it damaged?") from None
    except (ValueError, tenonrt.InvalidGraph, tenonrt.InvalidProtobuf) as error:
        raise tenonrt.Fail(f"Expected a .ort model in {source}, but {str(error).rstrip('.')}. Is it damaged?") from None


def _is_numeric(tensor: Record) -> bool:
    return tensor.get("data_type") != onnx.TensorProto.STRING


def _select_fields(record: Record, names: str) -> Record:
    return {name: record[name] for name in names.split() if name in record}


def _convert_model(model: Record) -> onnx.ModelProto:
    fields = _select_fields(
        model, "ir_version producer_name producer_version domain model_version doc_string metadata_props"
    )
    graph = _convert_graph(model["graph"]) | {"doc_string": model.get("graph_doc_string")}
    return onnx.ModelProto(**fields, opset_import=model["opset_import"], graph=graph)


def _convert_graph(graph: Record) -> Record:
    values = {value.get("name"): _convert_value_info(value) for value in graph.get("value_info", ())}
    nodes = sorted(graph.get("node", ()), key=lambda node: node.get("index", 0))
    inputs = graph.get("input", ())
    outputs = graph.get("output", ())
    intermediates = [name for node in nodes for name in node.get("output", ()) if name and name not in outputs]
    return {
        "node": [_convert_node(node) for node in nodes],
        "input": [values[name] for name in inputs],
        "output": [values[name] for name in outputs],
        "value_info": [values[name] for name in intermediates],
        "initializer": [_convert_tensor(tensor) for tensor in graph.get("initializer", ())],
        "sparse_initializer": [_convert_sparse_tensor(tensor) for tensor in graph.get("sparse_initializer", ())],
    }


def _convert_node(node: Record) -> Record:
    if node.get("domain") in _LAYOUT_DOMAINS:
        raise tenonrt.NotImplemented(
            f"{node['op_type']} {node.get('name', '')!r} of {node['domain']} holds weights laid out for one processor. "
            "Save the model again with graph_optimization_level at ORT_ENABLE_EXTENDED or below, or use its .onnx file."
        )
    attributes = [_convert_attribute(attribute) for attribute in node.get("attribute", ())]
    return _select_fields(node, "name doc_string domain input output") | {
        "op_type": node["op_type"],
        "attribute": attributes,
    }


def _convert_attribute(attribute: Record) -> Record:
    if attribute["type"] not in ATTRIBUTE_FIELDS:
        raise ValueError(f"the attribute {attribute['name']!r} has an unknown type")
    field = ATTRIBUTE_FIELDS[attribute["type"]]
    value: Any = attribute.get(field, 0) if field in ("f", "i") else attribute[field]
    if field == "t":
        value = _convert_tensor(value)
    elif field == "g":
        value = _convert_graph(value)
    elif field == "tensors":
        value = [_convert_tensor(tensor) for tensor in value]
    elif field == "graphs":
        value = [_convert_graph(graph) for graph in value]
    return _select_fields(attribute, "name doc_string type") | {field: value}


def _convert_tensor(tensor: Record) -> Record:
    data = {"raw_data": tensor["raw_data"].tobytes()} if "raw_data" in tensor and _is_numeric(tensor) else {}
    return _select_fields(tensor, "name doc_string dims data_type string_data") | data


def _convert_sparse_tensor(sparse: Record) -> Record:
    return {
        "values": _convert_tensor(sparse["values"]),
        "indices": _convert_tensor(sparse["indices"]),
        "dims": sparse["dims"],
    }


def _convert_value_info(value: Record) -> Record:
    return value | {"type": _convert_type(value["type"])} if "type" in value else value


def _convert_type(value_type: Record) -> Record:
    fields = dict(value_type["value"])
    for name, field_value in fields.items():
        if name == "shape":
            fields[name] = {"dim": [_convert_dim(dim) for dim in field_value.get("dim", ())]}
        elif isinstance(field_value, dict):
            fields[name] = _convert_type(field_value)
    return _select_fields(value_type, "denotation") | {TYPE_KINDS[value_type["kind"]]: fields}


def _convert_dim(dim: Record) -> Record:
    dim_value = {"dim_value": 0, "dim_param": ""} | dim.get("value", {})
    return _select_fields(dim, "denotation") | _select_fields(dim_value, DIM_KINDS.get(dim_value.get("kind", 0), ""))
