"""Horizontal fusion of sibling GEMMs, which multiply one matrix by different weights: Q, K and V, or a gated unit."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate

from tenonrt.dims import Dim, Symbol, substitute
from tenonrt_cuda.ir.buffers import count_consumers, count_producers, find_overwritten_buffers, is_dense
from tenonrt_cuda.ir.epilogue import match_epilogue
from tenonrt_cuda.ir.kernel_list import AnyKernel, KernelList, merge_source_nodes, replace_kernels
from tenonrt_cuda.ir.packed_weights import find_dequantizers
from tenonrt_cuda.ir.values import (
    apply_op,
    compute_dense_offset,
    convert_value,
    create_literal,
    is_direct_load,
    load_element,
    sum_values,
)
from tenonrt_cuda.ir.weight_gemm import WeightGemm, match_weight_gemm, split_loops
from tenonrt_loops import Program
from tenonrt_loops.ir.indexing import get_extent, get_size_hint, unravel_index
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, Load, Value
from tenonrt_loops.ir.loop_transforms import replace_value, rewrite_values
from tenonrt_loops.ir.ops import ElementwiseOp

type _Dequantizers = Mapping[Buffer, ExternKernel]
type _Relocation = tuple[Buffer, Callable[[Dim], Dim]]
"""The buffer that holds a replaced buffer's elements, and the map from an old offset to the new one."""


def fuse_gated_gemms(program: Program) -> Program:
    """A GEMM that only its sibling's epilogue reads, elementwise, becomes a second reduction of that sibling."""
    dequantizers = find_dequantizers(program.kernels)
    access_counts = count_producers(program.kernels) + count_consumers(program.kernels)
    gates: dict[Buffer, tuple[Kernel, WeightGemm]] = {}
    replacements: dict[Kernel, KernelList] = {}
    for kernel, gemm in _find_gemms(program, dequantizers).items():
        gate_loads = [load for load in gemm.kernel.find_loads() if load.buffer in gates]
        if len(gate_loads) == 1:
            (load,) = gate_loads
            gate_kernel, gate = gates[load.buffer]
            if _can_fuse_gate(gate, gemm, load, dequantizers):
                fused = replace_value(gemm.kernel, load, gate.kernel.value)
                source_nodes = merge_source_nodes([gate_kernel, kernel])
                replacements[gate_kernel] = []
                replacements[kernel] = [dataclasses.replace(fused, source_nodes=source_nodes)]
                continue
        if access_counts[kernel.buffer] == 2 and kernel.buffer not in program.outputs:
            gates[kernel.buffer] = kernel, gemm
    return dataclasses.replace(program, kernels=replace_kernels(program.kernels, replacements))


def _can_fuse_gate(gate: WeightGemm, gemm: WeightGemm, load: Load, dequantizers: _Dequantizers) -> bool:
    """`load` is the one load of the output of `gate` in the epilogue of `gemm`."""
    if gate.column != gemm.column or _get_sibling_key(gate, dequantizers) != _get_sibling_key(gemm, dequantizers):
        return False
    return is_direct_load(load) and load.offset == gate.kernel.offset


def merge_sibling_gemms(program: Program) -> Program:
    """Siblings whose epilogue is at most a bias become one GEMM on their concatenated weights."""
    dequantizers = find_dequantizers(program.kernels)
    replacements: dict[Kernel, KernelList] = {}
    relocations: dict[Buffer, _Relocation] = {}
    for siblings in _group_siblings(program, dequantizers):
        merged_kernels, merged_relocations = _merge_gemms(siblings, dequantizers)
        first, *others = siblings
        replacements[first] = merged_kernels
        replacements.update((kernel, []) for kernel in others)
        relocations |= merged_relocations
    kernels = replace_kernels(program.kernels, replacements)
    return dataclasses.replace(program, kernels=[_relocate_loads(kernel, relocations) for kernel in kernels])


def _group_siblings(program: Program, dequantizers: _Dequantizers) -> list[dict[Kernel, WeightGemm]]:
    """Returns the groups of two or more GEMMs that can be merged."""
    producer_counts = count_producers(program.kernels)
    fixed_layout_buffers = set(program.outputs)
    for consumer in program.kernels:
        if isinstance(consumer, ExternKernel):
            fixed_layout_buffers.update(consumer.inputs)
    groups: dict[Hashable, dict[Kernel, WeightGemm]] = defaultdict(dict)
    for kernel, gemm in _find_gemms(program, dequantizers).items():
        is_relocatable = kernel.buffer not in fixed_layout_buffers and producer_counts[kernel.buffer] == 1
        if is_relocatable and is_dense(kernel) and _find_biases(gemm) is not None:
            groups[_get_sibling_key(gemm, dequantizers), kernel.buffer.dtype][kernel] = gemm
    return [group for group in groups.values() if len(group) > 1]


def _find_gemms(program: Program, dequantizers: _Dequantizers) -> dict[Kernel, WeightGemm]:
    """Returns the single GEMMs outside sequential loops, with constant weights and inputs that no loop overwrites."""
    overwritten = find_overwritten_buffers(program)
    gemms = {}
    for kernel in program.kernels:
        if not isinstance(kernel, Kernel) or kernel.enclosing_loop or len(kernel.find_reductions()) != 1:
            continue
        gemm = match_weight_gemm(kernel, dequantizers)
        if gemm is None or not overwritten.isdisjoint(kernel.get_read_buffers()):
            continue
        dequantizer = dequantizers.get(gemm.weights[0].buffer)
        if dequantizer is None or (
            gemm.has_row_major_weights() and all(buffer.weight for buffer in dequantizer.inputs)
        ):
            gemms[kernel] = gemm
    return gemms


def _get_sibling_key(gemm: WeightGemm, dequantizers: _Dequantizers) -> Hashable:
    """GEMMs with equal keys have the same left operand and the same weight encoding."""
    (weights,) = gemm.weights
    dequantizer = dequantizers.get(weights.buffer)
    encoding = None
    if dequantizer is not None:
        encoding = dequantizer.params, tuple((buffer.dtype, buffer.float16_dtype) for buffer in dequantizer.inputs)
    return gemm.left.buffer, gemm.left.offset, gemm.row, gemm.depth, weights.dtype, encoding


def _find_biases(gemm: WeightGemm) -> list[Value] | None:
    """Returns the addends of the epilogue, or None if it does more than add a constant to each column."""
    (reduction,) = gemm.kernel.find_reductions()
    epilogue = match_epilogue(gemm.kernel.value, reduction) if reduction.dtype.kind == "f" else None
    if epilogue is None or epilogue.scale != 1 or epilogue.relu:
        return None
    for addend in epilogue.addends:
        is_constant = all(value.buffer.weight for value in addend.walk() if isinstance(value, Load))
        if not is_constant or not addend.free_indices <= {gemm.column}:
            return None
    return epilogue.addends


def _merge_gemms(
    siblings: Mapping[Kernel, WeightGemm], dequantizers: _Dequantizers
) -> tuple[KernelList, dict[Buffer, _Relocation]]:
    """Returns the kernels that replace `siblings`, and the new location of each sibling's output."""
    gemms = list(siblings.values())
    first = gemms[0]
    (reduction,) = first.kernel.find_reductions()
    *first_columns, column_count = accumulate((get_size_hint(get_extent(gemm.column)) for gemm in gemms), initial=0)
    column = Symbol("gemm column", column_count)
    depth = get_extent(first.depth)

    weights = Buffer(first.weights[0].dtype, column_count * depth)
    if first.weights[0].buffer in dequantizers:
        kernels = _concatenate_quantized(
            [dequantizers[gemm.weights[0].buffer] for gemm in gemms], weights, column_count
        )
    else:
        kernels = _concatenate_dense(gemms, first_columns, weights)
    merged_weights = load_element(weights, column * depth + first.depth)
    value: Value = dataclasses.replace(reduction, operands=(first.left, merged_weights))

    biases = [_find_biases(gemm) for gemm in gemms]
    if any(biases):
        bias = Buffer(reduction.dtype, column_count)
        zero = create_literal(0, reduction.dtype)
        for gemm, first_column, addends in zip(gemms, first_columns, biases):
            kernels.append(Kernel((gemm.column,), bias, first_column + gemm.column, sum_values(addends or [zero])))
        value = apply_op(ElementwiseOp.ADD, value, load_element(bias, column))

    target = Buffer(first.kernel.buffer.dtype, get_extent(first.row) * column_count)
    offset = first.row * column_count + column
    value = convert_value(value, target.dtype)
    kernels.append(Kernel((first.row, column), target, offset, value, merge_source_nodes(siblings)))
    relocations = {
        kernel.buffer: (target, _create_offset_map(kernel, first_column, column_count))
        for kernel, first_column in zip(siblings, first_columns)
    }
    return kernels, relocations


def _concatenate_dense(gemms: Sequence[WeightGemm], first_columns: Sequence[int], target: Buffer) -> KernelList:
    kernels: KernelList = []
    for gemm, first_column in zip(gemms, first_columns):
        offset = (first_column + gemm.column) * get_extent(gemm.depth) + gemm.depth
        kernels.append(Kernel((gemm.column, gemm.depth), target, offset, gemm.weights[0]))
    return kernels


def _concatenate_quantized(dequantizers: Sequence[ExternKernel], target: Buffer, row_count: int) -> KernelList:
    """Each input of a dequantizer has one row for each GEMM column, so inputs are concatenated along axis 0."""
    kernels: KernelList = []
    merged_inputs = []
    for sources in zip(*(dequantizer.inputs for dequantizer in dequantizers)):
        *offsets, size = accumulate((get_size_hint(source.size) for source in sources), initial=0)
        merged_input = Buffer(sources[0].dtype, size, float16_dtype=sources[0].float16_dtype)
        merged_inputs.append(merged_input)
        for source, offset in zip(sources, offsets):
            index = Symbol("element", source.size)
            kernels.append(Kernel((index,), merged_input, offset + index, load_element(source, index)))
    shapes = tuple((row_count, *shape[1:]) for shape in dequantizers[0].input_shapes)
    merged = dataclasses.replace(dequantizers[0], inputs=tuple(merged_inputs), input_shapes=shapes, buffer=target)
    return [*kernels, merged]


def _create_offset_map(kernel: Kernel, first_column: int, column_count: int) -> Callable[[Dim], Dim]:
    """Maps an offset in the dense output of `kernel` to the offset of that element in the merged output."""
    rows, columns = split_loops(kernel)
    merged_offset = compute_dense_offset(rows) * column_count + first_column + compute_dense_offset(columns)
    extents = [get_extent(loop) for loop in kernel.loops]
    return lambda offset: substitute(merged_offset, dict(zip(kernel.loops, unravel_index(offset, extents))))


def _relocate_loads(kernel: AnyKernel, relocations: Mapping[Buffer, _Relocation]) -> AnyKernel:
    def relocate_load(value: Value) -> Value:
        if isinstance(value, Load) and value.buffer in relocations:
            buffer, map_offset = relocations[value.buffer]
            return dataclasses.replace(value, buffer=buffer, offset=map_offset(value.offset))
        return value

    if isinstance(kernel, ExternKernel) or relocations.keys().isdisjoint(kernel.get_read_buffers()):
        return kernel
    return dataclasses.replace(kernel, value=rewrite_values(kernel.value, relocate_load))
