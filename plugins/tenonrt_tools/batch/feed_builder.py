"""Builds a model's feeds from the columns of a chunk."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt import NodeArg
from tenonrt.errors import InvalidArgument
from tenonrt.plugin import DType
from tenonrt_tools.batch.chunks import Chunk
from tenonrt_tools.batch.conversion import ColumnConverter
from tenonrt_tools.batch.errors import CellError
from tenonrt_tools.batch.list_columns import flatten_lists, is_list
from tenonrt_tools.terminal import format_names

Feeds = Mapping[str, NDArray[Any]]


def get_input_dtype(arg: NodeArg) -> DType:
    """Raises unless `arg` is a tensor, or an optional tensor, whose elements are neither complex nor sub-byte."""
    match = re.fullmatch(r"(?:optional\()?tensor\((?!complex|u?int[24]\))(\w+)\)+", arg.type)
    if not match:
        raise InvalidArgument(f"The input {arg.name!r} has the type {arg.type}, which columns cannot feed.")
    return np.dtype(ir.DataType[match[1].upper()].numpy())


class FeedBuilder:
    def __init__(
        self, inputs: Sequence[NodeArg], columns_by_input: Mapping[str, Sequence[str]], converter: ColumnConverter
    ) -> None:
        self._inputs = [(arg, get_input_dtype(arg), columns_by_input[arg.name]) for arg in inputs]
        self._converter = converter
        self.columns = list(dict.fromkeys(column for columns in columns_by_input.values() for column in columns))
        self.text_columns = [column for _, dtype, columns in self._inputs if dtype.kind == "O" for column in columns]

    def build_feeds(self, group: Chunk) -> tuple[Feeds, Counter[str]]:
        """Returns the feeds, and each column's count of missing values. `group` comes from `group_rows_by_shape`."""
        feeds = {}
        missing_counts = Counter[str]()
        for arg, dtype, columns in self._inputs:
            arrays = []
            for column in columns:
                array, missing_counts[column] = self._convert_column(group, column, dtype)
                arrays.append(array)
            feed = _concatenate_columns(arrays)
            row_shape = _resolve_row_shape(feed.shape[1:], arg)
            if row_shape is None:
                raise InvalidArgument(
                    f"{group.format_location(0)}: the values of {format_names(columns)} have the shape "
                    f"{list(feed.shape[1:])}, but the input {arg.name!r} takes {arg.shape[1:]} from each row."
                )
            feeds[arg.name] = np.ascontiguousarray(feed).reshape(len(group), *row_shape)
        return feeds, missing_counts

    def _convert_column(self, group: Chunk, column: str, dtype: DType) -> tuple[NDArray[Any], int]:
        values, cell_shapes = flatten_lists(group.table[column])
        with _annotate_cell_errors(group, column, values_per_row=len(values) // len(group) or 1):
            array, missing_count = self._converter.convert_values(values, dtype)
        return array.reshape(len(group), *cell_shapes[0]), missing_count


def group_rows_by_shape(chunk: Chunk) -> list[NDArray[np.intp]]:
    """Returns the indices of each group of rows whose lists have equal lengths, and so batch without padding."""
    cell_shapes = [np.empty((len(chunk), 0), np.int64)]
    for field in chunk.table.schema:
        if is_list(field.type):
            with _annotate_cell_errors(chunk, field.name):
                cell_shapes.append(flatten_lists(chunk.table[field.name])[1])
    keys = np.hstack(cell_shapes)
    if (keys == keys[0]).all():
        return [np.arange(len(chunk))]
    sorted_indices = np.lexsort(keys.T)
    group_starts = np.flatnonzero(np.diff(keys[sorted_indices], axis=0).any(axis=1)) + 1
    return sorted(np.split(sorted_indices, group_starts), key=lambda row_indices: row_indices[0])


@contextmanager
def _annotate_cell_errors(chunk: Chunk, column: str, values_per_row: int = 1) -> Iterator[None]:
    try:
        yield
    except CellError as error:
        location = chunk.format_location(error.row_index // values_per_row, column)
        raise InvalidArgument(f"{location}: {error.cause}.") from None


def _concatenate_columns(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Several arrays are flattened to [rows, values] and concatenated. A single array keeps its shape."""
    if len(arrays) == 1:
        return arrays[0]
    return np.vstack([array.reshape(len(array), -1).T for array in arrays]).T


def _resolve_row_shape(actual_shape: tuple[int, ...], arg: NodeArg) -> Sequence[int] | None:
    """Returns the shape in which a row of `actual_shape` feeds `arg`, or None if they are incompatible.

    A flat row is reshaped, and axes of size 1 are added or removed. Other axes are never reordered or resized.
    """
    declared_shape = [dim if isinstance(dim, int) else None for dim in arg.shape[1:]]
    if not arg.shape or _matches_declared_shape(actual_shape, declared_shape):
        return actual_shape
    if declared_shape.count(None) > 1:
        return None
    element_count = math.prod(actual_shape)
    static_element_count = math.prod(dim for dim in declared_shape if dim is not None)
    inferred_size = element_count // (static_element_count or 1)
    shape = [inferred_size if dim is None else dim for dim in declared_shape]
    is_flat = len(_squeeze_shape(actual_shape)) <= 1
    if math.prod(shape) == element_count and (is_flat or _squeeze_shape(actual_shape) == _squeeze_shape(shape)):
        return shape
    return None


def _matches_declared_shape(shape: Sequence[int], declared_shape: Sequence[int | None]) -> bool:
    return len(shape) == len(declared_shape) and all(dim in (None, size) for dim, size in zip(declared_shape, shape))


def _squeeze_shape(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
