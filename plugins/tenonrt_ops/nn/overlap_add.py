"""Overlap-add: the sum of blocks that are placed at strided positions, which is the transpose of sliding windows."""

from collections.abc import Sequence
from typing import NamedTuple

from tenonrt import dims
from tenonrt.plugin import Array, Dim, Namespace, integers


class OutputAxis(NamedTuple):
    """One spatial axis, on which tap `k` of input `i` contributes to output `i * stride + k * dilation - pad_begin`."""

    stride: int
    dilation: int
    pad_begin: Dim
    size: Dim


def interleave[T](even: Sequence[T], odd: Sequence[T]) -> list[T]:
    return [item for pair in zip(even, odd) for item in pair]


def pad_or_crop(xp: Namespace, x: Array, axis: int, offset: Dim, size: Dim) -> Array:
    """Positions `x` at `offset` in a zero-filled `axis` of length `size`, and drops the elements outside it."""
    before: list[Dim] = [0] * x.ndim
    after: list[Dim] = [0] * x.ndim
    before[axis] = dims.maximum(offset, 0)
    after[axis] = dims.maximum(size - offset - x.shape[axis], 0)
    if before[axis] != 0 or after[axis] != 0:
        x = xp.pad(x, before, after, xp.constant(0, x.dtype))
    return xp.slice(x, axis, dims.maximum(-offset, 0), size)


def overlap_add(xp: Namespace, x: Array, axis: int, output_axis: OutputAxis) -> Array:
    """Merges the input positions on `axis` and the taps on `axis + 1` into one output axis."""
    (kernel_size,) = integers([x.shape[axis + 1]])
    stride, dilation, pad_begin, output_size = output_axis
    # Without dilation, `stride` adjacent taps write disjoint outputs, so they are added in one step.
    taps_per_step = stride if dilation == 1 else 1
    y = None
    for first_tap in range(0, kernel_size, taps_per_step):
        taps = xp.slice(x, axis + 1, first_tap, min(taps_per_step, kernel_size - first_tap))
        taps = pad_or_crop(xp, taps, axis + 1, 0, stride)
        merged = xp.reshape(taps, [*x.shape[:axis], x.shape[axis] * stride, *x.shape[axis + 2 :]])
        term = pad_or_crop(xp, merged, axis, first_tap * dilation - pad_begin, output_size)
        y = term if y is None else y + term
    return y
