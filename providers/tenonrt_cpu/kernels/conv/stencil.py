"""Depthwise convolution and pooling. Adjacent windows overlap, so a block of them shares each load."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol, get_coefficient, substitute
from tenonrt_cpu.codegen.epilogue import emit_interleaved_epilogues
from tenonrt_cpu.codegen.float16 import emit_cast
from tenonrt_cpu.codegen.kernel_builder import KernelBuilder
from tenonrt_cpu.codegen.loop_scope import Bounds, LoopScope
from tenonrt_cpu.codegen.reductions import emit_combine
from tenonrt_cpu.kernels.packing import pack_weights_along
from tenonrt_cpu.llvm.builder import Variable
from tenonrt_cpu.llvm.values import Val
from tenonrt_cpu.target import VectorUnit
from tenonrt_loops.ir.indexing import get_extent, get_size_hint, get_trip_count
from tenonrt_loops.ir.loop_ir import Kernel, Load, Reduction
from tenonrt_loops.ir.loop_transforms import flatten_loops, sort_loops_by_stride

_MIN_BLOCK_SIZE = 4
_MAX_BLOCK_SIZE = 8
_MAX_WINDOW_WIDTH = 11
_MAX_UNROLLED_WINDOW_ROWS = 3
_INTERLEAVED_EPILOGUES = 4
_EPILOGUE_WORK = 4
_STRIDES_AND_DILATIONS = ((1, 1), (2, 1), (1, 2))


@dataclass(eq=False, repr=False)
class Stencil:
    """A work item is a block of `block_size` windows along `x`, vectorized over `channel`.

    `x` advances by `stride` input pixels. The reduction's last loop, over the taps of a window row, advances by
    `dilation` pixels.
    """

    kernel: Kernel
    reduction: Reduction
    outer: Symbol
    x: Symbol
    channel: Symbol
    stride: int
    dilation: int
    block_size: int
    lanes: int

    @property
    def work(self) -> Dim:
        return get_trip_count([self.outer, self.x]) * self._window_work

    @property
    def multiply_adds(self) -> Dim:
        return get_trip_count([self.outer, self.x, self.channel, *self.reduction.loops])

    @property
    def source(self) -> Load:
        source = self.reduction.operands[0]
        assert isinstance(source, Load)
        return source

    @property
    def _window_work(self) -> Dim:
        return get_extent(self.channel) * (get_trip_count(self.reduction.loops) + _EPILOGUE_WORK)

    def emit(self, builder: KernelBuilder) -> None:
        root = LoopScope(builder)
        width = root.emit_extent(self.x)
        block_count = width.ceil_div(self.block_size)
        item_count = root.emit_extent(self.outer) * block_count
        with builder.parallel_for(item_count, root.emit_dim(self._window_work) * self.block_size) as work_item:
            scope = root.bind({self.outer: work_item // block_count})
            max_first_x = width - self.block_size
            with builder.emit_if(max_first_x >= 0):  # The last block overlaps the previous one.
                first_x = (work_item % block_count * self.block_size).min(max_first_x)
                self.emit_block(scope, first_x, self.block_size)
            if not isinstance(get_extent(self.x), int):
                with builder.emit_if(max_first_x < 0), builder.loop(0, width) as x:
                    self.emit_block(scope, x, 1)

    def emit_block(
        self, scope: LoopScope, first_x: Val, window_count: int, channel_bounds: Bounds | None = None
    ) -> None:
        builder = scope.builder
        reduction = self.reduction
        identity = builder.constant(reduction.op.get_identity(reduction.dtype), reduction.dtype, self.lanes)
        for channels in scope.create_child().emit_overlapping_loop(self.channel, self.lanes, channel_bounds):
            accumulators = [builder.variable(identity) for _ in range(window_count)]
            for window_row in self._emit_window_row_loops(channels.bind({self.x: first_x})):
                self._accumulate_window_row(window_row, accumulators)
            channels.hoist_invariants(self.kernel.value, excluded=reduction)
            outputs = [
                channels.bind({self.x: first_x + window, reduction: accumulator.get()})
                for window, accumulator in enumerate(accumulators)
            ]
            for start in range(0, window_count, _INTERLEAVED_EPILOGUES):
                emit_interleaved_epilogues(outputs[start : start + _INTERLEAVED_EPILOGUES], self.x, self.kernel)

    def _emit_window_row_loops(self, scope: LoopScope) -> Iterable[LoopScope]:
        row_loops = self.reduction.loops[:-1]
        match row_loops:
            case [Symbol(extent=int(row_count)) as loop] if row_count <= _MAX_UNROLLED_WINDOW_ROWS:
                return (scope.bind({loop: scope.builder.constant(row)}) for row in range(row_count))
        return scope.emit_loops(row_loops, self.source)

    def _accumulate_window_row(self, scope: LoopScope, accumulators: Sequence[Variable]) -> None:
        """Loads each pixel of one input row once, and adds it to every window of the block that contains it."""
        reduction = self.reduction
        source = self.source
        tap_loop = reduction.loops[-1]
        tap_count = get_size_hint(get_extent(tap_loop))
        weight_load = reduction.operands[1] if len(reduction.operands) > 1 else None
        zero_point = reduction.operands[2] if len(reduction.operands) > 2 else None
        weights = []
        if weight_load:
            tap_scopes = (scope.bind({tap_loop: scope.builder.constant(tap)}) for tap in range(tap_count))
            weights = [emit_cast(tap_scope.emit_value(weight_load), reduction.dtype) for tap_scope in tap_scopes]
        uses_by_pixel: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for window in range(len(accumulators)):
            for tap in range(tap_count):
                uses_by_pixel[window * self.stride + tap * self.dilation].append((window, tap))
        first_pixel, lanes, mask = scope.emit_access(source.buffer, substitute(source.offset, {tap_loop: 0}))
        tap_stride = get_coefficient(source.offset, tap_loop)
        assert tap_stride is not None
        pixel_stride = scope.emit_dim(tap_stride // self.dilation)
        for pixel in sorted(uses_by_pixel):
            element = emit_cast((first_pixel + pixel_stride * pixel).load(lanes, mask), reduction.dtype)
            if zero_point:
                element -= scope.emit_value(zero_point)
            for window, tap in uses_by_pixel[pixel]:
                accumulator = accumulators[window]
                if weights:
                    accumulator.set(element.fma(weights[tap], accumulator.get()))
                else:
                    accumulator.set(emit_combine(reduction.op, accumulator.get(), element))


def schedule_stencil(kernel: Kernel, unit: VectorUnit) -> Stencil | None:
    """None unless the kernel reduces overlapping windows of a channels-last input, with a full vector of channels."""
    reductions = kernel.find_reductions()
    if len(reductions) != 1 or len(kernel.loops) < 2 or not reductions[0].loops:
        return None
    (reduction,) = reductions
    source, *other_operands = reduction.operands
    if not isinstance(source, Load) or source.indirect_indices:
        return None
    *outer_loops, x, channel = sort_loops_by_stride(kernel.loops, source.offset)
    if any(x in operand.free_indices for operand in other_operands):
        return None
    if get_coefficient(source.offset, channel) != 1 or get_size_hint(get_extent(channel)) < unit.get_lane_count():
        return None
    tap_loop = reduction.loops[-1]
    tap_count = get_extent(tap_loop)
    width = get_size_hint(get_extent(x))
    if not isinstance(tap_count, int) or tap_count > _MAX_WINDOW_WIDTH or width < _MIN_BLOCK_SIZE:
        return None
    geometry = _match_stride_and_dilation(source, x, tap_loop)
    if geometry is None:
        return None
    stride, dilation = geometry
    if stride >= tap_count:
        return None
    block_size = _select_block_size(width, tap_count, unit)
    kernel, outer = flatten_loops(pack_weights_along(kernel, channel), outer_loops, "outer")
    lanes = unit.get_lane_count(reduction.dtype)
    return Stencil(kernel, kernel.find_reductions()[0], outer, x, channel, stride, dilation, block_size, lanes)


def _match_stride_and_dilation(source: Load, x: Symbol, tap_loop: Symbol) -> tuple[int, int] | None:
    x_stride = get_coefficient(source.offset, x)
    tap_stride = get_coefficient(source.offset, tap_loop)
    if x_stride is None or tap_stride is None or tap_stride == 0:
        return None
    for stride, dilation in _STRIDES_AND_DILATIONS:
        if x_stride * dilation == tap_stride * stride:
            return (stride, dilation) if tap_stride // dilation * dilation == tap_stride else None
    return None


def _select_block_size(width: int, tap_count: int, unit: VectorUnit) -> int:
    """A block needs a register for each window and each weight. It costs its windows, plus one for its overhead."""
    candidates = [
        size
        for size in range(_MIN_BLOCK_SIZE, min(width, _MAX_BLOCK_SIZE) + 1)
        if size + tap_count < unit.register_count or size == _MIN_BLOCK_SIZE
    ]
    return min(candidates, key=lambda size: -(-width // size) * (size + 1))
