"""Direct convolution of the patches that the input transform of a Winograd convolution has flagged."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.conv.winograd_patches import TAP_COUNT, WINDOW_SIZE, PatchTransform
from tenonrt_cpu.kernels.gemm.microkernel import KLoop, PanelMicrokernel, RegisterTile, RowTiling, compute_mr
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import FLOAT32, Val
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Buffer, Load

_BLOCK_CHANNELS = 32  # Their im2col panel takes 18 KiB, which stays in L1.


@dataclass(eq=False, repr=False)
class WinogradFallback:
    """Overwrites a flagged patch's first points in `results` with its outputs, in row-major order.

    The GEMM is transposed: the tile's rows are filters, read from the weights as the model stores them, and its columns
    are the patch's outputs. So the fallback needs no packed copy of the weights.
    """

    patches: PatchTransform
    flags: Buffer
    weights: Load
    window_y: Symbol
    window_x: Symbol
    filter: Symbol
    results: Buffer
    plane_size: Dim
    tile: RegisterTile

    @property
    def work(self) -> Dim:
        """For typical inputs, which have no flagged patch."""
        return 0

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        patches = self.patches
        flagged_work = get_extent(patches.channel) * get_extent(self.filter) * TAP_COUNT * self.tile.nr // 2
        with (
            builder.parallel_for(root.emit_dim(patches.patch_count), root.emit_dim(flagged_work)) as patch,
            builder.emit_if(builder.buffers[self.flags][patch], likely=False),
        ):
            self._emit_patch(patch, *patches.locate_patch(root, patch))

    def _emit_patch(self, patch: Val, scope: LoopScope, y: Val, x: Val) -> None:
        builder = scope.builder
        tile = self.tile
        channel = self.patches.channel
        panel = builder.allocate_scratch(FLOAT32, TAP_COUNT * _BLOCK_CHANNELS * tile.nr)
        c = builder.allocate_scratch(FLOAT32, tile.mr * tile.nr)
        channel_count = scope.emit_extent(channel)
        filter_count = scope.emit_extent(self.filter)
        filters = RowTiling(tile.mr, filter_count, get_extent(self.filter))
        results = builder.buffers[self.results] + patch * filter_count
        plane_size = scope.emit_dim(self.plane_size)
        with builder.loop(0, channel_count, _BLOCK_CHANNELS) as first_channel:
            block_size = (channel_count - first_channel).min(_BLOCK_CHANNELS)
            self._emit_im2col(scope, panel, y, x, first_channel, block_size)
            k_loops = [
                KLoop(WINDOW_SIZE, scope.emit_stride(self.weights, self.window_y)),
                KLoop(WINDOW_SIZE, scope.emit_stride(self.weights, self.window_x)),
                KLoop(block_size, scope.emit_stride(self.weights, channel)),
            ]
            zero = builder.constant(0)
            block = scope.bind({self.window_y: zero, self.window_x: zero, channel: first_channel})

            def locate_filter(index: Val) -> Pointer:
                return block.bind({self.filter: index}).emit_pointer(self.weights.buffer, self.weights.offset)

            with builder.loop(0, filters.tile_count) as tile_index:
                for a_rows in filters.emit_height_cases(builder, tile_index, locate_filter):
                    PanelMicrokernel(builder, tile, panel).emit(a_rows, k_loops, c, accumulate=False)
                tile_results = results + filters.emit_first_row(tile_index)
                with builder.loop(0, tile.nr) as output, builder.loop(0, filters.emit_height(tile_index)) as row:
                    target = tile_results + (output * plane_size + row)
                    previous = (first_channel > 0).select(target.load(), 0)
                    target.store(previous + c[row * tile.nr + output])

    def _emit_im2col(
        self, scope: LoopScope, panel: Pointer, y: Val, x: Val, first_channel: Val, block_size: Val
    ) -> None:
        """Fills `panel` as `[window row, window column, channel, output]`."""
        builder = scope.builder
        patches = self.patches
        nr = self.tile.nr
        with builder.loop(0, TAP_COUNT) as tap, builder.loop(0, nr) as output:
            row = patches.clamp_position(scope, patches.y, y + output // patches.output_size + tap // WINDOW_SIZE)
            column = patches.clamp_position(scope, patches.x, x + output % patches.output_size + tap % WINDOW_SIZE)
            with builder.loop(0, block_size) as index:
                element = scope.bind({patches.y: row, patches.x: column, patches.channel: first_channel + index})
                panel[(tap * block_size + index) * nr + output] = element.emit_value(patches.kernel.value)


def select_fallback_tile(unit: VectorUnit, output_count: int) -> RegisterTile:
    """A tile with one column for each of a patch's outputs."""
    lanes = min(unit.get_lane_count(), output_count)
    vectors_per_row = output_count // lanes
    return RegisterTile(FLOAT32, compute_mr(unit, vectors_per_row), vectors_per_row, lanes)
