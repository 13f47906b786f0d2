"""Brings blocks of keys and values into the cache for prefill attention, by packing and by prefetching."""

from __future__ import annotations

from tenonrt.dims import Symbol, get_coefficient
from tenonrt.plugin import CACHE_LINE
from tenonrt_cpu.codegen.loop_scope import Bounds, LoopScope
from tenonrt_cpu.kernels.attention.problem import AttentionProblem
from tenonrt_cpu.kernels.gemm.microkernel import RegisterTile
from tenonrt_cpu.kernels.gemm.prefetcher import Prefetcher, StridedPrefetcher
from tenonrt_cpu.llvm.pointers import Pointer
from tenonrt_cpu.llvm.values import UINT8, Val
from tenonrt_loops.ir.indexing import get_extent, get_size_hint
from tenonrt_loops.ir.loop_ir import Apply, Buffer, Kernel, Load
from tenonrt_loops.ir.ops import ElementwiseOp

KEY_BLOCK_SIZE = 132
_MAX_PACKED_ROW_BYTES = 1024
_MIN_CONFLICTING_STRIDE_BYTES = 256
"""A column of a block with this row stride, or a multiple, maps to too few sets of L1 to stay there."""


def pack_block(
    scope: LoopScope,
    load: Load,
    loops: tuple[Symbol, Symbol],
    block: Bounds,
    tile: RegisterTile,
    by_column: bool = False,
) -> Load:
    """Returns a load of the keys or values in `block` for the microkernel. `loops` are the key and the channel.

    The block is copied once for all panels if it must be widened, or if its rows would evict each other from L1, as
    those of interleaved heads do. `by_column` tells that the microkernel reads a few channels of every row at a time.
    """
    builder = scope.builder
    key, channel = loops
    head_size = get_size_hint(get_extent(channel))
    row_bytes = head_size * tile.dtype.itemsize
    has_conflicts = by_column and row_bytes % _MIN_CONFLICTING_STRIDE_BYTES == 0
    stride = head_size + CACHE_LINE // tile.dtype.itemsize if has_conflicts else head_size
    is_cheap = get_coefficient(load.offset, channel) == 1 and row_bytes <= _MAX_PACKED_ROW_BYTES
    if load.dtype == tile.dtype and (not is_cheap or get_coefficient(load.offset, key) == stride):
        return load
    buffer = Buffer(tile.dtype, KEY_BLOCK_SIZE * stride)
    builder.buffers[buffer] = builder.allocate_scratch(tile.dtype, KEY_BLOCK_SIZE * stride) + block[0] * -stride
    element = load if load.dtype == tile.dtype else Apply(tile.dtype, (load,), op=ElementwiseOp.CAST)
    copy = Kernel(loops, buffer, key * stride + channel, element)
    with builder.loop(*block) as index:
        for channels in scope.bind({key: index}).emit_vector_loop(channel, tile.lanes):
            channels.store_result(copy)
    return Load(tile.dtype, buffer=buffer, offset=copy.offset)


class NextBlockPrefetcher:
    """Prefetches the next block's keys and values, and the next head's queries, while a block is multiplied.

    The rows of interleaved heads are too short and far apart for the hardware prefetcher. Each GEMM of each panel has
    a slot, and prefetches one column of cache lines of one operand.
    """

    def __init__(
        self, scope: LoopScope, problem: AttentionProblem, first_query: Val, next_key: Val, is_last_block: Val
    ) -> None:
        self._builder = scope.builder
        self._columns: list[tuple[Val, Val]] = []
        """The first address and the stride in bytes, for each slot."""
        head = scope.emit_dim(problem.head)
        # A new scope has no cached index arithmetic for the current head.
        root = LoopScope(scope.builder)
        next_block = root.bind(
            {problem.head: is_last_block.select(head + 1, head), problem.key: is_last_block.select(0, next_key)}
        )
        self._add_columns(next_block, problem.values, problem.key, problem.channel)
        if problem.qk_dot:
            (depth,) = problem.qk_dot.loops
            self._add_columns(next_block, problem.keys, problem.key, depth)
            next_head = root.bind({problem.head: head + 1, problem.query: first_query})
            for load in problem.qk_dot.operands[1].walk():
                if isinstance(load, Load):
                    self._add_columns(next_head, load, problem.query, depth)

    def create_prefetcher(self, slot: Val) -> Prefetcher | None:
        """A `slot` past the last column repeats that column."""
        if not self._columns:
            return None
        address, stride_bytes = self._columns[-1]
        for index, (column_address, column_stride) in enumerate(self._columns[:-1]):
            address = slot.eq(index).select(column_address, address)
            stride_bytes = slot.eq(index).select(column_stride, stride_bytes)
        return StridedPrefetcher(self._builder, Pointer.from_address(address, UINT8), stride_bytes)

    def _add_columns(self, scope: LoopScope, load: Load, row: Symbol, channel: Symbol) -> None:
        row_stride = get_coefficient(load.offset, row)
        if load.indirect_indices or row_stride is None or get_coefficient(load.offset, channel) != 1:
            return
        itemsize = load.dtype.itemsize
        start = scope.bind({channel: self._builder.constant(0)}).emit_pointer(load.buffer, load.offset).to_address()
        stride_bytes = scope.emit_dim(row_stride * itemsize)
        row_bytes = min(get_size_hint(get_extent(channel)) * itemsize, _MAX_PACKED_ROW_BYTES)
        self._columns += [(start + offset, stride_bytes) for offset in range(0, row_bytes, CACHE_LINE)]
