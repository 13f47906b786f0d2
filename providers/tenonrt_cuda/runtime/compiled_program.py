"""A program's compiled steps, with its weights on the GPU and its temporaries laid out in one workspace."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt.dims import Symbol, evaluator, get_symbols
from tenonrt.plugin import Weight
from tenonrt_cuda.codegen.loop_nest import plan_scan
from tenonrt_cuda.ir.kernel_list import AnyKernel, KernelList
from tenonrt_cuda.libraries.driver import Driver
from tenonrt_cuda.libraries.problem import Precision
from tenonrt_cuda.passes.launch_fusion import group_launches
from tenonrt_cuda.runtime.buckets import MAX_PADDED_WORKSPACE_BYTES, round_bytes_to_bucket, round_sizes_to_buckets
from tenonrt_cuda.runtime.code_dump import dump_kernel_steps
from tenonrt_cuda.runtime.device import CudaDevice
from tenonrt_cuda.runtime.frame import IS_PADDED, STATUS, Frame, FrameValues
from tenonrt_cuda.runtime.steps import KernelStep, NamedLaunch, Step, StepSequence, compile_steps, create_step
from tenonrt_loops import PassInstrumentation, Program
from tenonrt_loops.analysis.memory_planning import assign_regions, list_byte_sizes
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, SequentialLoop
from tenonrt_loops.ir.sequential_loops import get_enclosing_loops
from tenonrt_loops.workspace import WorkspacePlan, compute_region_offsets

_REGION_ALIGNMENT = 256
_ON_DEVICE_ONLY = Weight(np.empty(0))
"""Marks a buffer as a weight for kernels that are generated later, such as a library's fallback."""

type _StepWithKernels = tuple[KernelList, Step]


class WorkspaceLayout(NamedTuple):
    offsets: Sequence[int]
    """The byte offset of each region."""
    size: int
    is_padded: bool
    """Whether each temporary is allocated for the sizes that `round_sizes_to_buckets` returns."""


class _LoopStep(StepSequence):
    """A sequential loop. The host launches each iteration, unless one `Scan` kernel runs them all."""

    def __init__(self, loop: SequentialLoop, body: Sequence[Step], *, is_one_launch: bool) -> None:
        super().__init__(body)
        self._loop = loop
        self._is_one_launch = is_one_launch
        self._evaluate_trip_count = evaluator([loop.trip_count])

    def get_launches(self, frame: Frame) -> Iterator[NamedLaunch]:
        frame.specialize_variables(get_symbols(self._loop.trip_count))
        (trip_count,) = self._evaluate_trip_count(frame.sizes)
        for iteration in range(1 if self._is_one_launch else trip_count):
            frame.set_counter(self._loop.counter, iteration)
            yield from super().get_launches(frame)
        frame.set_counter(self._loop.counter, max(trip_count, 0))


def _create_steps(
    kernels: Sequence[AnyKernel], driver: Driver, precision: Precision, depth: int = 0
) -> list[_StepWithKernels]:
    """Returns a step for each launch group, and for each sequential loop at nesting level `depth`."""
    steps: list[_StepWithKernels] = []
    for loops, members in groupby(
        kernels, lambda kernel: get_enclosing_loops(kernel.enclosing_loop)[depth : depth + 1]
    ):
        body = list(members)
        if loops:
            steps.append((body, _create_loop_step(loops[0], body, driver, precision, depth)))
        else:
            steps += [(group, create_step(group, driver, precision)) for group in group_launches(body)]
    return steps


def _create_loop_step(loop: SequentialLoop, body: KernelList, driver: Driver, precision: Precision, depth: int) -> Step:
    first = body[0]
    if len(body) == 1 and isinstance(first, Kernel) and first.enclosing_loop is loop:
        scan = plan_scan(first)
        if scan is not None:
            return _LoopStep(loop, [KernelStep([scan], driver)], is_one_launch=True)
    body_steps = [step for _, step in _create_steps(body, driver, precision, depth + 1)]
    return _LoopStep(loop, body_steps, is_one_launch=False)


def _list_accessed_buffers(kernels: KernelList) -> list[Buffer]:
    """Returns the buffers that `kernels` read or write, without duplicates."""
    return list(dict.fromkeys(buffer for kernel in kernels for buffer in (*kernel.get_read_buffers(), kernel.buffer)))


class CompiledProgram:
    def __init__(
        self,
        program: Program,
        device: CudaDevice,
        precision: Precision,
        instrumentation: PassInstrumentation | None = None,
    ) -> None:
        self._device = device
        steps = _create_steps(program.kernels, device.driver, precision)
        self._steps = StepSequence([step for _, step in steps])
        kernel_steps = list(self._steps.get_kernel_steps())
        if instrumentation:
            dump_kernel_steps(program, kernel_steps, device.driver.architecture, instrumentation)
        compile_steps(kernel_steps, device.driver)
        self._io_buffers = [*program.inputs.values(), *program.outputs]

        accessed_buffers = _list_accessed_buffers(program.kernels)
        self._weights = {
            buffer: device.upload_weight(buffer.weight.numpy()) for buffer in accessed_buffers if buffer.weight
        }
        self._weight_addresses = {buffer: device.address(tensor) for buffer, tensor in self._weights.items()}

        external_buffers = {*self._io_buffers, *self._weights}
        temporaries_by_step = []
        for kernels, _ in steps:
            temporaries_by_step.append(
                [buffer for buffer in _list_accessed_buffers(kernels) if buffer not in external_buffers]
            )
        regions = assign_regions(temporaries_by_step)
        self._workspace = WorkspacePlan(list(map(list_byte_sizes, regions)))
        self._regions = {buffer: index for index, region in enumerate(regions) for buffer in region}

    def release_host_weights(self) -> None:
        """Drops the references to the host copies, so that constant-folded weights exist only on the GPU."""
        for buffer in self._weights:
            buffer.weight = _ON_DEVICE_ONLY

    def download_weights(self) -> dict[Buffer, NDArray[Any]]:
        return {buffer: self._device.download_weight(tensor) for buffer, tensor in self._weights.items()}

    def plan_workspace(self, sizes: Mapping[Symbol, int]) -> WorkspaceLayout:
        exact_sizes = self._workspace.compute_region_sizes(sizes)
        rounded_sizes = self._workspace.compute_region_sizes(round_sizes_to_buckets(sizes))
        padded_sizes = list(map(max, exact_sizes, rounded_sizes))
        is_padded = sum(padded_sizes) <= MAX_PADDED_WORKSPACE_BYTES
        region_sizes = map(round_bytes_to_bucket, padded_sizes if is_padded else exact_sizes)
        *offsets, size = compute_region_offsets(region_sizes, _REGION_ALIGNMENT)
        return WorkspaceLayout(offsets, size, is_padded)

    def create_frame(
        self, sizes: Mapping[Symbol, int], addresses: Sequence[int], layout: WorkspaceLayout, workspace_address: int
    ) -> Frame:
        """`addresses` are those of the inputs and the outputs."""
        values: FrameValues = {**sizes, STATUS: self._device.shared.status.address, IS_PADDED: layout.is_padded}
        values.update(zip(self._io_buffers, addresses, strict=True))
        values.update(enumerate(workspace_address + offset for offset in layout.offsets))
        return Frame(values, self._regions, self._weight_addresses, self._device.queue)

    def get_launches(self, frame: Frame) -> Iterator[NamedLaunch]:
        return self._steps.get_launches(frame)
