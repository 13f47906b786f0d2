"""The division of a Winograd convolution into patches, which its kernels share."""

from __future__ import annotations

from dataclasses import dataclass, field

from tenonrt.dims import Dim, Symbol, ceil_div
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.llvm.values import Val
from tenonrt_cpu.target import select_vector_width
from tenonrt_loops.ir.indexing import get_extent
from tenonrt_loops.ir.loop_ir import Buffer, Kernel

WINDOW_SIZE = 3
TAP_COUNT = WINDOW_SIZE**2
TRANSFORM_COST = 25
"""The cost of transforming one element, in multiply-adds."""
_PLANE_PADDING = 16  # Planes that are a multiple of 4 KiB apart would all map to one cache set.


@dataclass(eq=False, repr=False)
class PatchTransform:
    """The base of the input and output transforms of F(`output_size`², 3²). A work item is one patch.

    `y` and `x` run over the outputs of the convolution.
    """

    kernel: Kernel
    transformed: Buffer
    """`[point, patch, channel]`: one padded plane for each point of the Winograd domain."""
    image: Symbol
    y: Symbol
    x: Symbol
    channel: Symbol
    output_size: int
    lanes: int
    flags: Buffer | None = field(default=None, kw_only=True)
    """For each patch of a float convolution, whether `WinogradFallback` computes it."""

    @property
    def input_size(self) -> int:
        return self.output_size + WINDOW_SIZE - 1

    @property
    def point_count(self) -> int:
        return self.input_size**2

    @property
    def vector_width(self) -> int:
        return select_vector_width(get_extent(self.channel), self.lanes)

    @property
    def patch_count(self) -> Dim:
        return get_extent(self.image) * self._count_patches_along(self.y) * self._count_patches_along(self.x)

    @property
    def plane_size(self) -> Dim:
        return self.patch_count * get_extent(self.channel) + _PLANE_PADDING

    @property
    def work(self) -> Dim:
        return self.patch_count * self._patch_work

    @property
    def _patch_work(self) -> Dim:
        return get_extent(self.channel) * self.point_count * TRANSFORM_COST // 2

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        with builder.parallel_for(root.emit_dim(self.patch_count), root.emit_dim(self._patch_work)) as patch:
            self._emit_patch(patch, *self.locate_patch(root, patch))

    def locate_patch(self, root: LoopScope, patch: Val) -> tuple[LoopScope, Val, Val]:
        """A scope that binds the patch's image, and the row and column of its first pixel."""
        patch_rows = root.emit_dim(self._count_patches_along(self.y))
        patch_columns = root.emit_dim(self._count_patches_along(self.x))
        y = patch // patch_columns % patch_rows * self.output_size
        x = patch % patch_columns * self.output_size
        return root.bind({self.image: patch // patch_columns // patch_rows}), y, x

    @staticmethod
    def clamp_position(scope: LoopScope, loop: Symbol, position: Val) -> Val:
        """A patch that extends past the input repeats its edge. That affects only outputs that are not stored."""
        return position.min(scope.emit_dim(get_extent(loop) + 1))

    def _count_patches_along(self, loop: Symbol) -> Dim:
        return ceil_div(get_extent(loop), self.output_size)

    def _emit_patch(self, patch: Val, scope: LoopScope, y: Val, x: Val) -> None:
        raise NotImplementedError
