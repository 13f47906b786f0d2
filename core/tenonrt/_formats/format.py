"""The plugin contract of a model file format."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from tenonrt.errors import InvalidArgument


@dataclass(frozen=True)
class ModelSource:
    stream: BinaryIO
    """Seekable, and positioned at its start."""
    path: Path | None
    """None if the model was passed as bytes."""
    head: bytes
    """The first bytes, by which a format recognizes its files."""
    supplied_initializers: Collection[str] = ()
    """The initializers whose data the caller supplies. Those in data files may be left as `ir.ExternalTensor`."""
    will_optimize: bool = False
    """Whether passes will run, in which case Constant nodes may be read as initializers."""
    data_directory: Path | None = None
    """The configured directory of the model's data files. By default they are beside `path`."""
    data_files: Mapping[str, memoryview] = field(default_factory=dict, compare=False)
    """The data files that the caller supplies in memory, by normalized location."""

    def find_data_file(self, location: str) -> memoryview | None:
        return self.data_files.get(posixpath.normpath(location)) if self.data_files else None

    def __str__(self) -> str:
        return "the given bytes" if self.path is None else repr(str(self.path))


@dataclass(frozen=True)
class ModelFormat:
    name: str
    """Also the file extension. It is case-insensitive."""
    recognises: Callable[[ModelSource], bool]
    load: Callable[[ModelSource], ir.Model]
    """The model's tensors must not depend on the stream, which is closed afterwards."""
    save: Callable[[ir.Model, BinaryIO], None] | None = None
    """Writes the model to the stream, without modifying the model."""
    cacheable: bool = False
    """Whether the plan cache may write its weights to disk. `load` must then read only the stream and data files."""

    def has_name(self, name: str) -> bool:
        return name.lower() == self.name.lower()


def find_format(formats: Sequence[ModelFormat], name: str) -> ModelFormat:
    for model_format in formats:
        if model_format.has_name(name):
            return model_format
    format_names = [model_format.name for model_format in formats]
    raise InvalidArgument(f"There is no model format {name!r}. The formats are {format_names}.")
