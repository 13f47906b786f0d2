"""Rewrites what onnx-ir cannot represent, which is map types and sparse tensors, and restores them when saving."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import numpy_helper

from tenonrt._formats.onnx.duplicate_initializers import remove_shadowed_initializers
from tenonrt._shapes.ir_types import MAP_DOMAIN, from_ir
from tenonrt._shapes.limits import MAX_FOLDED_BYTES, MAX_TYPE_NESTING
from tenonrt._support.sparse import create_zeros, flatten_coo_indices
from tenonrt.errors import InvalidGraph, InvalidProtobuf

_SPARSE_METADATA_KEY = "tenonrt.sparse"


def lower_proto(model: onnx.ModelProto) -> None:
    """Makes sparse tensors dense, and encodes map types as opaque types, in place."""
    free_bytes = MAX_FOLDED_BYTES

    def to_dense_proto(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        nonlocal free_bytes
        array = _to_dense_array(sparse, free_bytes)
        free_bytes -= array.nbytes
        return numpy_helper.from_array(array, sparse.values.name)

    for message in _walk_messages(model):
        if isinstance(message, onnx.GraphProto):
            remove_shadowed_initializers(message)
            for sparse in message.sparse_initializer:
                message.initializer.append(to_dense_proto(sparse))
                message.initializer[-1].metadata_props.add(key=_SPARSE_METADATA_KEY)
            message.ClearField("sparse_initializer")
        elif isinstance(message, onnx.AttributeProto) and message.HasField("sparse_tensor"):
            name = "value" if message.name == "sparse_value" else message.name
            message.CopyFrom(onnx.helper.make_attribute(name, to_dense_proto(message.sparse_tensor)))
        elif isinstance(message, onnx.TypeProto) and message.HasField("map_type"):
            message.opaque_type.MergeFrom(_encode_map_type(message.map_type))


def restore_proto(model: onnx.ModelProto) -> None:
    """Reverses `lower_proto` for sparse initializers and map types, in place."""
    for message in _walk_messages(model):
        if isinstance(message, onnx.GraphProto):
            for index in reversed(range(len(message.initializer))):
                if was_sparse(message.initializer[index].metadata_props):
                    message.sparse_initializer.append(_to_sparse_proto(message.initializer.pop(index)))
        elif isinstance(message, onnx.TypeProto) and message.opaque_type.domain == MAP_DOMAIN:
            message.map_type.MergeFromString(bytes.fromhex(message.opaque_type.name))


def was_sparse(metadata_props: Iterable[Any]) -> bool:
    """Takes the metadata of either a `TensorProto` or an onnx-ir tensor."""
    return any(getattr(entry, "key", entry) == _SPARSE_METADATA_KEY for entry in metadata_props)


def _walk_messages(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.AttributeProto | onnx.TypeProto]:
    """Yields every graph, every attribute, and the innermost element type of every type."""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for body in bodies:  # Subgraphs are appended during the iteration.
        value_infos = list(body.value_info)
        if isinstance(body, onnx.GraphProto):
            yield body
            value_infos += [*body.input, *body.output]
        yield from (_get_innermost_type(value_info.type) for value_info in value_infos)
        for node in body.node:
            if bytes in (type(node.op_type), type(node.domain)):  # Protobuf returns invalid UTF-8 as bytes.
                raise InvalidProtobuf(f"The model is damaged: {node.op_type!r} of {node.domain!r} is not UTF-8.")
            for attribute in node.attribute:
                yield attribute
                if attribute.HasField("g"):
                    bodies.append(attribute.g)
                elif attribute.HasField("tp"):
                    yield _get_innermost_type(attribute.tp)


def _get_innermost_type(type_proto: onnx.TypeProto) -> onnx.TypeProto:
    for _ in range(MAX_TYPE_NESTING + 1):
        field_name = type_proto.WhichOneof("value")
        if field_name not in ("sequence_type", "optional_type"):
            return type_proto
        type_proto = getattr(type_proto, field_name).elem_type
    raise InvalidGraph(f"A type nests sequences and optionals over {MAX_TYPE_NESTING} deep, which is the limit.")


def _encode_map_type(map_type: onnx.TypeProto.Map) -> onnx.TypeProto.Opaque:
    name = map_type.SerializeToString().hex()
    try:
        from_ir(ir.OpaqueType(domain=MAP_DOMAIN, name=name))
    except (ValueError, ir.serde.SerdeError):
        description = " ".join(str(map_type).split())
        raise InvalidGraph(f"The map type {description!r} is invalid, or holds another map.") from None
    return onnx.TypeProto.Opaque(domain=MAP_DOMAIN, name=name)


def _to_dense_array(sparse: onnx.SparseTensorProto, max_bytes: int) -> NDArray[Any]:
    try:
        if any(map(onnx.external_data_helper.uses_external_data, (sparse.values, sparse.indices))):
            raise ValueError("its values and indices must be stored in the model itself")
        values = numpy_helper.to_array(sparse.values)
        indices = numpy_helper.to_array(sparse.indices)
        shape = tuple(sparse.dims)
        if math.prod(shape) * values.itemsize > max_bytes:
            limit_gib = MAX_FOLDED_BYTES >> 30
            raise ValueError(f"a model's sparse tensors may take {limit_gib} GiB in all once they are dense")
        dense = create_zeros(shape, values.dtype)
        dense.reshape(-1)[flatten_coo_indices(shape, values.shape, indices)] = values
        return dense
    except (ValueError, TypeError, KeyError, MemoryError) as error:
        name = sparse.values.name
        raise InvalidGraph(f"The sparse tensor {name!r} of shape {list(sparse.dims)} is invalid: {error}") from None


def _to_sparse_proto(tensor: onnx.TensorProto) -> onnx.SparseTensorProto:
    dense = numpy_helper.to_array(tensor).ravel()
    indices = np.flatnonzero(dense)
    values = numpy_helper.from_array(dense[indices], tensor.name)
    return onnx.helper.make_sparse_tensor(values, numpy_helper.from_array(indices), tensor.dims)
