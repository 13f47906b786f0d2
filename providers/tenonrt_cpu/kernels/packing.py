"""Packs weights at compile time into the panels that the microkernels read."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tenonrt.dims import Dim, Symbol, get_coefficient, substitute
from tenonrt.plugin import DType, Packing, Weight, aligned_bytes
from tenonrt_cpu.codegen.float16 import BFLOAT16
from tenonrt_loops.ir.indexing import compute_dense_strides, compute_offset, get_extent, get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, Load, Value
from tenonrt_loops.ir.loop_transforms import rewrite_values


@dataclass(frozen=True)
class PanelLayout:
    """Packs a strided view `[*batch, *k, n]` of a weight as `[*batch, panel, *k, nr]`.

    The view starts at element `offset`, and has `extents` and `strides`. The last panel is padded with zeros.
    """

    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    batch_rank: int
    nr: int
    k_group: int = 1
    """This many neighbours along the last k axis are adjacent in each column, as dot product instructions need."""
    k_multiple: int = 1
    """The last k axis is padded with zeros to a multiple of this."""
    storage_dtype: DType | None = None
    """A 16-bit float in which float32 weights are stored."""
    is_lossless: bool = True
    """Whether `storage_dtype` represents every weight exactly."""

    @property
    def shape(self) -> tuple[int, ...]:
        batch_shape = self.extents[: self.batch_rank]
        k_shape = list(self.extents[self.batch_rank : -1])
        if k_shape:
            k_shape[-1] += -k_shape[-1] % self.k_multiple
        panel_count = -(-self.extents[-1] // self.nr)
        return (*batch_shape, panel_count, *k_shape, self.nr)

    def pack(self, array: NDArray[Any]) -> NDArray[Any]:
        dtype = self.storage_dtype or array.dtype
        packed = aligned_bytes(math.prod(self.shape) * dtype.itemsize).view(dtype)
        keeps_high_bits = self.is_lossless and dtype == BFLOAT16 and array.dtype == np.float32
        for packed_view, source_view in self._pair_views(packed, array.reshape(-1)):
            if keeps_high_bits:  # A shift is vectorized, but a cast rounds one element at a time.
                np.right_shift(source_view.view(np.uint32), 16, out=packed_view.view(np.uint16), casting="unsafe")
            else:
                packed_view[...] = source_view
        return packed

    def keeps_all(self, size: int) -> bool:
        """Whether the view covers each of the weight's `size` elements once, and packing loses no precision."""
        axes = sorted((abs(stride), extent) for stride, extent in zip(self.strides, self.extents) if extent > 1)
        covered_count = 1
        for stride, extent in axes:
            covered_count = covered_count * extent if stride == covered_count else 0
        return self.is_lossless and covered_count == size

    def unpack(self, packed: NDArray[Any], size: int) -> NDArray[Any]:
        flat = np.empty(size, np.float32 if self.storage_dtype else packed.dtype)
        for packed_view, source_view in self._pair_views(packed, flat):
            source_view[...] = packed_view
        return flat

    def get_source_view(self, flat: NDArray[Any]) -> NDArray[Any]:
        return as_strided(flat[self.offset :], self.extents, [stride * flat.itemsize for stride in self.strides])

    def _pair_views(self, packed: NDArray[Any], flat: NDArray[Any]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Views of the same elements in both layouts: the full panels, and then a partial last panel."""
        full_panel_count, remainder = divmod(self.extents[-1], self.nr)
        full_width = full_panel_count * self.nr
        for panels, source in self._split_k_groups(packed, self.get_source_view(flat)):
            panels = np.moveaxis(panels, self.batch_rank, -2)  # [*batch, *k, panel, nr]
            full_source = source[..., :full_width].reshape(*source.shape[:-1], full_panel_count, self.nr)
            yield panels[..., :full_panel_count, :], full_source
            if remainder:
                yield panels[..., -1, :remainder], source[..., full_width:]

    def _split_k_groups(
        self, packed: NDArray[Any], source: NDArray[Any]
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """For each position in a k group, the packed and the source elements at that position."""
        if self.k_group == 1:
            yield packed.reshape(self.shape), source
            return
        groups = packed.reshape(*self.shape[:-2], -1, self.nr, self.k_group)
        for position in range(self.k_group):
            elements = source[..., position :: self.k_group, :]
            yield groups[..., : elements.shape[-2], :, position], elements


class IrreversiblePacking:
    """The base of a `Packing` from which the original weight cannot be restored."""

    def keeps_all(self, size: int) -> bool:
        return False

    def unpack(self, packed: NDArray[Any], size: int) -> NDArray[Any]:
        raise NotImplementedError(f"{type(self).__name__} cannot be unpacked; the original weight stays resident")


@dataclass(eq=False, repr=False)
class PackedBuffer(Buffer):
    """A weight that kernels read as `packing` lays it out."""

    packing: Packing | None = None


def find_panel_layout(
    load: Load, batch_loops: Sequence[Symbol], k_loops: Sequence[Symbol], column: Symbol, nr: int
) -> PanelLayout | None:
    """None unless `load` reads a weight, with constant extents and strides."""
    loops = [*batch_loops, *k_loops, column]
    if not isinstance(load.buffer.weight, Weight) or load.indirect_indices or get_trip_count(loops) == 0:
        return None
    offset = substitute(load.offset, dict.fromkeys(loops, 0))
    extents = tuple(extent for loop in loops if isinstance(extent := get_extent(loop), int))
    strides = tuple(stride for loop in loops if isinstance(stride := get_coefficient(load.offset, loop), int))
    if not isinstance(offset, int) or len(extents) < len(loops) or len(strides) < len(loops):
        return None
    return PanelLayout(offset, extents, strides, len(batch_loops), nr)


def create_packed_load(
    load: Load, batch_loops: Sequence[Symbol], layout: PanelLayout, packing: Packing | None = None
) -> Load:
    """A load of the first element of each batch of `load`'s weight, packed by `layout` or by a `packing` over it."""
    dtype = layout.storage_dtype or load.dtype
    size = math.prod(layout.shape)
    buffer = PackedBuffer(dtype, size, load.buffer.weight, packing=packing or layout)
    batch_stride = size // get_trip_count(batch_loops)
    return Load(dtype, buffer=buffer, offset=compute_dense_offset(batch_loops) * batch_stride)


def compute_dense_offset(loops: Sequence[Symbol]) -> Dim:
    """The row-major offset of an element that `loops` index."""
    return compute_offset(loops, compute_dense_strides([*map(get_extent, loops)]))


def pack_weights_along(kernel: Kernel, loop: Symbol) -> Kernel:
    """Repacks each weight that is not contiguous along `loop`, so that vectorizing `loop` needs no gathers."""

    def repack(value: Value) -> Value:
        return _make_contiguous(value, loop) if isinstance(value, Load) else value

    return dataclasses.replace(kernel, value=rewrite_values(kernel.value, repack))


def _make_contiguous(load: Load, loop: Symbol) -> Load:
    extent = get_extent(loop)
    if loop not in load.free_indices or get_coefficient(load.offset, loop) == 1 or not isinstance(extent, int):
        return load
    outer_loops = sorted(load.free_indices - {loop}, key=str)
    layout = find_panel_layout(load, [], outer_loops, loop, extent)
    if layout is None or math.prod(layout.shape) > load.buffer.size:  # type: ignore[operator]
        return load
    return dataclasses.replace(create_packed_load(load, [], layout), offset=compute_dense_offset([*outer_loops, loop]))
