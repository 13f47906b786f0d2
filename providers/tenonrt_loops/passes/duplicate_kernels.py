"""Common subexpression elimination on kernels. The expansion of each layer computes the same positions and masks."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache

from tenonrt.dims import Symbol
from tenonrt_loops.analysis.kernel_key import KernelKey
from tenonrt_loops.ir.kernel_template import TEMPLATE_CACHE_SIZE, KernelTemplate, abstract_kernel
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, Load, Program, Value
from tenonrt_loops.ir.loop_transforms import rewrite_values
from tenonrt_loops.ir.resizable_buffers import AliasBuffer


def eliminate_duplicate_kernels(program: Program) -> Program:
    producer_counts = Counter(kernel.buffer for kernel in program.kernels)
    overwritten = {kernel.buffer for kernel in program.kernels if kernel.enclosing_loop}
    overwritten.update(kernel.buffer for kernel in program.kernels if isinstance(kernel.buffer, AliasBuffer))
    first_outputs: dict[Hashable, Buffer] = {}
    replacements: dict[Buffer, Buffer] = {}
    kernels: list[Kernel | ExternKernel] = []
    for original in program.kernels:
        kernel = _replace_inputs(original, replacements)
        is_replaceable = producer_counts[kernel.buffer] == 1 and kernel.buffer not in program.outputs
        is_invariant = overwritten.isdisjoint([kernel.buffer, *kernel.get_read_buffers()])
        if isinstance(kernel, Kernel) and is_replaceable and is_invariant:
            first_output = first_outputs.setdefault(_get_computation_key(kernel), kernel.buffer)
            if first_output is not kernel.buffer:
                replacements[kernel.buffer] = first_output
                continue
        kernels.append(kernel)
    return dataclasses.replace(program, kernels=kernels)


def _get_computation_key(kernel: Kernel) -> Hashable:
    """Kernels with equal keys store equal elements."""
    template, bindings = abstract_kernel(kernel)
    text, input_indices, sizes = _serialize_template(template)
    return text, tuple([bindings[index] for index in input_indices]), sizes, kernel.buffer.size


@lru_cache(TEMPLATE_CACHE_SIZE)
def _serialize_template(template: KernelTemplate) -> tuple[str, Sequence[int], tuple[Symbol, ...]]:
    """Returns the text of its `KernelKey`, the indices of the bindings that are its inputs, and its symbolic dims."""
    placeholders = template.create_placeholders()
    kernel = template.instantiate(placeholders)
    kernel_key = KernelKey(kernel)
    input_indices = [placeholders.index(buffer) for buffer in kernel_key.buffers if buffer is not kernel.buffer]
    return kernel_key.text, input_indices, tuple(kernel_key.sizes)


def _replace_inputs(kernel: Kernel | ExternKernel, replacements: Mapping[Buffer, Buffer]) -> Kernel | ExternKernel:
    def replace_load(value: Value) -> Value:
        if isinstance(value, Load) and value.buffer in replacements:
            return dataclasses.replace(value, buffer=replacements[value.buffer])
        return value

    if replacements.keys().isdisjoint(kernel.get_read_buffers()):
        return kernel
    if isinstance(kernel, ExternKernel):
        return dataclasses.replace(kernel, inputs=tuple(replacements.get(buffer, buffer) for buffer in kernel.inputs))
    return dataclasses.replace(kernel, value=rewrite_values(kernel.value, replace_load))
