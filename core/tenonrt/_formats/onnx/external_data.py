"""Reads tensors that are stored in external data files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt._formats.format import ModelSource
from tenonrt._formats.onnx.byte_ranges import ByteRange, read_byte_ranges
from tenonrt._formats.onnx.data_paths import resolve_data_file
from tenonrt.errors import InvalidGraph


def read_external_data(tensors: Iterable[ir.ExternalTensor], source: ModelSource) -> dict[int, NDArray[np.uint8]]:
    """Returns each tensor's bytes, keyed by its `id`. Each data file is opened once, and only one at a time."""
    resolve_location = cache(partial(resolve_data_file, source))
    tensors_by_path: dict[Path, list[ir.ExternalTensor]] = {}
    data_by_id = {}
    for tensor in tensors:
        location = os.fspath(tensor.location)
        contents = source.find_data_file(location)
        if contents is None:
            tensors_by_path.setdefault(resolve_location(location), []).append(tensor)
        else:
            offset, size = _get_byte_range(tensor, len(contents))
            data_by_id[id(tensor)] = np.array(contents[offset : offset + size], np.uint8)
    for path, file_tensors in tensors_by_path.items():
        with path.open("rb") as stream:
            file_size = stream.seek(0, os.SEEK_END)
            ranges = [_get_byte_range(tensor, file_size) for tensor in file_tensors]
            data_by_id.update(zip(map(id, file_tensors), read_byte_ranges(stream, ranges)))
    return data_by_id


def _get_byte_range(tensor: ir.ExternalTensor, file_size: int) -> ByteRange:
    if tensor.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        raise InvalidGraph(f"The tensor {tensor.name!r} is of type {tensor.dtype}, which a data file cannot hold.")
    offset = tensor.offset or 0
    size = tensor.length or tensor.nbytes  # As in onnxruntime, a length of 0 is the same as none.
    if not 0 <= offset <= offset + size <= file_size:
        raise InvalidGraph(
            f"The tensor {tensor.name!r} needs {size} bytes from byte {offset} of {os.fspath(tensor.location)!r}, "
            f"which ends at {file_size}. Is that file truncated?"
        )
    return ByteRange(offset, size)
