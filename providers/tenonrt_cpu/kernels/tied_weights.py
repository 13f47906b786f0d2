"""Makes a gather read a weight from the panels that a GEMM has packed it in, so that it is resident only once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tenonrt.dims import Dim
from tenonrt.plugin import Weight
from tenonrt_cpu.codegen.schedule import KernelSchedule, ScheduledKernel
from tenonrt_cpu.kernels.gemm.block_gemm import BlockQuantizedGemm
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.kernels.loop_nest import LoopNestKernel
from tenonrt_cpu.kernels.packing import PackedBuffer, PanelLayout
from tenonrt_loops.ir.indexing import compute_dense_strides, compute_offset
from tenonrt_loops.ir.loop_ir import Apply, Buffer, Load, Value
from tenonrt_loops.ir.loop_transforms import rewrite_values
from tenonrt_loops.ir.ops import ElementwiseOp


def share_tied_weights(scheduled: Sequence[ScheduledKernel]) -> list[ScheduledKernel]:
    """The gather becomes strided, which costs little beside the GEMM over the whole weight."""
    packed_weights = {
        buffer.weight: buffer
        for _, schedule in scheduled
        for buffer in _list_weight_buffers(schedule)
        if isinstance(buffer, PackedBuffer) and buffer.weight and _is_reversible(buffer, buffer.weight)
    }
    if not packed_weights:
        return list(scheduled)
    return [step._replace(schedule=_redirect_gathers(step.schedule, packed_weights)) for step in scheduled]


def _list_weight_buffers(schedule: KernelSchedule) -> Iterable[Buffer | None]:
    if isinstance(schedule, TiledGemm):
        yield schedule.b.buffer
    elif isinstance(schedule, BlockQuantizedGemm):
        for output in schedule.outputs:
            for product in output.products:
                yield from (product.weights.quantized, product.weights.scales, product.weights.zero_points)


def _is_reversible(buffer: PackedBuffer, weight: Weight) -> bool:
    layout = buffer.packing
    if not isinstance(layout, PanelLayout) or len(layout.extents) < layout.batch_rank + 2:
        return False
    return layout.offset == 0 and min(layout.strides) >= 0 and layout.keeps_all(weight.size)


def _redirect_gathers(schedule: KernelSchedule, packed_weights: Mapping[Weight, PackedBuffer]) -> KernelSchedule:
    if not isinstance(schedule, LoopNestKernel):
        return schedule
    # A reduction over gathered rows reads too many of them for strided loads.
    if schedule.kernel.find_reductions():
        return schedule
    redirected: dict[Buffer, PackedBuffer] = {}
    for load in schedule.kernel.find_loads():
        weight = load.buffer.weight
        if load.indirect_indices and weight and weight in packed_weights and not isinstance(load.buffer, PackedBuffer):
            redirected[load.buffer] = packed_weights[weight]

    def redirect(value: Value) -> Value:
        if not isinstance(value, Load) or value.buffer not in redirected:
            return value
        packed = redirected[value.buffer]
        assert isinstance(packed.packing, PanelLayout)
        load = replace(value, dtype=packed.dtype, buffer=packed, offset=_map_offset(packed.packing, value.offset))
        return load if load.dtype == value.dtype else Apply(value.dtype, (load,), op=ElementwiseOp.CAST)

    if not redirected:
        return schedule
    return replace(schedule, kernel=replace(schedule.kernel, value=rewrite_values(schedule.kernel.value, redirect)))


def _map_offset(layout: PanelLayout, offset: Dim) -> Dim:
    """Where `layout`, which covers its whole weight, stores the element at `offset`."""
    *coordinates, k, column = (
        offset // stride % extent if extent > 1 else 0 for stride, extent in zip(layout.strides, layout.extents)
    )
    coordinates.insert(layout.batch_rank, column // layout.nr)
    *outer_shape, k_count, nr = layout.shape
    shape = [*outer_shape, k_count // layout.k_group, nr, layout.k_group]
    index = [*coordinates, k // layout.k_group, column % nr, k % layout.k_group]
    return compute_offset(index, compute_dense_strides(shape))
