"""Copies a decoder's KV cache from past to present while attention reads it, so that it is read from memory once."""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Symbol, get_coefficient, is_nonnegative, substitute
from tenonrt.plugin import CACHE_LINE
from tenonrt_cpu.codegen.loop_scope import LoopScope
from tenonrt_cpu.kernels.cache_append import CacheAppend
from tenonrt_cpu.llvm.values import INT64, Val
from tenonrt_loops.ir.indexing import find_loop_indices, get_extent
from tenonrt_loops.ir.loop_ir import IndexExpr, Kernel, Load, Value
from tenonrt_loops.ir.loop_transforms import flatten_loops


@dataclass(eq=False, repr=False)
class KVCacheCopy:
    """Copies the first `past_length` rows of each head from `past` to `present`. Both load a row's first element."""

    present: Load
    past: Load
    key: Symbol
    past_length: Value

    def emit_length(self, scope: LoopScope) -> Val:
        """How many rows the head in `scope` copies: none if the past and the present share a buffer."""
        buffers = scope.builder.buffers
        is_in_place = buffers[self.past.buffer].to_address().eq(buffers[self.present.buffer].to_address())
        return is_in_place.select(0, scope.emit_value(self.past_length).min(scope.emit_extent(self.key)))


def match_kv_cache_copy(copy: Kernel, load: Load, head: Symbol, key: Symbol, channel: Symbol) -> KVCacheCopy | None:
    """None unless attention, which performs `load` over `head`, `key` and `channel`, can do the whole `copy`."""
    head_size = _get_copyable_head_size(load, channel)
    if head_size is None:
        return None
    if not isinstance(copy.value, Load) or copy.value.indirect_indices or not copy.loops:
        return None
    inner = copy.loops[-1]
    past_length = get_extent(inner) // head_size
    copy, outer = flatten_loops(copy, copy.loops[:-1], "outer")
    source = copy.value
    assert isinstance(source, Load)
    if get_extent(outer) != get_extent(head) or past_length * head_size != get_extent(inner):
        return None
    if not find_loop_indices(load.offset) <= {head, key, channel}:
        return None
    if substitute(copy.offset, {outer: head, inner: key * head_size + channel}) != load.offset:
        return None
    are_rows_contiguous = get_coefficient(source.offset, inner) == 1 and get_coefficient(load.offset, channel) == 1
    if not are_rows_contiguous or not is_nonnegative(get_extent(key) - past_length):
        return None
    past_offset = substitute(source.offset, {outer: head, inner: key * head_size})
    past = Load(load.dtype, buffer=source.buffer, offset=past_offset)
    present = Load(load.dtype, buffer=load.buffer, offset=substitute(load.offset, {channel: 0}))
    return KVCacheCopy(present, past, key, IndexExpr(INT64, dim=past_length))


def match_cache_append(
    append: CacheAppend, load: Load, head: Symbol, key: Symbol, channel: Symbol
) -> KVCacheCopy | None:
    """The part of the copy in `append` that attention can do, which is its slots below the extent of `key`."""
    cache = append.cache
    head_size = _get_copyable_head_size(load, channel)
    if head_size is None or head_size != cache.width or get_extent(head) != cache.batch_size * cache.head_count:
        return None
    row_offset = (head * cache.length + key) * head_size
    if load.offset != row_offset + channel:
        return None
    past = Load(load.dtype, buffer=append.past, offset=(head * cache.past_length + key) * head_size)
    present = Load(load.dtype, buffer=load.buffer, offset=row_offset)
    start = Load(INT64, buffer=append.starts, offset=head // cache.head_count)
    return KVCacheCopy(present, past, key, start)


def _get_copyable_head_size(load: Load, channel: Symbol) -> int | None:
    """None unless a row is a whole number of cache lines."""
    head_size = get_extent(channel)
    if not isinstance(head_size, int) or head_size == 0 or head_size * load.dtype.itemsize % CACHE_LINE != 0:
        return None
    return head_size
