"""The table of steps that the driver executes, and the layout of the frame that each run fills in."""

from __future__ import annotations

from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, count, groupby
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tenonrt.dims import Dim, Symbol, UnbackedSymbol, get_unbacked_symbols, product, total
from tenonrt.plugin import SessionSettings
from tenonrt_cpu.abi import FIRST_OPERAND_SLOT, KERNEL_SYMBOL
from tenonrt_cpu.codegen.fused_steps import unwrap_schedule
from tenonrt_cpu.codegen.schedule import KernelSchedule, ScheduledKernel, build_kernel_module
from tenonrt_cpu.kernels.packing import PackedBuffer
from tenonrt_cpu.kernels.sizes import CheckCapacity
from tenonrt_cpu.llvm import code_cache
from tenonrt_cpu.llvm.loaded_functions import LoadedFunctions
from tenonrt_cpu.runtime.driver import JUMP
from tenonrt_cpu.runtime.driver_entry import create_driver_request, is_driver_loaded
from tenonrt_cpu.runtime.step_cost import estimate_step_cost
from tenonrt_cpu.runtime.steps import DynamicRegion, SizeBinding, Step
from tenonrt_loops import Program
from tenonrt_loops.analysis.kernel_key import BaseOffset, KernelKey
from tenonrt_loops.analysis.memory_planning import assign_regions, get_byte_size, list_byte_sizes
from tenonrt_loops.ir.extern import BindSizeParams
from tenonrt_loops.ir.loop_ir import Buffer, ExternKernel, Kernel, SequentialLoop, is_extern_kernel
from tenonrt_loops.ir.resizable_buffers import AliasBuffer, Allocation
from tenonrt_loops.ir.sequential_loops import get_enclosing_loops
from tenonrt_loops.workspace import WorkspacePlan

_LOOP_OVERHEAD_WORK = 64
"""The cost of a step in each iteration of a sequential loop, even if its tensors are empty."""


class _KernelCall(NamedTuple):
    kernel: Kernel | ExternKernel
    schedule: KernelSchedule
    key: KernelKey


class _Jump(NamedTuple):
    """One precedes the body of each sequential loop, and its back edge follows the body."""

    loop: SequentialLoop
    is_back_edge: bool


type _Instruction = _KernelCall | _Jump


class StepTable:
    """Compiles scheduled kernels into steps.

    After the driver's slots, a frame holds the addresses of the inputs, the outputs and the workspace regions, then
    the values of `sizes`. Those end with a 0 for the address of each dynamic region that is not an output.
    """

    def __init__(self, program: Program, kernels: Sequence[ScheduledKernel], options: SessionSettings) -> None:
        calls = [_KernelCall(kernel, schedule, KernelKey(schedule)) for kernel, schedule in kernels]
        instructions = list(_insert_jumps(calls))
        io_buffers = dict.fromkeys([*program.inputs.values(), *program.outputs])
        used_buffers = _list_used_buffers(instructions, _index_jumps(instructions))
        self.size_bindings = _list_size_bindings(program)
        dynamic_buffers = _find_dynamic_buffers(used_buffers, program) if self.size_bindings else set()
        temporaries = _list_temporaries(used_buffers, io_buffers, options.enable_mem_reuse)
        static_regions = assign_regions([[b for b in buffers if b not in dynamic_buffers] for buffers in temporaries])
        self.workspace = WorkspacePlan(list(map(list_byte_sizes, static_regions)))
        temporary_groups = _assign_dynamic_regions(temporaries, dynamic_buffers)
        dynamic_groups = [*temporary_groups, *([buffer] for buffer in program.outputs if buffer in dynamic_buffers)]
        capacities: list[Symbol] = [UnbackedSymbol("capacity") for _ in dynamic_groups]
        buffer_capacities = {
            buffer: capacity for group, capacity in zip(dynamic_groups, capacities) for buffer in group
        }
        instructions = list(_insert_capacity_checks(instructions, used_buffers, buffer_capacities))

        jump_indices = _index_jumps(instructions)
        loops = [jump.loop for jump in jump_indices if jump.is_back_edge]
        counters = list(dict.fromkeys(loop.counter for loop in loops))
        # Steps write these, so they start as 0.
        computed_symbols = [*counters, *(binding.symbol for binding in self.size_bindings), *capacities]
        symbols = _collect_size_symbols(instructions, excluded=set(computed_symbols))
        backed_loops = [loop for loop in loops if not isinstance(loop.trip_count, UnbackedSymbol)]
        scalars: list[Symbol | SequentialLoop] = [*symbols, *computed_symbols, *backed_loops]
        self._slots = _assign_slots(io_buffers, static_regions, scalars, temporary_groups)
        output_indices = {buffer: index for index, buffer in enumerate(program.outputs)}
        regions = {
            capacity: DynamicRegion(
                list_byte_sizes(group),
                self._slots[group[0]],
                self._slots[capacity],
                output_indices.get(group[0]),
                keeps_contents=isinstance(group[0], AliasBuffer),
            )
            for group, capacity in zip(dynamic_groups, capacities)
        }
        self.dynamic_regions = list(regions.values())
        self.checked_regions = {
            index: regions[call.schedule.capacity]
            for index, call in enumerate(instructions)
            if isinstance(call, _KernelCall) and isinstance(call.schedule, CheckCapacity)
        }
        """By the index of the `CheckCapacity` step."""
        self._is_profiled = options.enable_profiling
        # The steps hold the addresses of these, so the table keeps them alive.
        self._weights: list[NDArray[Any]] = []
        self._functions: list[LoadedFunctions] = []
        self._preloaded_functions = _preload_kernels(instructions)  # It may include the driver, which is no kernel.

        self.input_indices = list(program.inputs)
        self.output_count = len(program.outputs)
        trip_counts = [loop.trip_count for loop in backed_loops]
        self.sizes: list[Dim] = [*symbols, *[0] * len(computed_symbols), *trip_counts, *[0] * len(temporary_groups)]
        self.computed_slots = {symbol: self._slots[symbol] for symbol in computed_symbols}
        self.work = total(map(_estimate_work, calls))
        self.steps = [self._build_step(instruction, jump_indices) for instruction in instructions]
        self.step_addresses = array("q", [step.words.buffer_info()[0] for step in self.steps])

    def _build_step(self, instruction: _Instruction, jump_indices: Mapping[_Jump, int]) -> Step:
        if isinstance(instruction, _Jump):
            return self._build_jump_step(instruction, jump_indices)
        return self._build_kernel_step(instruction)

    def _build_jump_step(self, jump: _Jump, jump_indices: Mapping[_Jump, int]) -> Step:
        loop = jump.loop
        counter_slot = self._slots[loop.counter]
        trip_count_slot = self._slots[loop if loop in self._slots else loop.trip_count]
        condition_slot = self._slots[loop.condition] if loop.condition else 0
        body_index = jump_indices[_Jump(loop, is_back_edge=False)] + 1
        exit_index = jump_indices[_Jump(loop, is_back_edge=True)] + 1
        words = [JUMP, jump.is_back_edge, counter_slot, trip_count_slot, condition_slot, body_index, exit_index]
        return Step(array("q", words), "Jump")

    def _build_kernel_step(self, call: _KernelCall) -> Step:
        kernel, schedule, key = call
        functions = code_cache.load_functions(key.text, partial(build_kernel_module, schedule, key), KERNEL_SYMBOL)
        self._functions.append(functions)
        words = array("q", functions)
        operands: list[Buffer | Symbol] = [*key.buffers, *key.sizes]
        for operand in operands:
            if operand in self._slots:
                words.extend((self._slots[operand], 0))
            else:
                words.extend((0, self._resolve_constant(operand)))
        generator = unwrap_schedule(schedule)
        cost = estimate_step_cost(generator, key, kernel.enclosing_loop) if self._is_profiled else {}
        nodes = [node for node in kernel.source_nodes if node]
        checks = [(check.source_node, check.message_template) for check in key.checks]
        return Step(words, type(generator).__name__, nodes, checks, cost)

    def _resolve_constant(self, operand: Buffer | Symbol) -> int:
        """The value of an operand that is the same in every run: a base offset, or the address of a weight."""
        if isinstance(operand, BaseOffset):
            return operand.value
        assert isinstance(operand, Buffer) and operand.weight is not None
        packing = operand.packing if isinstance(operand, PackedBuffer) else None
        weight = operand.weight.packed(packing) if packing else operand.weight.numpy()
        self._weights.append(weight)
        return weight.ctypes.data


def _preload_kernels(instructions: Sequence[_Instruction]) -> list[LoadedFunctions]:
    """The process's first table compiles the driver with its kernels. The weights are packed meanwhile."""
    calls = [call for call in instructions if isinstance(call, _KernelCall)]
    builders = {key.text: partial(build_kernel_module, schedule, key) for _, schedule, key in calls}
    requests = [] if is_driver_loaded() else [create_driver_request()]
    requests += [code_cache.ModuleRequest(text, builder, (KERNEL_SYMBOL,)) for text, builder in builders.items()]
    return code_cache.preload_functions(requests, partial(_pack_weights, calls))


def _pack_weights(calls: Sequence[_KernelCall]) -> None:
    """Each weight keeps its packed forms, so building the steps finds them."""
    for call in calls:
        for buffer in call.key.buffers:
            if isinstance(buffer, PackedBuffer) and buffer.packing and buffer.weight is not None:
                buffer.weight.packed(buffer.packing)


def _list_size_bindings(program: Program) -> list[SizeBinding]:
    kernels = [kernel for kernel in program.kernels if is_extern_kernel(kernel, BindSizeParams)]
    all_params = [kernel.get_params(BindSizeParams) for kernel in kernels]
    return [SizeBinding(params.symbol, params.upper_bound, params.is_import) for params in all_params]


def _estimate_work(call: _KernelCall) -> Dim:
    loops = get_enclosing_loops(call.kernel.enclosing_loop)
    if not loops:
        return call.schedule.work
    return (call.schedule.work + _LOOP_OVERHEAD_WORK) * product(loop.trip_count for loop in loops)


def _insert_jumps(calls: Sequence[_KernelCall], depth: int = 0) -> Iterator[_Instruction]:
    """Encloses the body of each sequential loop at `depth` or deeper in its jumps."""

    def get_loop_at_depth(call: _KernelCall) -> SequentialLoop | None:
        loops = get_enclosing_loops(call.kernel.enclosing_loop)
        return loops[depth] if depth < len(loops) else None

    for loop, body in groupby(calls, get_loop_at_depth):
        if loop is None:
            yield from body
        else:
            yield _Jump(loop, is_back_edge=False)
            yield from _insert_jumps(list(body), depth + 1)
            yield _Jump(loop, is_back_edge=True)


def _index_jumps(instructions: Sequence[_Instruction]) -> dict[_Jump, int]:
    return {jump: index for index, jump in enumerate(instructions) if isinstance(jump, _Jump)}


def _find_dynamic_buffers(uses: Sequence[Collection[Buffer]], program: Program) -> set[Buffer]:
    """The buffers that can be allocated only after some step has run."""
    buffers = set(chain(*uses)).difference(program.inputs.values())
    return {buffer for buffer in buffers if isinstance(buffer, AliasBuffer) or get_unbacked_symbols(buffer.size)}


def _assign_dynamic_regions(
    temporaries: Sequence[Sequence[Buffer]], dynamic_buffers: Collection[Buffer]
) -> list[list[Buffer]]:
    """The aliases of each allocation get a region of their own. Other buffers share regions by liveness."""
    uses = [[buffer for buffer in buffers if buffer in dynamic_buffers] for buffers in temporaries]
    aliases: dict[Allocation, list[Buffer]] = {}
    for buffer in dict.fromkeys(chain(*uses)):
        if isinstance(buffer, AliasBuffer):
            aliases.setdefault(buffer.allocation, []).append(buffer)
    unaliased_uses = [[buffer for buffer in buffers if not isinstance(buffer, AliasBuffer)] for buffers in uses]
    return [*assign_regions(unaliased_uses), *aliases.values()]


def _insert_capacity_checks(
    instructions: Sequence[_Instruction], uses: Sequence[Collection[Buffer]], capacities: Mapping[Buffer, Symbol]
) -> Iterator[_Instruction]:
    """Adds a check before the first use of each buffer in `capacities`, which maps it to its region's capacity."""
    unchecked = dict(capacities)
    for index, (instruction, buffers) in enumerate(zip(instructions, uses)):
        for buffer in filter(unchecked.__contains__, buffers):
            next_call = next(
                call for call in map(instructions.__getitem__, count(index)) if isinstance(call, _KernelCall)
            )
            schedule = CheckCapacity(get_byte_size(buffer), unchecked.pop(buffer))
            yield _KernelCall(next_call.kernel, schedule, KernelKey(schedule))
        yield instruction


def _collect_size_symbols(instructions: Sequence[_Instruction], excluded: Collection[Symbol]) -> list[Symbol]:
    """The symbols whose values each run provides."""
    calls = [call for call in instructions if isinstance(call, _KernelCall)]
    symbols = dict.fromkeys(chain.from_iterable(call.key.sizes for call in calls))
    return [symbol for symbol in symbols if symbol not in excluded and not isinstance(symbol, BaseOffset)]


def _list_used_buffers(
    instructions: Sequence[_Instruction], jump_indices: Mapping[_Jump, int]
) -> list[Collection[Buffer]]:
    """The buffers that must be live at each step. A loop's jumps use each that is used both inside it and outside."""
    uses: list[Collection[Buffer]] = []
    for instruction in instructions:
        if isinstance(instruction, _KernelCall):
            uses.append(instruction.key.buffers)
        else:
            uses.append([instruction.loop.condition] if instruction.loop.condition else [])
    first_use: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            first_use.setdefault(buffer, index)
            last_use[buffer] = index
    for jump, end in jump_indices.items():
        if jump.is_back_edge:
            start = jump_indices[_Jump(jump.loop, is_back_edge=False)]
            in_loop = dict.fromkeys(chain(*uses[start : end + 1]))
            uses[start] = uses[end] = [
                buffer for buffer in in_loop if first_use[buffer] < start or last_use[buffer] > end
            ]
    return uses


def _list_temporaries(
    uses: Sequence[Collection[Buffer]], io_buffers: Collection[Buffer], reuse_memory: bool
) -> list[list[Buffer]]:
    temporaries = [[buffer for buffer in buffers if not buffer.weight and buffer not in io_buffers] for buffers in uses]
    if not reuse_memory:  # All are then live at once.
        temporaries = [list(dict.fromkeys(chain(*temporaries)))]
    return temporaries


def _assign_slots(
    io_buffers: Collection[Buffer],
    regions: Sequence[Sequence[Buffer]],
    scalars: Sequence[Symbol | SequentialLoop],
    dynamic_regions: Sequence[Sequence[Buffer]],
) -> dict[Any, int]:
    """The frame slot of each operand. The buffers of a region share one, and a loop's slot holds its trip count."""
    groups: list[Sequence[Any]] = [*([buffer] for buffer in io_buffers), *regions, *([scalar] for scalar in scalars)]
    groups += dynamic_regions
    return {operand: slot for slot, group in enumerate(groups, FIRST_OPERAND_SLOT) for operand in group}
