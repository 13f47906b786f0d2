"""Selects the kernels behind NonZero, Compress, TopK, Unique, NonMaxSuppression, RoiAlign and CumSum."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from tenonrt.dims import Dim, Symbol, ceil_div, minimum, product
from tenonrt.errors import CompileError
from tenonrt_cuda.codegen.box_suppression import BoxSuppression
from tenonrt_cuda.codegen.counting import ChunkSums, Histogram
from tenonrt_cuda.codegen.roi_align import RoiAlign
from tenonrt_cuda.codegen.sorting import FirstOccurrences, MergePass
from tenonrt_cuda.ir.kernel_list import KernelList
from tenonrt_cuda.ir.scatter import create_index_symbol, create_scatter_value
from tenonrt_cuda.ir.values import INT64, apply_op, create_index_expr, create_literal, load_element
from tenonrt_cuda.selection.extern_calls import create_generated_call, create_shape_dispatch
from tenonrt_loops.ir.extern import (
    ArgsortParams,
    ExternParams,
    FirstOccurrencesParams,
    RoiAlignParams,
    ScanParams,
    ScatterIntoZerosParams,
    SuppressBoxesParams,
    TopKParams,
    TrueIndicesParams,
)
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp

_CHUNK_LENGTH = 128
_MAX_SEQUENTIAL_LENGTH = 4 * _CHUNK_LENGTH
"""A longer prefix sum takes three launches: the totals of its chunks, their prefix sums, and the chunks."""
_EXCLUSIVE_SUM = ScanParams(ReductionOp.SUM, exclusive=True, reverse=False)


def has_kernels(params: ExternParams) -> bool:
    """A cumulative product stays sequential, because the product of one chunk may overflow where no prefix does."""
    if isinstance(params, ScanParams):
        return params.op is ReductionOp.SUM
    return type(params) in _SELECTORS


def select_kernels(extern: ExternKernel) -> KernelList:
    return _SELECTORS[type(extern.params)](extern)


def select_histogram_kernels(extern: ExternKernel) -> KernelList:
    """`extern` counts the occurrences for Unique."""
    params = extern.get_params(ScatterIntoZerosParams)
    bin_indices, weights = extern.inputs
    if params.op is not ReductionOp.SUM or weights.dtype != INT64:
        raise CompileError("only int64 sums are scattered into zeros")
    index = Symbol("bin", extern.buffer.size)
    zeros = Kernel((index,), extern.buffer, index, create_literal(0, INT64), extern.source_nodes, extern.enclosing_loop)
    return [zeros, create_generated_call(Histogram(extern, product(extern.input_shapes[0]), bin_indices, weights))]


def _derive_extern(extern: ExternKernel, inputs: Sequence[Buffer], target: Buffer) -> ExternKernel:
    """Returns the description of one launch of `extern`. `inputs` includes its scratch buffers."""
    return dataclasses.replace(extern, inputs=tuple(inputs), input_shapes=(), buffer=target)


def _plan_sort(extern: ExternKernel, keys: Buffer, shape: Sequence[Dim], k: Dim, target: Buffer) -> ExternKernel:
    """Writes the indices of the `k` smallest keys along the last axis of `shape` to `target`."""
    scratch = Buffer(INT64, 2 * product(shape))
    kernel = _derive_extern(extern, [keys, scratch], target)
    return create_generated_call(MergePass(kernel, product(shape), keys, scratch, shape[-1], k))


def _select_top_k(extern: ExternKernel) -> KernelList:
    k = extern.get_params(TopKParams).k
    return [_plan_sort(extern, extern.inputs[0], extern.input_shapes[0], k, extern.buffer)]


def _select_argsort(extern: ExternKernel) -> KernelList:
    (shape,) = extern.input_shapes
    return [_plan_sort(extern, extern.inputs[0], shape, shape[0], extern.buffer)]


def _select_first_occurrences(extern: ExternKernel) -> KernelList:
    (keys,) = extern.inputs
    ((length,),) = extern.input_shapes
    order = Buffer(INT64, length)
    search = FirstOccurrences(_derive_extern(extern, [keys, order], extern.buffer), length, keys, order)
    return [_plan_sort(extern, keys, [length], length, order), create_generated_call(search)]


def _select_box_suppression(extern: ExternKernel) -> KernelList:
    corners, keys, max_iou = extern.inputs
    shape = extern.input_shapes[1]
    batch_size, class_count, box_count = shape
    order = Buffer(INT64, product(shape))
    max_box_count = extern.get_params(SuppressBoxesParams).max_box_count
    kernel = _derive_extern(extern, [*extern.inputs, order], extern.buffer)
    suppression = BoxSuppression(
        kernel, corners, keys, max_iou, order, batch_size, class_count, box_count, max_box_count
    )
    return [_plan_sort(extern, keys, shape, box_count, order), create_generated_call(suppression)]


def _select_roi_align(extern: ExternKernel) -> KernelList:
    return [create_generated_call(RoiAlign(extern, extern.buffer.size))]


def _plan_prefix_sums(
    extern: ExternKernel, source: Buffer, shape: Sequence[Dim], params: ScanParams, target: Buffer
) -> KernelList:
    outer_size, length, inner_size = shape
    dtype = np.dtype(np.float64) if target.dtype.kind == "f" else target.dtype
    chunk_count = ceil_div(length, _CHUNK_LENGTH)
    line_count = outer_size * inner_size * minimum(length, 1)
    totals = Buffer(dtype, outer_size * chunk_count * inner_size)
    offsets = Buffer(dtype, totals.size)
    sequential = ChunkSums(
        kernel=_derive_extern(extern, [source], target),
        element_count=line_count,
        source=source,
        offsets=None,
        length=length,
        inner_size=inner_size,
        chunk_length=length,
        accumulator_dtype=dtype,
        stores_totals=False,
        exclusive=params.exclusive,
        reverse=params.reverse,
    )
    chunked = dataclasses.replace(sequential, element_count=totals.size, chunk_length=_CHUNK_LENGTH)
    phases = [
        dataclasses.replace(chunked, kernel=_derive_extern(extern, [source], totals), stores_totals=True),
        dataclasses.replace(
            sequential,
            kernel=_derive_extern(extern, [totals], offsets),
            source=totals,
            length=chunk_count,
            chunk_length=chunk_count,
            exclusive=True,
            reverse=False,
        ),
        dataclasses.replace(chunked, kernel=_derive_extern(extern, [source, offsets], target), offsets=offsets),
    ]
    margins = [_MAX_SEQUENTIAL_LENGTH - length]
    chunked_calls: KernelList = [create_generated_call(phase) for phase in phases]
    return create_shape_dispatch(margins, [create_generated_call(sequential)], chunked_calls, sequential.kernel)


def _select_prefix_sums(extern: ExternKernel) -> KernelList:
    params = extern.get_params(ScanParams)
    return _plan_prefix_sums(extern, extern.inputs[0], extern.input_shapes[0], params, extern.buffer)


def _select_true_indices(extern: ExternKernel) -> KernelList:
    """The number of true elements before one is its position in the result."""
    (mask,) = extern.inputs
    ((length,),) = extern.input_shapes
    positions = Buffer(INT64, length)
    index = Symbol("element", length)
    position = apply_op(
        ElementwiseOp.WHERE, load_element(mask, index), load_element(positions, index), create_index_expr(-1)
    )
    offset = create_index_symbol(extern.get_params(TrueIndicesParams).count)
    value = create_scatter_value(position, create_index_expr(index))
    scatter = Kernel((index,), extern.buffer, offset, value, extern.source_nodes, extern.enclosing_loop)
    return [*_plan_prefix_sums(extern, mask, [1, length, 1], _EXCLUSIVE_SUM, positions), scatter]


_SELECTORS: dict[type[ExternParams], Callable[[ExternKernel], KernelList]] = {
    ArgsortParams: _select_argsort,
    FirstOccurrencesParams: _select_first_occurrences,
    RoiAlignParams: _select_roi_align,
    ScanParams: _select_prefix_sums,
    SuppressBoxesParams: _select_box_suppression,
    TopKParams: _select_top_k,
    TrueIndicesParams: _select_true_indices,
}
