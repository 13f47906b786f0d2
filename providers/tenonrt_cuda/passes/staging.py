"""Splits a program into stages at the bindings of its unbacked symbols.

The host needs a data-dependent size to allocate and launch, so it reads the size between two stages. Each stage is a
program whose sizes are all known when it starts, so it is optimized and captured like any other.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tenonrt.dims import Dim, Symbol, get_symbols
from tenonrt.errors import CompileError
from tenonrt_cuda.ir.buffers import count_consumers, count_producers
from tenonrt_cuda.ir.kernel_list import AnyKernel, KernelList
from tenonrt_loops import Program
from tenonrt_loops.analysis.kernel_key import KernelKey
from tenonrt_loops.ir.extern import BindSizeParams
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, IndexExpr, Kernel, Literal, is_extern_kernel
from tenonrt_loops.ir.sequential_loops import get_enclosing_loops
from tenonrt_loops.ir.size_check import CheckSizesParams


class SizeBinding(NamedTuple):
    params: BindSizeParams
    source: Buffer | Dim
    """The buffer that holds the size, or a dim that the host evaluates without a synchronization."""
    source_node: str


class Stage(NamedTuple):
    program: Program
    """Its inputs and outputs include the buffers that it shares with other stages."""
    bindings: Sequence[SizeBinding]
    """The host evaluates them in order, after `program` has run."""


class StagedProgram(NamedTuple):
    inputs: Mapping[int, Buffer]
    outputs: Sequence[Buffer]
    stages: Sequence[Stage]


type _Group = tuple[KernelList, list[SizeBinding]]


def split_into_stages(program: Program) -> list[Stage]:
    groups = _group_kernels(program)
    stage_counts = Counter(buffer for kernels, _ in groups for buffer in _list_accessed_buffers(kernels))
    shared_buffers = {buffer for buffer, count in stage_counts.items() if count > 1}
    shared_buffers.update(program.outputs)
    for _, bindings in groups:
        shared_buffers.update(binding.source for binding in bindings if isinstance(binding.source, Buffer))
    available_buffers = [program.inputs[index] for index in sorted(program.inputs)]
    stages = []
    for kernels, bindings in groups:
        producer_counts = count_producers(kernels)
        consumer_counts = count_consumers(kernels)
        inputs = [buffer for buffer in available_buffers if consumer_counts[buffer] and not producer_counts[buffer]]
        outputs = [buffer for buffer in producer_counts if buffer in shared_buffers]
        available_buffers = list(dict.fromkeys([*available_buffers, *outputs]))
        stages.append(Stage(Program(dict(enumerate(inputs)), outputs, kernels), bindings))
    return stages


def _list_accessed_buffers(kernels: KernelList) -> set[Buffer]:
    return {*count_producers(kernels), *count_consumers(kernels)}


def _group_kernels(program: Program) -> list[_Group]:
    """A binding is deferred until a kernel needs it, so that independent sizes share one synchronization."""
    host_dims = _find_host_dims(program)
    groups: list[_Group] = [([], [])]
    for kernel in program.kernels:
        kernels, bindings = groups[-1]
        if is_extern_kernel(kernel, BindSizeParams):
            bindings.append(_create_binding(kernel, host_dims))
        elif kernel.buffer in host_dims:
            continue
        elif bindings and _requires_bindings(kernel, bindings, program.outputs):
            groups.append(([kernel], []))
        else:
            kernels.append(kernel)
    return groups


def _find_host_dims(program: Program) -> dict[Buffer, Dim]:
    """Returns the value of each buffer that holds a dim, and that only bindings read."""
    bindings = [kernel for kernel in program.kernels if is_extern_kernel(kernel, BindSizeParams)]
    binding_counts = count_consumers([*bindings])
    consumer_counts = count_consumers(program.kernels)
    producer_counts = count_producers(program.kernels)
    host_dims: dict[Buffer, Dim] = {}
    for kernel in program.kernels:
        buffer = kernel.buffer
        if not isinstance(kernel, Kernel) or kernel.enclosing_loop or buffer in program.outputs:
            continue
        if producer_counts[buffer] != 1 or not 0 < binding_counts[buffer] == consumer_counts[buffer]:
            continue
        if isinstance(kernel.value, Literal):
            host_dims[buffer] = int(kernel.value.value)
        elif isinstance(kernel.value, IndexExpr) and not kernel.value.free_indices:
            host_dims[buffer] = kernel.value.dim
    return host_dims


def _create_binding(kernel: ExternKernel, host_dims: Mapping[Buffer, Dim]) -> SizeBinding:
    if kernel.enclosing_loop is not None:
        raise CompileError("a size that depends on data is computed inside a loop")
    params = kernel.get_params(BindSizeParams)
    source_node = kernel.source_nodes[0]
    if isinstance(params, CheckSizesParams):
        return SizeBinding(params, 0, source_node)
    (buffer,) = kernel.inputs
    if buffer.weight:
        return SizeBinding(params, buffer.weight.numpy().item(), source_node)
    return SizeBinding(params, host_dims.get(buffer, buffer), source_node)


def _requires_bindings(kernel: AnyKernel, bindings: Sequence[SizeBinding], outputs: Collection[Buffer]) -> bool:
    """Any kernel may rely on a size check, and an output's shape may have a symbol that its buffer's size lacks."""
    if isinstance(kernel, ExternKernel) or kernel.buffer in outputs or kernel.enclosing_loop:
        return True
    if any(isinstance(binding.params, CheckSizesParams) for binding in bindings):
        return True
    return not {binding.params.symbol for binding in bindings}.isdisjoint(_iterate_symbols(kernel))


def _iterate_symbols(kernel: Kernel) -> Iterator[Symbol]:
    kernel_key = KernelKey(kernel)
    yield from kernel_key.sizes
    yield from get_symbols(*(buffer.size for buffer in kernel_key.buffers))


def list_loop_counters(program: Program) -> dict[Symbol, Dim]:
    """Maps the counter of each outermost sequential loop to its trip count, which later stages may read."""
    loops = [loop for kernel in program.kernels for loop in get_enclosing_loops(kernel.enclosing_loop)[:1]]
    return {loop.counter: loop.trip_count for loop in loops}
