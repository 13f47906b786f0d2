"""Converts between arrays whose first axis indexes rows, and Arrow columns of nested lists."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tenonrt_tools.batch.errors import CellError

_USER_DEFINED_DTYPE = 2
"""The value of `dtype.isbuiltin` for a dtype such as bfloat16."""


def is_list(arrow_type: pa.DataType) -> bool:
    """Includes extension types whose storage is a list, such as the fixed-shape tensor."""
    storage_type = getattr(arrow_type, "storage_type", arrow_type)
    return isinstance(storage_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def to_column(array: NDArray[Any], declared_row_shape: Sequence[object]) -> pa.Array:
    """An axis becomes a fixed-size list if it is static in `declared_row_shape`, and otherwise a variable-size one."""
    dtype = np.float32 if array.dtype.isbuiltin == _USER_DEFINED_DTYPE else array.dtype.newbyteorder("=")
    values = np.asarray(array, dtype).reshape(-1)
    column = pa.array(values, pa.string() if values.dtype.kind == "O" else None)
    has_declared_rank = len(declared_row_shape) == array.ndim - 1
    for axis in reversed(range(1, array.ndim)):
        size = array.shape[axis]
        if size and has_declared_rank and declared_row_shape[axis - 1] == size:
            column = pa.FixedSizeListArray.from_arrays(column, size)
        else:
            offsets = np.arange(math.prod(array.shape[:axis]) + 1) * size
            column = pa.ListArray.from_arrays(offsets, column)
    return column


def flatten_lists(column: pa.ChunkedArray) -> tuple[pa.Array, NDArray[np.int64]]:
    """Returns the scalars in all cells of `column`, and a matrix with the shape of each cell as a row."""
    values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    cell_shapes = np.empty((len(values), 0), np.int64)
    while is_list(values.type):
        lists = getattr(values, "storage", values)
        axis_sizes = _compute_axis_sizes(lists, list_counts=cell_shapes.prod(axis=1))
        cell_shapes = np.column_stack([cell_shapes, axis_sizes])
        values = lists.flatten()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    return values, cell_shapes


def _compute_axis_sizes(lists: pa.Array, list_counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns the common length of each cell's lists. Cell `i` owns the next `list_counts[i]` of `lists`."""
    end_offsets = list_counts.cumsum()
    if lists.null_count:
        null_index = pc.index(lists.is_null(), True).as_py()
        raise CellError(end_offsets.searchsorted(null_index, "right"), "a list is missing")
    lengths = pc.list_value_length(lists).to_numpy()
    first_lengths = np.pad(lengths, (0, 1))[end_offsets - list_counts]  # The padding is for trailing empty cells.
    axis_sizes = np.where(list_counts > 0, first_lengths, 0)
    is_ragged = lengths != axis_sizes.repeat(list_counts)
    if is_ragged.any():
        row_index = end_offsets.searchsorted(is_ragged.argmax(), "right")
        raise CellError(row_index, "its lists differ in length, so it is not a tensor")
    return axis_sizes
