"""The steps of a compiled program. Each step maps one run's sizes and addresses to launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import chain, islice
from typing import NamedTuple

from tenonrt.dims import evaluator, get_symbols
from tenonrt.platform import count_usable_cpus
from tenonrt_cuda.codegen.loop_nest import plan_loop_nest
from tenonrt_cuda.codegen.sorting import PASS_COUNT, PASS_INDEX, MergePass, count_merge_passes
from tenonrt_cuda.codegen.writer import Grid, KernelSchedule, generate_source, get_prefetch_line_count
from tenonrt_cuda.ir.kernel_list import AnyKernel, KernelList, merge_source_nodes
from tenonrt_cuda.libraries import nvrtc
from tenonrt_cuda.libraries.context import get_library_context
from tenonrt_cuda.libraries.driver import Driver, KernelFunction, Launch, Stream
from tenonrt_cuda.libraries.problem import Precision, Problem, TensorLayout
from tenonrt_cuda.passes.launch_fusion import group_launches
from tenonrt_cuda.runtime.buckets import find_paddable_buffers, round_sizes_to_buckets
from tenonrt_cuda.runtime.check_status import register_check
from tenonrt_cuda.runtime.frame import STATUS, Frame, FrameValues, Guard, Variable
from tenonrt_cuda.selection.extern_calls import GeneratedCall, LibraryCall, ShapeDispatch
from tenonrt_cuda.selection.kv_cache import CacheCopy
from tenonrt_loops.analysis.kernel_key import BaseOffset, KernelKey
from tenonrt_loops.ir.loop_ir import ExternKernel, Kernel

_MAX_ALIGNMENT = 256
_MIN_DYNAMIC_BLOCK_COUNT = 32
"""This many idle blocks cost nothing, and a small tensor then needs no new CUDA graph each time its size doubles."""
_loaded_kernels: dict[Hashable, KernelFunction] = {}


class NamedLaunch(NamedTuple):
    launch: Launch
    name: str
    source_nodes: Sequence[str]


class Step:
    def get_launches(self, frame: Frame) -> Iterator[NamedLaunch]:
        """Enqueue each launch before requesting the next, because autotuning may run on the next one's operands."""
        raise NotImplementedError

    def get_kernel_steps(self) -> Iterator[KernelStep]:
        """Yields the steps to compile at load time."""
        yield from ()


class KernelStep(Step):
    """One launch of one or more independent generated kernels."""

    def __init__(self, schedules: Sequence[KernelSchedule], driver: Driver) -> None:
        self.schedules = schedules
        self._driver = driver
        kernel_key = KernelKey(schedules)
        self._kernel_key = kernel_key
        self.cache_key = driver, kernel_key.text, tuple(map(get_prefetch_line_count, kernel_key.buffers))
        self._operands: list[Variable] = [*kernel_key.buffers, *kernel_key.sizes]
        self._check_ids = [register_check(check) for check in kernel_key.checks]
        self._source_nodes = list(merge_source_nodes(schedule.kernel for schedule in schedules))
        extents = tuple(tuple(schedule.get_extents()) for schedule in schedules)
        self._evaluators = [evaluator(dims) for dims in extents]
        self._is_dynamic = [bool(get_symbols(*dims)) for dims in extents]
        symbols = get_symbols(*(dim for dims in extents for dim in dims))
        self._guard = Guard((kernel_key.text, extents), symbols, self._get_grid_buckets)

    def generate_source(self) -> str:
        return generate_source(self.schedules, self._kernel_key)

    def get_kernel_steps(self) -> Iterator[KernelStep]:
        yield self

    def get_launches(self, frame: Frame) -> Iterator[NamedLaunch]:
        frame.add_guard(self._guard)
        grids = self._get_grids(frame.sizes)
        block_count = sum(grid.block_count for grid in grids)
        if not block_count:
            return
        if self.cache_key not in _loaded_kernels:
            compile_steps([self], self._driver)
        operands = (
            operand.value if isinstance(operand, BaseOffset) else frame.get_argument(operand)
            for operand in self._operands
        )
        grid_arguments = chain.from_iterable(grids)
        arguments = (*operands, *self._check_ids, *grid_arguments, frame.get_argument(STATUS))
        yield NamedLaunch(
            partial(_loaded_kernels[self.cache_key], block_count, arguments),
            type(self.schedules[0]).__name__,
            self._source_nodes,
        )

    def _get_grids(self, sizes: FrameValues) -> list[Grid]:
        grids = []
        for schedule, evaluate, is_dynamic in zip(self.schedules, self._evaluators, self._is_dynamic):
            grid = schedule.choose_grid(evaluate(sizes))
            if is_dynamic and 0 < grid.block_count < _MIN_DYNAMIC_BLOCK_COUNT:
                grid = Grid(_MIN_DYNAMIC_BLOCK_COUNT, grid.group_size)
            grids.append(grid)
        return grids

    def _get_grid_buckets(self, sizes: FrameValues) -> Hashable:
        """A captured grid serves up to twice its size of work, because each block has a grid-stride loop."""
        return tuple([(block_count.bit_length(), group_size) for block_count, group_size in self._get_grids(sizes)])


class MergeSortStep(KernelStep):
    """One launch for each pass of a merge sort. A CUDA graph serves all row lengths with the same pass count."""

    def __init__(self, schedule: MergePass, driver: Driver) -> None:
        super().__init__([schedule], driver)
        evaluate_length = evaluator([schedule.length])
        self._count_passes: Callable[[FrameValues], int] = lambda sizes: count_merge_passes(*evaluate_length(sizes))
        self._pass_guard = Guard((PASS_COUNT, schedule.length), get_symbols(schedule.length), self._count_passes)

    def get_launches(self, frame: Frame) -> Iterator[NamedLaunch]:
        frame.add_guard(self._pass_guard)
        pass_count = self._count_passes(frame.sizes)
        frame.set_counter(PASS_COUNT, pass_count)
        for pass_index in range(pass_count):
            frame.set_counter(PASS_INDEX, pass_index)
            yield from super().get_launches(frame)


class LibraryStep(Step):
    """One library call. Its fallback kernels are compiled only if the library does not support a problem."""

    def __init__(self, extern: ExternKernel, driver: Driver, precision: Precision) -> None:
        self._extern = extern
        self._call = extern.get_params(LibraryCall)
        self._driver = driver
        self._precision = precision
        dims = [
            dim
            for operand in self._call.operands.values()
            for dim in (operand.offset, *operand.shape, *operand.strides)
        ]
        self._symbols = get_symbols(*dims)
        self._evaluate_dims = evaluator(dims)
        self._paddable_buffers = find_paddable_buffers(self._call)
        self._bucket_guard = Guard(
            ("bucket", self._symbols), self._symbols, lambda sizes: (*self._round_sizes(sizes).values(),)
        )

    def _round_sizes(self, sizes: FrameValues) -> FrameValues:
        return round_sizes_to_buckets({symbol: sizes[symbol] for symbol in self._symbols})

    def get_launches(self, frame: Frame) -> Iterator[NamedLaunch]:
        if self._paddable_buffers and frame.can_pad(self._paddable_buffers, self._symbols):
            frame.add_guard(self._bucket_guard)
            sizes = self._round_sizes(frame.sizes)
        else:
            frame.specialize_variables(self._symbols)
            sizes = frame.sizes
        dim_values = iter(self._evaluate_dims(sizes))
        addresses = {}
        layouts = {}
        for role, (buffer, _, dims, _) in self._call.operands.items():
            address = frame.specialize_address(buffer) + next(dim_values) * buffer.dtype.itemsize
            shape = tuple(islice(dim_values, len(dims)))
            strides = tuple(islice(dim_values, len(dims)))
            addresses[role] = address
            layouts[role] = TensorLayout(buffer.dtype, shape, strides, min(address & -address, _MAX_ALIGNMENT))
        if 0 in layouts["y"].shape:
            return
        operation = self._call.operation
        libraries = get_library_context(self._driver.device_id)
        problem = Problem(operation, tuple(layouts.items()), self._precision, tuple(self._call.settings.items()))
        has_empty_operand = any(0 in layout.shape for layout in layouts.values())
        algorithm = None if has_empty_operand else libraries.get_algorithm(problem, addresses, frame.stream)
        if algorithm is None:
            yield from self._fallback.get_launches(frame)
            return
        scratch = frame.queue.reserve_scratch(algorithm.scratch_bytes)

        def launch(stream: Stream) -> None:
            with libraries.lock:
                algorithm.execute(addresses, scratch.address, stream.ptr)

        yield NamedLaunch(launch, operation.title(), self._extern.source_nodes)

    @cached_property
    def _fallback(self) -> Step:
        return StepSequence([create_step([kernel], self._driver, self._precision) for kernel in self._call.fallback])


class StepSequence(Step):
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps

    def get_kernel_steps(self) -> Iterator[KernelStep]:
        for step in self._steps:
            yield from step.get_kernel_steps()

    def get_launches(self, frame: Frame) -> Iterator[NamedLaunch]:
        for step in self._steps:
            yield from step.get_launches(frame)


class BranchStep(Step):
    def __init__(self, condition: Guard, if_true: Step, if_false: Step) -> None:
        self._condition = condition
        self._if_true = if_true
        self._if_false = if_false

    def get_kernel_steps(self) -> Iterator[KernelStep]:
        yield from self._if_true.get_kernel_steps()
        yield from self._if_false.get_kernel_steps()

    def get_launches(self, frame: Frame) -> Iterator[NamedLaunch]:
        frame.add_guard(self._condition)
        branch = self._if_true if self._condition.evaluate(frame.sizes) else self._if_false
        return branch.get_launches(frame)


def create_step(group: Sequence[AnyKernel], driver: Driver, precision: Precision) -> Step:
    """`group` is one element of the result of `group_launches`."""
    first = group[0]
    if isinstance(first, Kernel):
        return KernelStep([plan_loop_nest(kernel) for kernel in group if isinstance(kernel, Kernel)], driver)

    def create_sequence(kernels: KernelList) -> Step:
        return StepSequence([create_step(subgroup, driver, precision) for subgroup in group_launches(kernels)])

    match first.params:
        case GeneratedCall(MergePass() as merge_pass):
            return MergeSortStep(merge_pass, driver)
        case GeneratedCall(schedule):
            return KernelStep([schedule], driver)
        case ShapeDispatch(margins, if_true, if_false):
            evaluate_margins = evaluator(margins)
            condition = Guard(margins, get_symbols(*margins), lambda sizes: min(evaluate_margins(sizes)) >= 0)
            return BranchStep(condition, create_sequence(if_true), create_sequence(if_false))
        case CacheCopy(kernel, past, is_skipped_in_place=True):
            buffers = past, kernel.buffer
            is_in_place = Guard(buffers, frozenset(buffers), lambda values: values[past] == values[kernel.buffer])
            return BranchStep(is_in_place, create_sequence([]), create_sequence([kernel]))
        case CacheCopy(kernel):
            return create_sequence([kernel])
    return LibraryStep(first, driver, precision)


def compile_steps(steps: Sequence[KernelStep], driver: Driver) -> None:
    """Compiles and loads each distinct kernel once per process. NVRTC releases the GIL, so it runs in parallel."""
    uncompiled_steps = {step.cache_key: step for step in steps if step.cache_key not in _loaded_kernels}
    sources = [step.generate_source() for step in uncompiled_steps.values()]
    with ThreadPoolExecutor(count_usable_cpus()) as pool:
        cubins = list(pool.map(partial(nvrtc.compile_cubin, architecture=driver.architecture), sources))
    with driver.select_device():
        _loaded_kernels.update(zip(uncompiled_steps, map(driver.load_kernel, cubins)))
