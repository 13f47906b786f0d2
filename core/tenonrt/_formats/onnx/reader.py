"""Reads an ONNX file into an onnx-ir model whose tensors are all `Weight`s."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray

from tenonrt import errors
from tenonrt._formats.format import ModelFormat, ModelSource
from tenonrt._formats.onnx.constant_nodes import lift_constants
from tenonrt._formats.onnx.data_paths import get_data_directory
from tenonrt._formats.onnx.duplicate_initializers import check_initializers_not_redefined
from tenonrt._formats.onnx.external_data import read_external_data
from tenonrt._formats.onnx.opset_upgrade import upgrade_opset
from tenonrt._formats.onnx.proto_adapter import lower_proto
from tenonrt._formats.onnx.size_limits import check_model_size
from tenonrt._formats.onnx.wire_format import ModelSplitter
from tenonrt._graph.traversal import get_model_graphs, values_defined
from tenonrt._memory.weights import Weight

SOURCE_FILE = "source_file"
"""The key, in a model's `meta`, of the absolute path of its file."""
DATA_FILES = "data_files"
"""The key, in a model's `meta`, of the absolute paths of the data files that its tensors were read from."""


def load_onnx(source: ModelSource) -> ir.Model:
    try:
        splitter = ModelSplitter(source.stream)
        proto = onnx.ModelProto.FromString(splitter.stripped_model)
    except (ValueError, DecodeError) as error:
        raise errors.InvalidProtobuf(f"Expected an ONNX model in {source}, but {error}.") from None
    if not proto.HasField("graph"):
        raise errors.EmptyModel(f"Expected an ONNX model in {source}, but it holds no graph.")
    if not proto.opset_import:
        raise errors.InvalidProtobuf(f"The model in {source} names no opset. Is the file truncated?")
    last_indices = {tensor.name: index for index, tensor in enumerate(proto.graph.initializer)}
    raw_data = {name: splitter.raw_data[index] for name, index in last_indices.items() if index in splitter.raw_data}
    return from_proto(proto, raw_data, source)


def from_proto(proto: onnx.ModelProto, raw_data: Mapping[str, NDArray[np.uint8]], source: ModelSource) -> ir.Model:
    """Converts `proto`, which it consumes. `raw_data` has the bytes of the main graph's initializers that hold none.

    Of several initializers with one name the last is used, so `raw_data` must not have the bytes of an earlier one.
    """
    sparse_names = {sparse.values.name for sparse in proto.graph.sparse_initializer}
    raw_data = {name: data for name, data in raw_data.items() if name not in sparse_names}
    lower_proto(proto)
    check_model_size(proto)
    proto = upgrade_opset(proto, raw_data)
    if source.will_optimize:
        lift_constants(proto.graph)
    model = _deserialize_model(proto, source)
    _convert_tensors(model, raw_data, source)
    _escape_names(model)
    return model


def find_tensor_attributes(model: ir.Model, graphs: Iterable[ir.Graph]) -> list[tuple[Any, ir.Attr]]:
    """Returns an (owner, attribute) pair for each tensor attribute of a function of `model` or a node of `graphs`."""
    owners: list[Any] = [*model.functions.values(), *(node for graph in graphs for node in graph)]
    return [
        (owner, attribute)
        for owner in owners
        for attribute in owner.attributes.data.values()
        if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref()
    ]


def _deserialize_model(proto: onnx.ModelProto, source: ModelSource) -> ir.Model:
    try:
        return ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError) as error:
        check_initializers_not_redefined(proto.graph)  # onnx-ir's own message fails on a tensor with no data.
        cause = _find_root_cause(error)
        error_class = errors.NotImplemented if isinstance(cause, NotImplementedError) else errors.InvalidGraph
        raise error_class(f"The model in {source} cannot be loaded: {cause}") from None


def _find_root_cause(error: BaseException) -> BaseException:
    cause = error.__cause__ or error.__context__
    return error if cause is None else _find_root_cause(cause)


def _convert_tensors(model: ir.Model, raw_data: Mapping[str, NDArray[np.uint8]], source: ModelSource) -> None:
    """Replaces each tensor with a `Weight`. One surviving protobuf message would keep the whole file in memory."""
    graphs = get_model_graphs(model)
    initializers = _find_initializers_to_load(graphs, source)
    attributes = find_tensor_attributes(model, graphs)
    tensors = [*(value.const_value for value in initializers), *(attribute.value for _, attribute in attributes)]
    external_tensors = [tensor for tensor in tensors if type(tensor) is ir.ExternalTensor]
    external_data = read_external_data(external_tensors, source)

    locations = {os.fspath(tensor.location) for tensor in external_tensors}
    locations = {location for location in locations if source.find_data_file(location) is None}
    model.meta[SOURCE_FILE] = source.path and source.path.absolute()
    model.meta[DATA_FILES] = {get_data_directory(source, location).absolute() / location for location in locations}

    for value in initializers:
        assert value.const_value is not None
        inline_data = raw_data.get(value.name or "") if value.graph is model.graph else None
        value.const_value = _to_weight(value.const_value, external_data.get(id(value.const_value), inline_data))
    for owner, attribute in attributes:
        weight = _to_weight(attribute.value, external_data.get(id(attribute.value)))
        owner.attributes[attribute.name] = ir.AttrTensor(attribute.name, weight)


def _find_initializers_to_load(graphs: Iterable[ir.Graph], source: ModelSource) -> list[ir.Value]:
    """Returns every initializer, except the external ones that the caller supplies."""
    initializers = [value for graph in graphs for value in graph.initializers.values()]
    outermost_by_name = {value.name: value for value in reversed(initializers)}
    supplied = {outermost_by_name.get(name) for name in source.supplied_initializers}
    return [
        value for value in initializers if not (value in supplied and isinstance(value.const_value, ir.ExternalTensor))
    ]


def _escape_names(model: ir.Model) -> None:
    """Protobuf returns a name that is not valid UTF-8 as bytes."""
    for graph in get_model_graphs(model):
        named_objects: list[Any] = [graph, *graph, *values_defined(graph)]
        for named in named_objects:
            if type(named.name) is bytes:
                named.name = named.name.decode(errors="backslashreplace")


def _to_weight(tensor: ir.TensorProtocol, data: NDArray[np.uint8] | None) -> Weight:
    """`data` has the bytes of `tensor`, if they are stored outside it."""
    try:
        proto = tensor.raw if type(tensor) is ir.serde.TensorProtoTensor else None
        shape = tensor.shape.numpy() if proto is None else tuple(proto.dims)
        if min(shape, default=0) < 0:
            raise ValueError("a dim is negative")
        if data is None and proto is not None and proto.HasField("raw_data"):
            data = np.frombuffer(proto.raw_data, np.uint8)
        array = _decode_typed_fields(tensor) if data is None else _decode_raw_data(tensor, shape, data)
        weight = Weight(array, tensor.name)
        weight.metadata_props.update(tensor.metadata_props)
        return weight
    except (ValueError, TypeError, AssertionError) as error:  # onnx-ir asserts that the data is in the right field.
        raise errors.InvalidGraph(f"The tensor {tensor.name!r} of shape {tensor.shape} is invalid: {error}") from None


def _decode_typed_fields(tensor: ir.TensorProtocol) -> NDArray[Any]:
    if isinstance(tensor, ir.serde.TensorProtoTensor) and tensor.size:
        field_names = [field.name for field, _ in tensor.raw.ListFields()]
        if not any(name.endswith("_data") for name in field_names):  # onnx-ir would return zeros.
            raise ValueError("it has no data")
    array = tensor.numpy()
    if tensor.dtype == ir.DataType.STRING:
        return np.array([text.decode() for text in array.flat], object).reshape(array.shape)
    return array


def _decode_raw_data(tensor: ir.TensorProtocol, shape: Sequence[int], data: NDArray[np.uint8]) -> NDArray[Any]:
    """Returns a view of `data`, unless the elements are smaller than a byte and must be unpacked."""
    expected_bytes = (math.prod(shape) * tensor.dtype.bitwidth + 7) // 8
    if data.size != expected_bytes:
        raise ValueError(f"it has {data.size} bytes of data, but its shape needs {expected_bytes}")
    if tensor.dtype.bitwidth < 8:
        packed = onnx.TensorProto(data_type=tensor.dtype, dims=shape, raw_data=data.tobytes())
        return ir.serde.deserialize_tensor(packed).numpy()
    return data.view(tensor.dtype.numpy()).reshape(shape)


ONNX = ModelFormat("onnx", lambda source: True, load_onnx, cacheable=True)
