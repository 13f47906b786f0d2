"""Finds the patches of a float convolution for which Winograd's algorithm would be inaccurate.

The transforms mix the pixels of a patch, so each output's rounding error is proportional to the patch's largest
element, and not to the largest of its own 3×3 window. They also turn an infinity, or a sum that overflows, into NaN. So
a patch is flagged if it holds such a value, or if its magnitude is over `MAX_RATIO` times that of one of its windows.

A magnitude is a maximum of `abs(element) * channel_scale`, so that channels in different units compare by what they add
to an output. A flag depends on that patch and the weights alone: not on other images, nor on the thread count.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.codegen.reductions import reduce_lanes
from tenonrt_cpu.kernels.conv.winograd_patches import WINDOW_SIZE, PatchTransform
from tenonrt_cpu.kernels.packing import IrreversiblePacking, PanelLayout
from tenonrt_cpu.llvm.values import FLOAT32, INT32, Val
from tenonrt_loops.ir.loop_ir import Load
from tenonrt_loops.ir.ops import ReductionOp

MAX_RATIO = 32
"""An unflagged patch loses at most 5 bits to elements outside an output's window."""
_MAX_MAGNITUDE = 2.0**100  # It leaves a factor of 2**28 for the transforms and the sum over channels.


@dataclass(frozen=True)
class ChannelScales(IrreversiblePacking):
    """The largest absolute weight of each input channel, from a view `[window row, window column, channel, filter]`."""

    layout: PanelLayout

    def pack(self, array: NDArray[Any]) -> NDArray[Any]:
        weights = self.layout.get_source_view(array.reshape(-1)).astype(FLOAT32, copy=False)
        per_tap = np.maximum(weights.max(3), -weights.min(3))
        return np.nan_to_num(per_tap.max((0, 1)), nan=float(np.finfo(FLOAT32).max))


class PatchGuard:
    """Emits the outlier test of the patch whose first pixel is at `y`, `x`. `scope` binds its image."""

    def __init__(self, patches: PatchTransform, channel_scale: Load, scope: LoopScope, y: Val, x: Val) -> None:
        builder = scope.builder
        self._patches = patches
        self._channel_scale = channel_scale
        self._scope = scope
        self._y = y
        self._x = x
        # Absolute values are held as their bits. Those are ordered as integers, with NaN above infinity.
        self._channel_maxima = builder.variable(builder.constant(0, INT32, patches.vector_width))
        self._patch_maxima = builder.variable(builder.constant(0, FLOAT32, patches.vector_width))

    def observe_elements(self, elements: Sequence[Val]) -> None:
        """Takes vectors of the current channels, as the input transform loads them."""
        largest = reduce(_emit_signed_max, map(_emit_absolute_bits, elements))
        self._channel_maxima.set(_emit_signed_max(self._channel_maxima.get(), largest))

    def finish_channels(self, channels: LoopScope) -> None:
        """Call it after the last `observe_elements` for the vector of `channels`."""
        largest = self._channel_maxima.get().bitcast(FLOAT32)
        scaled = (largest < _MAX_MAGNITUDE).select(largest * channels.emit_value(self._channel_scale), math.inf)
        self._patch_maxima.set(self._patch_maxima.get().max(scaled))
        self._channel_maxima.set(0)

    def emit_flag(self) -> Val:
        """Whether the patch must be convolved directly. For most patches, the bound from their centre decides it."""
        magnitude = reduce_lanes(ReductionOp.MAX, self._patch_maxima.get())

        def exceeds_limit(window_magnitude: Val) -> Val:
            return ~(magnitude <= (window_magnitude * MAX_RATIO).min(_MAX_MAGNITUDE))

        may_exceed = exceeds_limit(self._bound_smallest_window())
        return may_exceed.replace_if(may_exceed, lambda: exceeds_limit(self._measure_smallest_window()))

    def _bound_smallest_window(self) -> Val:
        """A lower bound: each window contains a central pixel. At an edge, the last window's centre replaces it."""
        patches = self._patches
        offsets = sorted({patches.output_size // 2, patches.output_size - 1})
        rows = [(self._y + offset).min(self._scope.emit_extent(patches.y)) for offset in offsets]
        columns = [(self._x + offset).min(self._scope.emit_extent(patches.x)) for offset in offsets]
        return reduce(Val.min, self._measure_pixels(list(product(rows, columns))))

    def _measure_smallest_window(self) -> Val:
        patches = self._patches
        builder = self._scope.builder
        size = patches.input_size
        halo = WINDOW_SIZE - 1
        row_count = (self._scope.emit_extent(patches.y) - self._y).min(patches.output_size)
        column_count = (self._scope.emit_extent(patches.x) - self._x).min(patches.output_size)
        pixels = builder.allocate_scratch(FLOAT32, size * size)
        with builder.loop(0, row_count + halo) as row, builder.loop(0, column_count + halo) as column:
            (magnitude,) = self._measure_pixels([(self._y + row, self._x + column)])
            pixels[row * size + column] = magnitude
        smallest = builder.variable(builder.constant(math.inf, FLOAT32))
        with builder.loop(0, row_count) as row, builder.loop(0, column_count) as column:
            window = [pixels[(row + dy) * size + column + dx] for dy, dx in product(range(WINDOW_SIZE), repeat=2)]
            smallest.set(smallest.get().min(reduce(Val.max, window)))
        return smallest.get()

    def _measure_pixels(self, positions: Sequence[tuple[Val, Val]]) -> list[Val]:
        patches = self._patches
        builder = self._scope.builder
        lanes = min(patches.vector_width, patches.lanes)
        maxima = [builder.variable(builder.constant(0, FLOAT32, lanes)) for _ in positions]
        for channels in self._scope.emit_overlapping_loop(patches.channel, lanes):
            scale = channels.emit_value(self._channel_scale)
            for maximum, (y, x) in zip(maxima, positions):
                element = channels.bind({patches.y: y, patches.x: x}).emit_value(patches.kernel.value)
                maximum.set(maximum.get().max(element.call_intrinsic("fabs") * scale))
        return [reduce_lanes(ReductionOp.MAX, maximum.get()) for maximum in maxima]


def _emit_absolute_bits(element: Val) -> Val:
    return element.bitcast(INT32) & 0x7FFFFFFF


def _emit_signed_max(a: Val, b: Val) -> Val:
    return a.call_intrinsic("smax", b)
