"""Writes a model as an ONNX file, atomically: another process sees either the old model or the new one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import BinaryIO

import onnx
import onnx_ir as ir

from tenonrt._formats.onnx.proto_adapter import restore_proto, was_sparse
from tenonrt._formats.onnx.reader import DATA_FILES, SOURCE_FILE, find_tensor_attributes
from tenonrt._graph.traversal import get_model_graphs
from tenonrt._memory.weights import Weight
from tenonrt._support.atomic_write import TemporaryFiles, replacing, resolve_target
from tenonrt.errors import InvalidArgument

INLINE_LIMIT = (2 << 30) - (64 << 20)
"""Protobuf's limit of 2 GiB, less a margin for the nodes."""
DEFAULT_MIN_EXTERNAL_BYTES = 1024
_ALIGNMENT = 64


def to_proto(model: ir.Model) -> onnx.ModelProto:
    model = model.clone()
    graphs = get_model_graphs(model)
    for graph in graphs:
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = _to_serializable(value.const_value)
    for owner, attribute in find_tensor_attributes(model, graphs):
        owner.attributes[attribute.name] = ir.AttrTensor(attribute.name, _to_serializable(attribute.value))
    proto = ir.to_proto(model)
    restore_proto(proto)
    return proto


def write_onnx(model: ir.Model, path: Path, external_data: str | None, min_external_bytes: int) -> None:
    """`external_data` is the location of the data file. If it is None, only a model above `INLINE_LIMIT` gets one."""
    if external_data is None and sum(tensor.nbytes for _, tensor in find_large_initializers(model)) > INLINE_LIMIT:
        external_data = f"{path.name}.data"
    _check_source_data_is_preserved(model, path, external_data)
    if external_data is None:
        with replacing(path) as stream:
            stream.write(to_proto(model).SerializeToString())
        return
    location = PurePath(external_data)
    if location.is_absolute() or ".." in location.parts or not location.name or path.parent / location == path:
        raise InvalidArgument(f"The data file {external_data!r} must be another file in the model's directory.")
    _write_with_data_file(model, path, external_data, min_external_bytes)


def serialize_with_data_file(model: ir.Model, location: str, data_stream: BinaryIO) -> bytes:
    """Writes the large initializers to `data_stream`, and returns a model that reads them from the file `location`."""
    offsets = _write_data_file(model, data_stream, DEFAULT_MIN_EXTERNAL_BYTES)
    return serialize_exactly(_externalize_data(model, location, offsets, DEFAULT_MIN_EXTERNAL_BYTES))


def serialize_exactly(model: ir.Model) -> bytes:
    """Unlike `to_proto`, it keeps a `model_version` of 0, which onnx-ir omits."""
    proto = to_proto(model)
    if model.model_version is not None:
        proto.model_version = model.model_version
    return proto.SerializeToString()


def find_large_initializers(
    model: ir.Model, min_bytes: int = DEFAULT_MIN_EXTERNAL_BYTES
) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Yields the initializers that belong in a data file, each with its tensor."""
    for graph in model.graphs():
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor is None or tensor.dtype == ir.DataType.STRING or was_sparse(tensor.metadata_props):
                continue
            if tensor.nbytes >= min_bytes:
                yield value, tensor


def _to_serializable(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, Weight) or tensor.dtype != ir.DataType.STRING:
        return tensor
    encoded = [text.encode() for text in tensor.numpy().flat]
    return ir.StringTensor(encoded, shape=tensor.shape, name=tensor.name, metadata_props=tensor.metadata_props)


def _check_source_data_is_preserved(model: ir.Model, path: Path, external_data: str | None) -> None:
    """The data files that `model` was loaded from may be replaced only together with its source file."""
    source = model.meta.get(SOURCE_FILE)
    if source is None or source.resolve() == path.resolve():
        return
    data_files = {data_file.resolve() for data_file in model.meta[DATA_FILES]}
    targets = [path] if external_data is None else [path, path.parent / external_data]
    for target in targets:
        if target.resolve() in data_files:
            raise InvalidArgument(
                f"Writing {str(target)!r} would destroy the weights of {str(source)!r}. Name another file."
            )


def _resolve_targets(path: Path, location: str) -> tuple[Path, Path]:
    """Returns the targets of the model and its data file. The model must load both from `path` and from its target."""
    model_target = resolve_target(path)
    data_target = resolve_target(path.parent / location)
    if model_target is None or data_target is None or model_target == data_target:
        raise InvalidArgument(f"The model {str(path)!r} and its data file {location!r} must be two regular files.")
    directory = model_target.parent
    if data_target != (directory / location).resolve() or not data_target.is_relative_to(directory):
        raise InvalidArgument(
            f"A symbolic link separates the model {str(model_target)!r} from its data file {str(data_target)!r}. Save "
            "to the model's real path, with the data file in the same directory."
        )
    return model_target, data_target


def _write_with_data_file(model: ir.Model, path: Path, location: str, min_bytes: int) -> None:
    """No system call replaces two files atomically, so an existing model and data file are replaced in three renames.

    The first installs an interim model that reads the new data under a temporary name. The second replaces the data
    file, and the third installs the final model. A valid model exists after each.
    """
    model_target, data_target = _resolve_targets(path, location)
    with TemporaryFiles() as temporary_files:
        with temporary_files.open(data_target) as (new_data, stream):
            offsets = _write_data_file(model, stream, min_bytes)

        def write_temporary_model(data_location: str) -> Path:
            with temporary_files.open(model_target) as (temporary_path, stream):
                stream.write(to_proto(_externalize_data(model, data_location, offsets, min_bytes)).SerializeToString())
            return temporary_path

        final_model = write_temporary_model(location)
        if not (model_target.exists() and data_target.exists()):
            new_data.replace(data_target)
            final_model.replace(model_target)
            return
        interim_data = temporary_files.duplicate(new_data, path.parent / location)
        interim_model = write_temporary_model(PurePath(location).with_name(interim_data.name).as_posix())
        with temporary_files.keep_on_error(interim_data):
            interim_model.replace(model_target)
            new_data.replace(data_target)
            final_model.replace(model_target)


def _write_data_file(model: ir.Model, stream: BinaryIO, min_bytes: int) -> list[int]:
    """Returns the offset of each tensor."""
    offsets = []
    for _, tensor in find_large_initializers(model, min_bytes):
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
        offsets.append(stream.tell())
        # NumPy's `tofile` does not report a full disk if that happens in its last few kilobytes.
        array = tensor.numpy()
        is_packed = tensor.dtype.bitwidth < 8
        stream.write(ir.Tensor(array, tensor.dtype).tobytes() if is_packed else array.ravel().view("u1").data)
    return offsets


def _externalize_data(model: ir.Model, location: str, offsets: Iterable[int], min_bytes: int) -> ir.Model:
    """Returns a copy of `model` whose large initializers refer to `offsets` in the data file at `location`."""
    model = model.clone()
    for (value, tensor), offset in zip(find_large_initializers(model, min_bytes), offsets, strict=True):
        shape = ir.Shape(tensor.shape.numpy())
        value.const_value = ir.ExternalTensor(
            location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=value.name or ""
        )
    return model
