"""Fuses the producers of a tensor with its consumer, one channel plane at a time, as for padding before a pooling."""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt.dims import Dim, Symbol, get_coefficient
from tenonrt_cpu.cache_sizes import compute_max_intermediate_bytes
from tenonrt_cpu.kernels.fusion.tile_fusion import LoopNestStage, ScratchTensor, TileFusion
from tenonrt_cpu.kernels.loop_nest import schedule_loop_nest
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.ir.indexing import get_extent, get_lower_bound, get_trip_count, unravel_index
from tenonrt_loops.ir.loop_ir import Buffer, Kernel
from tenonrt_loops.ir.loop_transforms import substitute_buffers, substitute_loops

_MIN_PLANE_COUNT = 16
_MIN_PLANE_BYTES = 512  # A smaller plane would not amortize the setup of each stage's loops.


def fuse_per_plane(producers: Sequence[Kernel], consumer: Kernel, unit: VectorUnit) -> TileFusion | None:
    """`producers` write all of a tensor, which only `consumer` reads. The smallest plane that fits is used."""
    tensor = producers[0].buffer
    for depth in range(len(consumer.loops) - 1, 0, -1):
        plane_count = get_trip_count(consumer.loops[:depth])
        plane_size = compute_plane_size(tensor, plane_count)
        if plane_size is None:
            continue
        plane = Symbol("plane", plane_count)
        intermediate = Buffer(tensor.dtype, 0)
        kernels = [_restrict_to_plane(kernel, plane, tensor, intermediate) for kernel in (*producers, consumer)]
        if all(kernels):
            stages = tuple(LoopNestStage(schedule_loop_nest(kernel, unit), plane) for kernel in kernels if kernel)
            return TileFusion(stages, (ScratchTensor(intermediate, plane_size),), 1, plane_count, max_tile_rows=1)
    return None


def compute_plane_size(tensor: Buffer, plane_count: Dim) -> int | None:
    """The elements in each of `plane_count` planes of `tensor`. None if such planes are too few, small or large."""
    if get_lower_bound(plane_count) < _MIN_PLANE_COUNT:
        return None
    plane_size = tensor.size // plane_count
    if not isinstance(plane_size, int) or plane_size * plane_count != tensor.size:
        return None
    is_in_range = _MIN_PLANE_BYTES <= plane_size * tensor.dtype.itemsize <= compute_max_intermediate_bytes()
    return plane_size if is_in_range else None


def substitute_plane(kernel: Kernel, plane: Symbol) -> Kernel | None:
    """`kernel` with `plane` for its outer loops. None unless some of them have as many iterations as `plane`."""
    prefixes = (kernel.loops[:depth] for depth in range(1, len(kernel.loops)))
    plane_loops = next((loops for loops in prefixes if get_trip_count(loops) == get_extent(plane)), None)
    if plane_loops is None:
        return None
    indices = unravel_index(plane, [*map(get_extent, plane_loops)])
    return substitute_loops(kernel, dict(zip(plane_loops, indices)), {})


def _restrict_to_plane(whole: Kernel, plane: Symbol, tensor: Buffer, intermediate: Buffer) -> Kernel | None:
    """`whole` for one `plane`, with `intermediate` for `tensor`. None unless each plane accesses only its own part."""
    kernel = substitute_plane(whole, plane)
    if kernel is None:
        return None
    offsets = [load.offset for load in kernel.find_loads() if load.buffer is tensor] or [kernel.offset]
    if any(get_coefficient(offset, plane) != tensor.size // get_extent(plane) for offset in offsets):
        return None
    return substitute_buffers(kernel, {tensor: intermediate})
