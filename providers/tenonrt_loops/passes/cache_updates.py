"""Prepares a program whose outputs may overwrite its inputs, as the presents of a KV cache overwrite the pasts."""

from __future__ import annotations

import dataclasses
from itertools import takewhile

from tenonrt_loops.analysis.attention import find_attention, match_key_range
from tenonrt_loops.ir.extern import BindSizeParams, CacheAppendParams, ScatterParams
from tenonrt_loops.ir.loop_ir import Apply, Buffer, ExternKernel, Kernel, Program, is_extern_kernel


def find_in_place_outputs(program: Program) -> dict[int, int]:
    """Maps the index of each output that may share an input's memory to the index of that input.

    Such an output is the result of a scatter or an append that is the last consumer of the input that it updates.
    """
    input_indices = {buffer: index for index, buffer in program.inputs.items()}
    output_indices = {buffer: index for index, buffer in enumerate(program.outputs)}
    last_consumers = {buffer: kernel for kernel in program.kernels for buffer in kernel.get_read_buffers()}
    in_place = {}
    for past, kernel in last_consumers.items():
        if not isinstance(kernel, ExternKernel) or not isinstance(kernel.params, ScatterParams | CacheAppendParams):
            continue
        can_overwrite = kernel.enclosing_loop is None and past not in kernel.inputs[1:]
        if can_overwrite and past in input_indices and kernel.buffer in output_indices:
            in_place[output_indices[kernel.buffer]] = input_indices[past]
    return in_place


def hoist_runtime_checks(program: Program) -> Program:
    """Moves the checks that depend on no in-place update before all of those, so a failure changes no cache.

    Sequential loops do not move, nor does any kernel after one or after a size that depends on an update.
    """
    updated = {program.outputs[index] for index in find_in_place_outputs(program)}
    dependent = set(updated)
    independent_kernels = []
    for kernel in takewhile(lambda kernel: kernel.enclosing_loop is None, program.kernels):
        if kernel.buffer not in dependent and dependent.isdisjoint(kernel.get_read_buffers()):
            independent_kernels.append(kernel)
        elif is_extern_kernel(kernel, BindSizeParams):
            break
        else:
            dependent.add(kernel.buffer)

    hoisted = set()
    needed_buffers: set[Buffer] = set()
    for kernel in reversed(independent_kernels):
        if kernel.buffer in needed_buffers or is_extern_kernel(kernel, BindSizeParams) or has_runtime_check(kernel):
            hoisted.add(kernel)
            needed_buffers.update(kernel.get_read_buffers())
    return dataclasses.replace(program, kernels=sorted(program.kernels, key=lambda kernel: kernel not in hoisted))


def skip_unread_padding(program: Program) -> Program:
    """Sets the `read_length` of a cache to 0 if only attention with a key range reads it, which skips the padding.

    A cache that no kernel here reads keeps its `read_length`, since its attention is in a later partition.
    """
    ranged_reads: set[Buffer] = set()
    unranged_reads: set[Buffer] = set()
    for kernel in program.kernels:
        reads = ranged_reads if _reads_only_valid_slots(kernel) else unranged_reads
        reads.update(kernel.get_read_buffers())
    ranged_reads -= unranged_reads
    kernels = list(program.kernels)
    for index, kernel in enumerate(kernels):
        if is_extern_kernel(kernel, CacheAppendParams) and kernel.buffer in ranged_reads:
            params = dataclasses.replace(kernel.get_params(CacheAppendParams), read_length=0)
            kernels[index] = dataclasses.replace(kernel, params=params)
    return dataclasses.replace(program, kernels=kernels)


def _reads_only_valid_slots(kernel: Kernel | ExternKernel) -> bool:
    attention = find_attention(kernel)
    if attention:
        return match_key_range(attention) is not None
    return is_extern_kernel(kernel, CacheAppendParams)


def has_runtime_check(kernel: Kernel | ExternKernel) -> bool:
    return isinstance(kernel, Kernel) and any(isinstance(value, Apply) and value.check for value in kernel.value.walk())
