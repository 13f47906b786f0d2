"""Loads a path or bytes into a well-formed, topologically sorted model."""

from __future__ import annotations

import io
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tenonrt._formats.compiled_container import MAGIC
from tenonrt._formats.compiled_format import COMPILED
from tenonrt._formats.compiled_name import FORMAT_KEY, is_named_compiled_model
from tenonrt._formats.data_directory import DATA_DIRECTORY
from tenonrt._formats.format import ModelFormat, ModelSource, find_format
from tenonrt._formats.onnx.reader import ONNX
from tenonrt._graph.editing import FIRST_IR_VERSION_WITH_CONSTANTS
from tenonrt._graph.traversal import get_root_graphs
from tenonrt._graph.validation import sort_topologically
from tenonrt.errors import InvalidGraph, InvalidProtobuf, NoSuchFile

type PathOrBytes = str | os.PathLike[str] | bytes
IS_CACHEABLE = "is_cacheable"
"""The key, in a model's `meta`, of its format's `cacheable`."""
_HEAD_BYTES = 64


def load_model(
    path_or_bytes: PathOrBytes,
    formats: Iterable[ModelFormat],
    config_entries: Mapping[str, str] | None = None,
    supplied_initializers: Collection[str] = (),
    will_optimize: bool = False,
    data_files: Mapping[str, memoryview] | None = None,
) -> ir.Model:
    model = read_model(path_or_bytes, formats, config_entries, supplied_initializers, will_optimize, data_files)
    sort_model(model)
    return model


@np.errstate(all="ignore")
def read_model(
    path_or_bytes: PathOrBytes,
    formats: Iterable[ModelFormat],
    config_entries: Mapping[str, str] | None = None,
    supplied_initializers: Collection[str] = (),
    will_optimize: bool = False,
    data_files: Mapping[str, memoryview] | None = None,
) -> ir.Model:
    """Returns the model with its nodes in file order, so a value may be used before it is defined."""
    if not isinstance(path_or_bytes, str | os.PathLike | bytes):
        raise TypeError(f"A model is a path or bytes, not {type(path_or_bytes).__name__}.")
    path = None if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
    config_entries = config_entries or {}
    format_name = config_entries.get(FORMAT_KEY, "")
    configured_directory = config_entries.get(DATA_DIRECTORY)
    data_directory = Path(configured_directory) if configured_directory else None
    try:
        with io.BytesIO(path_or_bytes) if isinstance(path_or_bytes, bytes) else open(path_or_bytes, "rb") as stream:
            head = stream.read(_HEAD_BYTES)
            stream.seek(0)
            source = ModelSource(
                stream, path, head, supplied_initializers, will_optimize, data_directory, data_files or {}
            )
            model_format = _select_format(source, [*formats, ONNX], format_name)
            model = model_format.load(source)
    except OSError as error:
        raise NoSuchFile(f"The model file {error.filename or str(path)!r} cannot be read: {error.strerror}.") from None
    model.meta[IS_CACHEABLE] = model_format.cacheable
    _normalize_model(model)
    return model


def sort_model(model: ir.Model) -> None:
    for graph in get_root_graphs(model):
        sort_topologically(graph)


def _select_format(source: ModelSource, formats: Sequence[ModelFormat], format_name: str) -> ModelFormat:
    if is_named_compiled_model(source.path, format_name):
        return COMPILED
    if format_name:
        return find_format(formats, format_name)
    if source.head.startswith(MAGIC):
        raise InvalidProtobuf(
            f"There is a compiled model in {source}, which holds machine code. If you trust it, load it from a path "
            f"that ends in '.{COMPILED.name}', or set the config entry {FORMAT_KEY!r} to {COMPILED.name.upper()!r}."
        )
    return next(model_format for model_format in formats if model_format.recognises(source))


def _normalize_model(model: ir.Model) -> None:
    opset_imports = model.graph.opset_imports
    if "ai.onnx" in opset_imports:
        opset_imports.setdefault("", opset_imports.pop("ai.onnx"))
    if model.ir_version < FIRST_IR_VERSION_WITH_CONSTANTS:  # Its initializers are listed as inputs, but cannot be fed.
        for graph in model.graphs():
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        model.ir_version = FIRST_IR_VERSION_WITH_CONSTANTS
    for value in model.graph.inputs:
        if value.type is None:
            raise InvalidGraph(f"The input {value.name!r} has no type.")
