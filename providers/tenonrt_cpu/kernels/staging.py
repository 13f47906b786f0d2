"""Copies operands in each run into the layout that a kernel needs. `packing` does that once for weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tenonrt.dims import Symbol, ceil_div, get_coefficient, minimum, total
from tenonrt_cpu.kernels.packing import compute_dense_offset, create_packed_load, find_panel_layout
from tenonrt_loops.ir.indexing import find_loop_indices, get_extent, get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, Load, Value
from tenonrt_loops.ir.loop_transforms import coalesce_loops, split_divided_loops, substitute_loops


class Staging:
    """Collects the `kernels` that must run before the kernel that is being scheduled."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []

    def add_kernel(self, kernel: Kernel) -> None:
        split_kernel, _ = split_divided_loops(kernel)
        self.kernels.append(coalesce_loops(split_kernel))

    def materialize(self, value: Value, inner_loops: Sequence[Symbol]) -> Load:
        """Stores `value` in a dense buffer with `inner_loops` innermost, and returns the load that replaces it."""
        loops = (*sorted(value.free_indices.difference(inner_loops), key=str), *inner_loops)
        copy = build_dense_kernel(loops, value)
        self.add_kernel(copy)
        return Load(value.dtype, buffer=copy.buffer, offset=copy.offset)

    def ensure_strided(self, load: Load, loops: Sequence[Symbol]) -> Load:
        """`load`, or a load from a copy, such that each of `loops` has a loop-invariant stride."""
        strides = (get_coefficient(load.offset, loop) for loop in loops)
        if all(stride is not None and not find_loop_indices(stride) for stride in strides):
            return load
        return self.materialize(load, loops)

    def pack_panels(
        self,
        load: Load,
        batch_loops: Sequence[Symbol],
        k_loops: Sequence[Symbol],
        column: Symbol,
        nr: int,
        k_group: int,
    ) -> Load:
        """Packs `load` as `PanelLayout` describes, at compile time if it is a weight. Returns each batch's start."""
        batch_loops = [loop for loop in batch_loops if loop in load.free_indices]
        layout = find_panel_layout(load, batch_loops, k_loops, column, nr)
        if layout:
            return create_packed_load(load, batch_loops, dataclasses.replace(layout, k_group=k_group))
        panel = Symbol("panel", ceil_div(get_extent(column), nr))
        lane = Symbol("lane", nr)
        source_column = panel * nr + lane
        if get_extent(column) % nr != 0:  # The last panel is padded with copies of the last column.
            source_column = minimum(source_column, get_extent(column) - 1)
        step = Symbol("step", get_extent(k_loops[-1]) // k_group)
        group_loops = [Symbol("member", k_group)] if k_group > 1 else []
        batch_inner_loops = (panel, *k_loops[:-1], step, lane, *group_loops)
        copy = build_dense_kernel((*batch_loops, *batch_inner_loops), load)
        source_indices = {column: source_column, k_loops[-1]: step * k_group + total(group_loops)}
        self.add_kernel(substitute_loops(copy, source_indices, {}))
        batch_offset = compute_dense_offset(batch_loops) * get_trip_count(batch_inner_loops)
        return Load(load.dtype, buffer=copy.buffer, offset=batch_offset)


def build_dense_kernel(loops: tuple[Symbol, ...], value: Value) -> Kernel:
    """A kernel that stores `value` row-major over `loops`, in a new buffer."""
    return Kernel(loops, Buffer(value.dtype, get_trip_count(loops)), compute_dense_offset(loops), value)
