"""Operators that repeat or reorder elements by a fixed pattern."""

from collections.abc import Sequence

import numpy as np

from tenonrt.dims import maximum
from tenonrt.limits import MAX_ELEMENTS
from tenonrt.plugin import (
    Array,
    Dim,
    Namespace,
    TensorType,
    elements,
    exact_quotient,
    like_input,
    operator,
    require_at_least,
    require_choice,
    require_shape,
)
from tenonrt_ops.index_arithmetic import align_to_axis, repeat_axes
from tenonrt_ops.operands import has_static_value, read_nonnegative_dims, require_rank
from tenonrt_ops.tensor.gather import take_along_axis


def infer_tile_shape(x: TensorType, repeats: TensorType) -> TensorType:
    require_shape(repeats, [x.ndim], "repeats")
    return TensorType(x.dtype, [size * count for size, count in zip(x.shape, read_nonnegative_dims(repeats))])


@operator("Tile", since=6, shape=infer_tile_shape, arithmetic=False)
def tile(xp: Namespace, x: Array, repeats: Array, *, results: Sequence[TensorType]) -> Array:
    if has_static_value(repeats):
        return repeat_axes(xp, x, elements(repeats), tile=True)
    for axis, result_size in enumerate(results[0].shape):
        if not xp.is_bound(result_size):
            _bind_tiled_size(xp, x.shape[axis], xp.slice(repeats, 0, axis, 1), result_size)
        if x.shape[axis] not in (1, result_size):
            period = xp.constant(maximum(x.shape[axis], 1), "int64")
            x = xp.take(x, xp.fmod(xp.arange(result_size), period), axis)
    return xp.broadcast_to(x, results[0].shape)


def _bind_tiled_size(xp: Namespace, size: Dim, count: Array, symbol: Dim) -> None:
    max_count = MAX_ELEMENTS // maximum(size, 1)
    count = xp.check_range(count, max_count, "a repeat count is {0}, but must be from 0 to {1} for its axis's size")
    xp.bind_size(count * xp.constant(size, "int64"), None, symbol)


def _validate_block_attributes(x: TensorType, blocksize: int, mode: str) -> None:
    require_rank(x, 4, "input")
    require_at_least(blocksize, 1, "its blocksize")
    require_choice("mode", mode, ("DCR", "CRD"))


def infer_depth_to_space_shape(x: TensorType, *, blocksize: int, mode: str = "DCR") -> TensorType:
    _validate_block_attributes(x, blocksize, mode)
    batch, channels, height, width = x.shape
    depth = exact_quotient(channels, blocksize**2, "the channel count", "the blocksize squared")
    return TensorType(x.dtype, [batch, depth, height * blocksize, width * blocksize])


@operator("DepthToSpace", shape=infer_depth_to_space_shape, arithmetic=False)
def depth_to_space(
    xp: Namespace, x: Array, *, blocksize: int, mode: str = "DCR", results: Sequence[TensorType]
) -> Array:
    batch, depth = results[0].shape[:2]
    if mode == "DCR":
        blocks = xp.transpose(xp.reshape(x, [batch, blocksize, blocksize, depth, *x.shape[2:]]), [0, 3, 4, 1, 5, 2])
    else:
        blocks = xp.transpose(xp.reshape(x, [batch, depth, blocksize, blocksize, *x.shape[2:]]), [0, 1, 4, 2, 5, 3])
    return xp.reshape(blocks, results[0].shape)


def infer_space_to_depth_shape(x: TensorType, *, blocksize: int, mode: str = "DCR") -> TensorType:
    _validate_block_attributes(x, blocksize, mode)
    batch, channels, height, width = x.shape
    output_height = exact_quotient(height, blocksize, "the height", "the blocksize")
    output_width = exact_quotient(width, blocksize, "the width", "the blocksize")
    return TensorType(x.dtype, [batch, channels * blocksize**2, output_height, output_width])


@operator("SpaceToDepth", shape=infer_space_to_depth_shape, arithmetic=False)
def space_to_depth(
    xp: Namespace, x: Array, *, blocksize: int, mode: str = "DCR", results: Sequence[TensorType]
) -> Array:
    height, width = results[0].shape[2:]
    blocks = xp.reshape(x, [*x.shape[:2], height, blocksize, width, blocksize])
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return xp.reshape(xp.transpose(blocks, order), results[0].shape)


def infer_reverse_sequence_shape(
    x: TensorType, sequence_lens: TensorType, *, batch_axis: int, time_axis: int
) -> TensorType:
    require_at_least(x.ndim, 2, "the input's rank")
    require_choice("pair of batch_axis and time_axis", (batch_axis, time_axis), [(0, 1), (1, 0)])
    require_shape(sequence_lens, [x.shape[batch_axis]], "sequence_lens")
    if sequence_lens.constant is not None and sequence_lens.constant.size and x.size != 0:
        require_at_least(int(sequence_lens.constant.min()), 0, "a sequence's length")
        require_at_least(x.shape[time_axis], int(sequence_lens.constant.max()), "the time axis, to hold each sequence,")
    return like_input(x)


@operator("ReverseSequence", since=10, shape=infer_reverse_sequence_shape, arithmetic=False)
def reverse_sequence(xp: Namespace, x: Array, sequence_lens: Array, *, batch_axis: int, time_axis: int) -> Array:
    seq_length = x.shape[time_axis]
    times = align_to_axis(xp, xp.arange(seq_length), time_axis, 2)
    lengths = align_to_axis(xp, sequence_lens, batch_axis, 2)
    # A negative length becomes an out-of-bounds index, so that it fails the same check as one that is too long.
    unreversed = xp.where(lengths < 0, lengths - xp.constant(seq_length, np.int64), times)
    return take_along_axis(xp, x, xp.where(times < lengths, lengths - 1 - times, unreversed), time_axis)
