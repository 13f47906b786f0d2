"""Finds the GEMMs that join a `TileFusion`, such as the projection that ends an inverted residual block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from tenonrt.dims import Dim, is_nonnegative
from tenonrt_cpu.cache_sizes import compute_max_intermediate_bytes
from tenonrt_cpu.codegen.fused_steps import merge_source_nodes
from tenonrt_cpu.codegen.schedule import KernelSchedule, ScheduledKernel
from tenonrt_cpu.kernels.fusion.buffer_uses import count_buffer_uses
from tenonrt_cpu.kernels.fusion.conv_stencil import FusedConvStencil
from tenonrt_cpu.kernels.fusion.tile_fusion import GemmStage, ScratchTensor, TileFusion, TileStage
from tenonrt_cpu.kernels.gemm.cache_blocking import compute_max_resident_bytes
from tenonrt_cpu.kernels.gemm.tiled import TiledGemm
from tenonrt_cpu.llvm.values import FLOAT32
from tenonrt_loops import Program
from tenonrt_loops.ir.indexing import get_extent, get_lower_bound, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, Kernel
from tenonrt_loops.ir.loop_transforms import substitute_buffers
from tenonrt_loops.ir.resizable_buffers import AliasBuffer

_MAX_STAGE_COUNT = 3
_MAX_TILE_BYTES = 160 << 10
"""Larger tiles are too few to balance the load."""
# With these bounds, the scratch of all stages stays within a kernel's limit.
_MAX_STENCIL_INPUT_BYTES = 256 << 10
_MAX_MC_TILES = 16
_MIN_TILE_PIXELS = 48
_MIN_ROWS_PER_HALO_ROW = 2


@dataclass(eq=False)
class _Chain:
    """A row of the fusion is `row_pixels` pixels, each of which is one row of a GEMM."""

    steps: list[ScheduledKernel]
    kernels: list[Kernel]
    """The scheduled form of each kernel in `steps`."""
    segment_count: Dim
    segment_rows: Dim
    row_pixels: int
    min_tile_rows: int
    weight_bytes: int
    channel_counts: dict[Buffer, int] = field(default_factory=dict)
    """For the result of each step, which is dense and channels-last."""

    @property
    def pixel_count(self) -> Dim:
        return self.segment_count * self.segment_rows * self.row_pixels

    def compute_max_tile_rows(self, intermediates: Collection[Buffer]) -> int:
        pixel_bytes = sum(self.channel_counts[buffer] * buffer.dtype.itemsize for buffer in intermediates)
        return min(2 * compute_max_intermediate_bytes(), _MAX_TILE_BYTES) // (pixel_bytes * self.row_pixels)

    def append(self, step: ScheduledKernel) -> bool:
        """Adds `step` if it reads a large result of the last one, pixel by pixel."""
        gemm = _get_float_gemm(step.schedule)
        last = self.steps[-1].kernel
        if gemm is None or gemm.a.buffer is not last.buffer or last.buffer not in self.channel_counts:
            return False
        if step.kernel.enclosing_loop is not last.enclosing_loop or len(self.steps) == _MAX_STAGE_COUNT:
            return False
        if get_extent(gemm.row) != self.pixel_count or not self._reads_own_pixels(gemm):
            return False
        if any(gemm.kernel.buffer in (kernel.buffer, *kernel.get_read_buffers()) for kernel in self.kernels):
            return False
        # A smaller tensor stays in L2 anyway, and larger weights would be read from memory for each tile.
        resident_bytes = compute_max_resident_bytes()
        weight_bytes = self.weight_bytes + _count_weight_bytes(gemm)
        if not weight_bytes <= resident_bytes <= get_lower_bound(last.buffer.size) * last.buffer.dtype.itemsize:
            return False
        if self.compute_max_tile_rows(self.channel_counts) < self.min_tile_rows:
            return False
        self.weight_bytes = weight_bytes
        self.steps.append(step)
        self.kernels.append(gemm.kernel)
        self.channel_counts |= _match_dense_result(gemm)
        return True

    def _reads_own_pixels(self, gemm: TiledGemm) -> bool:
        for load in gemm.kernel.find_loads():
            channel_count = self.channel_counts.get(load.buffer)
            if channel_count is not None:
                channel = load.offset - gemm.row * channel_count
                if not (is_nonnegative(channel) and is_nonnegative(channel_count - 1 - channel)):
                    return False
        return True


def fuse_gemm_chains(steps: Sequence[ScheduledKernel], program: Program) -> list[ScheduledKernel]:
    use_counts = count_buffer_uses(program.kernels, program.outputs)
    result = []
    index = 0
    while index < len(steps):
        step = steps[index]
        index += 1
        chain = _start_chain(step)
        while chain and index < len(steps) and chain.append(steps[index]):
            index += 1
        result.append(_build_step(chain, use_counts) if chain and len(chain.steps) > 1 else step)
    return result


def _get_float_gemm(schedule: KernelSchedule) -> TiledGemm | None:
    if not isinstance(schedule, TiledGemm) or schedule.a.dtype != FLOAT32 or get_extent(schedule.batch) != 1:
        return None
    kernel = schedule.kernel
    has_aliases = any(isinstance(buffer, AliasBuffer) for buffer in (kernel.buffer, *kernel.get_read_buffers()))
    return schedule if schedule.b.buffer.weight and not has_aliases else None


def _count_weight_bytes(gemm: TiledGemm) -> int:
    return get_size_hint(get_trip_count([gemm.column, gemm.outer_k, *gemm.k_loops])) * gemm.b.dtype.itemsize


def _match_dense_result(gemm: TiledGemm) -> dict[Buffer, int]:
    channel_count = get_extent(gemm.column)
    if isinstance(channel_count, int) and gemm.kernel.offset == gemm.row * channel_count + gemm.column:
        return {gemm.kernel.buffer: channel_count}
    return {}


def _start_chain(step: ScheduledKernel) -> _Chain | None:
    schedule = step.schedule
    if not isinstance(schedule, FusedConvStencil):
        gemm = _get_float_gemm(schedule)
        if gemm is None:
            return None
        row_count = get_extent(gemm.row)
        weight_bytes = _count_weight_bytes(gemm)
        return _Chain([step], [gemm.kernel], 1, row_count, 1, _MIN_TILE_PIXELS, weight_bytes, _match_dense_result(gemm))
    stencil = schedule.stencil
    layout = schedule.layout
    width, channel_count = (get_size_hint(get_extent(loop)) for loop in (stencil.x, stencil.channel))
    is_dense = stencil.kernel.offset == (stencil.outer * width + stencil.x) * channel_count + stencil.channel
    if not is_dense or schedule.count_block_rows(_MAX_STENCIL_INPUT_BYTES) < 1:
        return None
    halo_rows = max(layout.window_height - layout.stride, 0)
    return _Chain(
        steps=[step],
        kernels=[schedule.conv.kernel, stencil.kernel],
        segment_count=layout.image_count,
        segment_rows=layout.output_height,
        row_pixels=width,
        min_tile_rows=max(_MIN_ROWS_PER_HALO_ROW * halo_rows, 1),
        weight_bytes=_count_weight_bytes(schedule.conv),
        channel_counts={stencil.kernel.buffer: channel_count},
    )


def _build_step(chain: _Chain, use_counts: Counter[Buffer]) -> ScheduledKernel:
    """An intermediate moves to scratch unless a kernel outside the chain uses it."""
    intermediates = [step.kernel.buffer for step in chain.steps[:-1]]
    chain_use_counts = count_buffer_uses(chain.kernels)
    replacements = {
        buffer: Buffer(buffer.dtype, 0) for buffer in intermediates if chain_use_counts[buffer] == use_counts[buffer]
    }
    max_tile_rows = chain.compute_max_tile_rows(intermediates)
    fusion = TileFusion(
        stages=tuple(_build_stage(step.schedule, chain.row_pixels, replacements) for step in chain.steps),
        scratch_tensors=tuple(
            ScratchTensor(replacement, chain.channel_counts[buffer] * chain.row_pixels)
            for buffer, replacement in replacements.items()
        ),
        segment_count=chain.segment_count,
        segment_rows=chain.segment_rows,
        max_tile_rows=max_tile_rows,
    )
    source_nodes = merge_source_nodes(chain.steps)
    return ScheduledKernel(replace(chain.steps[-1].kernel, source_nodes=source_nodes), fusion)


def _build_stage(schedule: KernelSchedule, row_pixels: int, replacements: dict[Buffer, Buffer]) -> TileStage:
    if isinstance(schedule, FusedConvStencil):
        kernel = substitute_buffers(schedule.stencil.kernel, replacements)
        stencil = replace(schedule.stencil, kernel=kernel, reduction=kernel.find_reductions()[0])
        block_rows = min(schedule.max_block_rows, schedule.count_block_rows(_MAX_STENCIL_INPUT_BYTES))
        return replace(schedule, conv=_limit_scratch(schedule.conv), stencil=stencil, max_block_rows=block_rows)
    assert isinstance(schedule, TiledGemm)
    kernel = substitute_buffers(schedule.kernel, replacements)
    gemm = replace(schedule, kernel=kernel, reduction=kernel.find_reductions()[0])
    return GemmStage(_limit_scratch(gemm), row_pixels)


def _limit_scratch(gemm: TiledGemm) -> TiledGemm:
    return replace(gemm, mc_tiles=min(gemm.mc_tiles, _MAX_MC_TILES))
