"""Addresses the rows of keys or values in the decode path, and copies and prefetches them on their first read."""

from __future__ import annotations

from tenonrt.dims import Symbol, get_coefficient, substitute
from tenonrt.plugin import CACHE_LINE
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.attention.kv_cache_copy import KVCacheCopy
from tenonrt_cpu.llvm.pointers import NONTEMPORAL_ALIGNMENT, Pointer
from tenonrt_cpu.llvm.values import Val
from tenonrt_loops.ir.indexing import get_extent, get_size_hint
from tenonrt_loops.ir.loop_ir import Buffer, Load

_PREFETCH_DISTANCE_BYTES = 4096
"""The hardware prefetcher stops at the end of each page."""


class RowReader:
    """Create it outside the loop over `key`, where it emits all that depends only on the head."""

    def __init__(
        self, scope: LoopScope, load: Load, key: Symbol, channel: Symbol, copy: KVCacheCopy | None, is_first_read: Val
    ) -> None:
        scope = scope.create_child()
        head_offset = substitute(load.offset, {key: 0, channel: 0})
        self.load = Load(load.dtype, buffer=Buffer(load.dtype, load.buffer.size), offset=load.offset - head_offset)
        """It replaces the original load in the scopes that `bind_row` returns."""
        self._scope = scope
        self._key = key
        self._channel = channel
        self._head_size = get_size_hint(get_extent(channel))
        self._is_first_read = is_first_read
        self._rows = scope.emit_pointer(load.buffer, head_offset)
        self._past_rows: Pointer | None = None
        if copy:
            self._past_rows = scope.emit_pointer(copy.past.buffer, substitute(copy.past.offset, {key: 0}))
            self._past_length = copy.emit_length(scope)
            self._copied_length = is_first_read.select(self._past_length, 0)
            self._misalignment = self._rows.to_address() & (NONTEMPORAL_ALIGNMENT - 1)

    def bind_row(self, key: Val) -> LoopScope:
        """A row that is being copied is read from the past."""
        builder = self._scope.builder
        scope = self._scope.bind({self._key: key})
        rows = self._rows
        if self._past_rows:
            with builder.emit_if(key < self._copied_length):
                self._copy_row(self._past_rows + key * self._head_size, rows + key * self._head_size)
            address = (key < self._past_length).select(self._past_rows.to_address(), rows.to_address())
            rows = Pointer.from_address(address, rows.dtype)
        builder.buffers[self.load.buffer] = rows
        if get_coefficient(self.load.offset, self._channel) == 1:
            with builder.emit_if(self._is_first_read):
                first_element = scope.bind({self._channel: builder.constant(0)})
                self._prefetch_after(first_element.emit_pointer(self.load.buffer, self.load.offset))
        return scope

    def _copy_row(self, source: Pointer, target: Pointer) -> None:
        """The stores are non-temporal, because a whole pass over the weights precedes the next read of the row."""
        line_length = CACHE_LINE // source.dtype.itemsize
        for is_misaligned in self._scope.builder.emit_cases(self._misalignment, [False, True]):
            store = Pointer.store if is_misaligned else Pointer.store_nontemporal
            for offset in range(0, self._head_size, line_length):
                store(target + offset, (source + offset).load(line_length))

    def _prefetch_after(self, row: Pointer) -> None:
        itemsize = row.dtype.itemsize
        for offset in range(0, self._head_size, CACHE_LINE // itemsize):
            (row + (offset + _PREFETCH_DISTANCE_BYTES // itemsize)).prefetch()
