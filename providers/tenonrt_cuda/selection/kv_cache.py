"""KV cache updates. The present cache is a copy of the past cache, followed by a scatter of the new rows.

If the caller binds both to one buffer, the copy is skipped, so a decode step's cost does not depend on the capacity.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tenonrt.dims import Symbol
from tenonrt_cuda.ir.buffers import count_consumers
from tenonrt_cuda.ir.kernel_list import AnyKernel, KernelList
from tenonrt_cuda.ir.scatter import create_index_symbol, create_scatter_value
from tenonrt_cuda.ir.values import apply_op, compute_dense_offset, create_index_expr, load_element
from tenonrt_loops import Program
from tenonrt_loops.analysis.attention import find_attention, find_mask
from tenonrt_loops.ir.extern import CacheAppendParams, CacheShape, ExternParams, ScatterParams
from tenonrt_loops.ir.indexing import compute_dense_strides, compute_offset, get_trip_count
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, Load, Value, is_extern_kernel
from tenonrt_loops.ir.ops import ElementwiseOp


@dataclass(frozen=True)
class _CacheCopyParams(ExternParams):
    """The copy of a past cache, before `plan_cache_copy` replaces it with a `CacheCopy`."""

    cache: CacheShape


@dataclass
class CacheCopy(ExternParams):
    kernel: Kernel
    past: Buffer
    is_skipped_in_place: bool
    """False if a consumer depends on the zeroed slots, or if the past and the present cannot share a buffer."""


def split_cache_updates(program: Program) -> Program:
    """Splits each update into an extern kernel for the copy, and a scatter kernel that passes transform as usual."""
    kernels: KernelList = []
    for kernel in program.kernels:
        if is_extern_kernel(kernel, CacheAppendParams):
            copy_kernel, scatter_kernel = _split_append(kernel)
        elif is_extern_kernel(kernel, ScatterParams):
            copy_kernel, scatter_kernel = _split_scatter(kernel)
        else:
            kernels.append(kernel)
            continue
        kernels.append(copy_kernel)
        if get_trip_count(scatter_kernel.loops) != 0:
            kernels.append(scatter_kernel)
    return dataclasses.replace(program, kernels=kernels)


def _split_append(update: ExternKernel) -> tuple[ExternKernel, Kernel]:
    cache = update.get_params(CacheAppendParams).cache
    past, new_rows, starts, stops = update.inputs
    loops = tuple(Symbol(f"new{axis}", size) for axis, size in enumerate(update.input_shapes[1]))
    sequence, token, head, element = loops
    index = apply_op(ElementwiseOp.ADD, load_element(starts, sequence), create_index_expr(token))
    limit = apply_op(ElementwiseOp.MINIMUM, load_element(stops, sequence), create_index_expr(cache.length))
    value = create_scatter_value(_mask_index(index, limit), load_element(new_rows, compute_dense_offset(loops)))
    slot = create_index_symbol(cache.length)
    offset = ((sequence * cache.head_count + head) * cache.length + slot) * cache.width + element
    copy_inputs = (past,) if cache.preserves_unused_slots else (past, starts)
    copy_kernel = dataclasses.replace(update, params=_CacheCopyParams(cache), inputs=copy_inputs)
    return copy_kernel, Kernel(loops, update.buffer, offset, value, update.source_nodes, update.enclosing_loop)


def _split_scatter(update: ExternKernel) -> tuple[ExternKernel, Kernel]:
    """`update` comes from TensorScatter or Unique, so its row indices are distinct."""
    past, row_indices, new_rows = update.inputs
    (row_count, width), (new_row_count,), _ = update.input_shapes
    new_row = Symbol("update", new_row_count)
    element = Symbol("element", width)
    value = create_scatter_value(load_element(row_indices, new_row), load_element(new_rows, new_row * width + element))
    offset = create_index_symbol(row_count) * width + element
    cache = CacheShape(1, 1, row_count, row_count, width, preserves_unused_slots=True)
    copy_kernel = dataclasses.replace(update, params=_CacheCopyParams(cache), inputs=(past,))
    scatter_kernel = Kernel(
        (new_row, element), update.buffer, offset, value, update.source_nodes, update.enclosing_loop
    )
    return copy_kernel, scatter_kernel


def hoist_cache_copies(program: Program) -> Program:
    """Hoists each copy into an output to just after its producers, so the key and value scatters can share a launch."""
    if any(kernel.enclosing_loop is not None for kernel in program.kernels):
        return program
    last_writes = {kernel.buffer: index for index, kernel in enumerate(program.kernels)}
    sort_keys: dict[AnyKernel, float] = {}
    for index, kernel in enumerate(program.kernels):
        sort_keys[kernel] = index
        if is_extern_kernel(kernel, _CacheCopyParams) and kernel.buffer in program.outputs:
            last_producer_index = max(last_writes.get(buffer, -1) for buffer in kernel.inputs)
            sort_keys[kernel] = min(index, last_producer_index + 0.5)
    return dataclasses.replace(program, kernels=sorted(program.kernels, key=sort_keys.__getitem__))


def find_masked_caches(kernels: KernelList) -> set[Buffer]:
    """Returns the caches that only masked attention reads. Their unused slots need not be zeroed."""
    zeroed_caches = {
        kernel.buffer
        for kernel in kernels
        if is_extern_kernel(kernel, _CacheCopyParams)
        and not kernel.get_params(_CacheCopyParams).cache.preserves_unused_slots
    }
    masked_reads: set[Buffer] = set()
    unmasked_reads: set[Buffer] = set()
    for kernel in kernels:
        attention = find_attention(kernel)
        if attention and find_mask(attention):
            masked_reads.update(kernel.get_read_buffers())
        else:
            unmasked_reads.update(kernel.get_read_buffers())
    return (zeroed_caches & masked_reads) - unmasked_reads


def plan_cache_copy(extern: ExternKernel, program: Program, masked_caches: set[Buffer]) -> ExternKernel:
    """Gives a cache copy its `CacheCopy` parameters, and returns any other `extern` unchanged."""
    if not isinstance(extern.params, _CacheCopyParams):
        return extern
    cache = extern.params.cache
    past = extern.inputs[0]
    can_alias = past in program.inputs.values() and extern.buffer in program.outputs
    needs_zeroing = not cache.preserves_unused_slots and extern.buffer not in masked_caches
    params = CacheCopy(_build_copy_kernel(extern, cache), past, is_skipped_in_place=can_alias and not needs_zeroing)
    return dataclasses.replace(extern, params=params)


def _build_copy_kernel(extern: ExternKernel, cache: CacheShape) -> Kernel:
    past = extern.inputs[0]
    shape = cache.batch_size, cache.head_count, cache.length, cache.width
    loops = tuple(Symbol(f"cache{axis}", size) for axis, size in enumerate(shape))
    sequence, head, slot, element = loops
    limit: Value = create_index_expr(cache.past_length)
    if not cache.preserves_unused_slots:
        limit = apply_op(ElementwiseOp.MINIMUM, load_element(extern.inputs[1], sequence), limit)
    past_slot = Symbol("past slot", cache.past_length)
    past_offset = ((sequence * cache.head_count + head) * cache.past_length + past_slot) * cache.width + element
    past_index = _mask_index(create_index_expr(slot), limit)
    load = Load(past.dtype, (past_index,), buffer=past, offset=past_offset, indirect_indices=(past_slot,))
    # A scatter stores nothing after a failed check. That check's start of 0 would otherwise zero a cache in place.
    offset = compute_offset((sequence, head, create_index_symbol(cache.length), element), compute_dense_strides(shape))
    value = create_scatter_value(create_index_expr(slot), load)
    return Kernel(loops, extern.buffer, offset, value, extern.source_nodes)


def find_in_place_outputs(program: Program) -> dict[int, int]:
    """Maps the index of each output that may alias an input to the index of that input."""
    consumer_counts = count_consumers(program.kernels)
    input_indices = {buffer: index for index, buffer in program.inputs.items() if consumer_counts[buffer] == 1}
    in_place = {}
    for kernel in program.kernels:
        if not is_extern_kernel(kernel, CacheCopy) or kernel.enclosing_loop is not None:
            continue
        past = kernel.get_params(CacheCopy).past
        if kernel.buffer in program.outputs and past in input_indices:
            in_place[program.outputs.index(kernel.buffer)] = input_indices[past]
    return in_place


def _mask_index(index: Value, limit: Value) -> Value:
    """Returns `index` if it is below `limit`, or else -1, at which a scatter stores nothing and a load gives 0."""
    return apply_op(ElementwiseOp.WHERE, apply_op(ElementwiseOp.LESS, index, limit), index, create_index_expr(-1))
