"""Operators on sequences, which are lists of tensors of one dtype. No operator mutates its input list."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise, starmap

import numpy as np
import onnx_ir as ir

from tenonrt.plugin import (
    Array,
    InvalidArgument,
    Namespace,
    SequenceType,
    TensorType,
    axis_index,
    integers,
    operator,
    require_equal,
    spell,
)
from tenonrt_ops.dtypes import get_dtype
from tenonrt_ops.specialized_functions import copy_slices, join_tensors

_MAX_SPECIALIZED_AXIS_SIZE = 1 << 16
"""A specialized split stores an index for each piece."""


def _validate_position(position: TensorType | None) -> None:
    if position is not None:
        require_equal(position.size, 1, "the position's element count and 1")


def _resolve_position(position: Array | None, length: int, *, inserting: bool = False) -> int:
    max_index = length if inserting else length - 1
    (index,) = [max_index] if position is None else integers(position)
    if not -length <= index <= max_index or max_index < 0:
        raise InvalidArgument(f"position {index} is outside a sequence of {length} tensors")
    return index + length if index < 0 else index


def infer_sequence_empty_shape(*, dtype: int | None) -> SequenceType:
    return SequenceType(get_dtype(dtype or ir.DataType.FLOAT))


@operator("SequenceEmpty", since=11, shape=infer_sequence_empty_shape)
def sequence_empty(xp: Namespace) -> list[Array]:
    return []


@operator("SequenceConstruct", since=11, shape=lambda *tensors: SequenceType(tensors[0].dtype), arithmetic=False)
def sequence_construct(xp: Namespace, *tensors: Array) -> list[Array]:
    return list(tensors)


def infer_sequence_insert_shape(
    sequence: SequenceType, x: TensorType, position: TensorType | None = None
) -> SequenceType:
    _validate_position(position)
    if sequence.element is not None and sequence.element != x.dtype:
        raise InvalidArgument(f"a {spell(x)} cannot be inserted into a {spell(sequence)}")
    return SequenceType(x.dtype)


@operator("SequenceInsert", since=11, shape=infer_sequence_insert_shape, arithmetic=False)
def sequence_insert(xp: Namespace, sequence: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    index = _resolve_position(position, len(sequence), inserting=True)
    return [*sequence[:index], x, *sequence[index:]]


def infer_sequence_erase_shape(sequence: SequenceType, position: TensorType | None = None) -> SequenceType:
    _validate_position(position)
    return sequence


@operator("SequenceErase", since=11, shape=infer_sequence_erase_shape)
def sequence_erase(xp: Namespace, sequence: list[Array], position: Array | None = None) -> list[Array]:
    index = _resolve_position(position, len(sequence))
    return [*sequence[:index], *sequence[index + 1 :]]


@operator("SequenceAt", since=11, shape=lambda sequence, position: _validate_position(position))
def sequence_at(xp: Namespace, sequence: list[Array], position: Array) -> Array:
    return sequence[_resolve_position(position, len(sequence))]


@operator("SequenceLength", since=11, shape=lambda sequence: TensorType(np.int64, []))
def sequence_length(xp: Namespace, sequence: list[Array]) -> Array:
    return xp.constant(len(sequence), np.int64)


def infer_split_to_sequence_shape(x: TensorType, split: TensorType | None = None, *, axis: int) -> SequenceType:
    axis_index(axis, x.ndim)
    if split is not None and split.ndim > 1:
        raise InvalidArgument(f"its split must have rank 0 or 1, but has rank {split.ndim}")
    return SequenceType(x.dtype)


def _compute_split_sizes(axis_size: int, split: Array | None) -> Sequence[int]:
    sizes = [1] if split is None else integers(split)
    if split is None or split.ndim == 0:
        if sizes[0] < 1:
            raise InvalidArgument(f"its split must be at least 1, but is {sizes[0]}")
        return [min(sizes[0], axis_size - start) for start in range(0, axis_size, sizes[0])]
    if min(sizes, default=0) < 0 or sum(sizes) != axis_size:
        raise InvalidArgument(f"its split {sizes} must be sizes that add up to {axis_size}")
    return sizes


def _removes_axis(split: Array | None, keepdims: int) -> bool:
    """The specification ignores `keepdims` if there is a `split`, but PyTorch exports `unbind` with a scalar 1."""
    return not keepdims and (split is None or (split.ndim == 0 and integers(split) == [1]))


def specialize_split_to_sequence(
    x: TensorType, split: TensorType | None = None, *, axis: int, keepdims: int
) -> Callable[..., list[Array]] | None:
    axis = axis_index(axis, x.ndim)
    axis_size = x.shape[axis]
    split_value = None if split is None else split.constant
    if not isinstance(axis_size, int) or axis_size > _MAX_SPECIALIZED_AXIS_SIZE or (split and split_value is None):
        return None
    try:
        sizes = _compute_split_sizes(axis_size, split_value)
    except InvalidArgument:  # The node fails only if it runs.
        return None
    bounds = pairwise(accumulate(sizes, initial=0))
    pieces = range(axis_size) if _removes_axis(split_value, keepdims) else starmap(slice, bounds)
    return partial(copy_slices, [(*[slice(None)] * axis, piece, ...) for piece in pieces])


@operator(
    "SplitToSequence",
    since=11,
    shape=infer_split_to_sequence_shape,
    arithmetic=False,
    specialize=specialize_split_to_sequence,
)
def split_to_sequence(xp: Namespace, x: Array, split: Array | None = None, *, axis: int, keepdims: int) -> list[Array]:
    axis = axis_index(axis, x.ndim)
    sizes = _compute_split_sizes(x.shape[axis], split)
    tensors = [xp.slice(x, axis, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes)]
    if not _removes_axis(split, keepdims):
        return tensors
    return [xp.reshape(tensor, [*x.shape[:axis], *x.shape[axis + 1 :]]) for tensor in tensors]


def concatenate_tensors(xp: Namespace, tensors: Sequence[Array], axis: int, *, new_axis: bool) -> Array:
    """Concatenates one or more tensors along `axis`, or stacks them if `new_axis` is set."""
    first = tensors[0]
    axis = axis_index(axis, first.ndim + 1 if new_axis else first.ndim)
    trailing_start = axis if new_axis else axis + 1
    expected = (first.ndim, first.shape[:axis], first.shape[trailing_start:])
    for tensor in tensors:
        if (tensor.ndim, tensor.shape[:axis], tensor.shape[trailing_start:]) != expected:
            raise InvalidArgument(f"shapes {list(first.shape)} and {list(tensor.shape)} cannot join on axis {axis}")
    if new_axis:
        tensors = [xp.reshape(tensor, [*tensor.shape[:axis], 1, *tensor.shape[axis:]]) for tensor in tensors]
    return xp.concatenate(tensors, axis)


def specialize_concat_from_sequence(sequence: SequenceType, *, axis: int, new_axis: int) -> Callable[..., Array]:
    return partial(join_tensors, np.stack if new_axis else np.concatenate, axis)


@operator("ConcatFromSequence", since=11, shape=lambda sequence: None, specialize=specialize_concat_from_sequence)
def concat_from_sequence(xp: Namespace, sequence: list[Array], *, axis: int, new_axis: int) -> Array:
    if not sequence:
        raise InvalidArgument("its sequence is empty, so the result has no shape")
    return concatenate_tensors(xp, sequence, axis, new_axis=bool(new_axis))
