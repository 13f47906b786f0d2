"""The provider: it claims each node that can be traced, and compiles a partition into one step table."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from numpy.typing import NDArray

from tenonrt.plugin import (
    HOST,
    Claim,
    Executable,
    InvalidArgument,
    Node,
    Partition,
    Provider,
    ProviderSettings,
    TensorType,
)
from tenonrt_cpu.cache_sizes import use_target_cache_sizes
from tenonrt_cpu.codegen.code_dump import dump_kernel_code
from tenonrt_cpu.codegen.schedule import ScheduledKernel
from tenonrt_cpu.kernels.fusion.fuser import schedule_program
from tenonrt_cpu.kernels.gemm.scheduler import get_low_precision_support
from tenonrt_cpu.kernels.loop_nest import schedule_loop_nest
from tenonrt_cpu.kernels.scheduler import supports_extern_kernel
from tenonrt_cpu.llvm.targets import get_target_machine
from tenonrt_cpu.runtime.dynamic_executable import DynamicPartition
from tenonrt_cpu.runtime.executable import CompiledPartition
from tenonrt_cpu.runtime.step_table import StepTable
from tenonrt_cpu.runtime.targeted_table import TargetedStepTable
from tenonrt_cpu.target import VECTOR_UNITS, get_target, select_vector_unit
from tenonrt_loops import (
    PassInstrumentation,
    Program,
    SessionInstrumentation,
    find_unsupported_reason,
    lower_partition,
    report_generator_failures,
)
from tenonrt_loops.ir.loop_ir import Kernel
from tenonrt_loops.passes.cache_updates import find_in_place_outputs, hoist_runtime_checks, skip_unread_padding
from tenonrt_loops.passes.constant_folding import fold_constants
from tenonrt_loops.passes.duplicate_kernels import eliminate_duplicate_kernels

_HEAVY_OP_TYPES = re.compile("Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN|TreeEnsemble|SVM|Loop|Scan")

type _Scheduler = Callable[[Program], Sequence[ScheduledKernel]]


class CpuProvider(Provider):
    """The CPU execution provider. It has two options.

    `vector_unit` generates code for a unit other than the host's, which LLVM then legalizes for the host.
    `product_precision` lets a float32 GEMM with constant weights round its operands to bfloat16.
    """

    device = HOST
    claims_by_types = True
    supports_unbacked_symbols = True

    def __init__(self, settings: ProviderSettings) -> None:
        machine = get_target_machine(get_target(settings.session))
        unit_name = _get_option(settings, "vector_unit", VECTOR_UNITS)
        if unit_name is None:
            self._unit = select_vector_unit(machine.enabled_features)
        else:
            self._unit = VECTOR_UNITS[unit_name]
        self._use_bfloat16 = _get_option(settings, "product_precision", ("float32", "bfloat16")) == "bfloat16"
        self._options = settings.session
        self._instrumentation = SessionInstrumentation(settings, "cpu")

    def claim(self, node: Node) -> Claim:
        return Claim(find_unsupported_reason(node, supports_extern_kernel, supports_subgraphs=True))

    def is_heavy(self, node: Node) -> bool:
        """In parallel mode, only a branch with a heavy node gets its own partition, which prevents some fusion."""
        return bool(_HEAVY_OP_TYPES.search(node.op_type))

    @report_generator_failures()
    def compile(self, part: Partition) -> Executable:
        instrumentation = self._instrumentation.instrument_partition(part)
        low_precision = get_low_precision_support(self._unit, self._use_bfloat16)
        low_precision = replace(low_precision, has_float16_caches=True)
        program = lower_partition(part, supports_extern_kernel, low_precision, instrumentation=instrumentation)
        if find_in_place_outputs(program):
            program = skip_unread_padding(hoist_runtime_checks(eliminate_duplicate_kernels(program)))
            instrumentation.record_loop_ir("cache-updates", program)
        return self._compile_with_weights(program, part, self._schedule_program, instrumentation)

    @report_generator_failures()
    def compile_simple(self, part: Partition) -> Executable:
        """The fallback for a node on which `compile` fails. Its only generator is `LoopNestKernel`."""
        instrumentation = self._instrumentation.instrument_partition(part)
        program = lower_partition(part, None, simple=True, instrumentation=instrumentation)
        return self._compile_with_weights(program, part, self._schedule_loop_nests, instrumentation)

    def _compile_with_weights(
        self, program: Program, part: Partition, scheduler: _Scheduler, instrumentation: PassInstrumentation
    ) -> Executable:
        """Treats the weights as constants, or as extra inputs if prepacking is disabled."""
        output_types = cast(list[TensorType], [part.types[value] for value in part.outputs])
        if self._options.get_config_entry("session.disable_prepacking") != "1":
            program = fold_constants(program, partial(self._compile_program, scheduler=scheduler))
            instrumentation.record_loop_ir("constant-folding", program)
            return self._compile_program(program, scheduler, instrumentation, output_types)
        weights = _convert_weights_to_inputs(program, len(part.inputs))
        executable = self._compile_program(program, scheduler, instrumentation, output_types)
        return lambda inputs, call: executable([*inputs, *weights], call)

    def _compile_program(
        self,
        program: Program,
        scheduler: _Scheduler,
        instrumentation: PassInstrumentation | None = None,
        output_types: Sequence[TensorType] = (),
    ) -> Executable:
        target = get_target(self._options)
        with use_target_cache_sizes(target):
            kernels = scheduler(program)
            if instrumentation:
                instrumentation.record_schedules(program, kernels)
                if instrumentation.dump:
                    dump_kernel_code(kernels, instrumentation.dump)
            table_class = TargetedStepTable if target else StepTable
            table = table_class(program, kernels, self._options)
        in_place = find_in_place_outputs(program)
        if table.size_bindings:
            return DynamicPartition(table, self._options, in_place, output_types)
        return CompiledPartition(table, self._options, in_place)

    def _schedule_program(self, program: Program) -> Sequence[ScheduledKernel]:
        return schedule_program(program, self._unit, self._use_bfloat16)

    def _schedule_loop_nests(self, program: Program) -> Sequence[ScheduledKernel]:
        kernels = cast(list[Kernel], program.kernels)  # A simple program has no extern kernels.
        return [ScheduledKernel(kernel, schedule_loop_nest(kernel, self._unit)) for kernel in kernels]


def _get_option(settings: ProviderSettings, name: str, choices: Collection[str]) -> str | None:
    value = settings.options.get(name)
    if value is not None and value not in choices:
        raise InvalidArgument(f"The CPU provider's {name} must be one of {list(choices)}, not {value!r}.")
    return value


def _convert_weights_to_inputs(program: Program, first_index: int) -> list[NDArray[Any]]:
    """Makes each weight an input, numbered from `first_index`, so that no generator packs it. Returns their arrays."""
    arrays: list[NDArray[Any]] = []
    for kernel in program.kernels:
        for buffer in kernel.get_read_buffers():
            if buffer.weight:
                program.inputs[first_index + len(arrays)] = buffer
                arrays.append(buffer.weight.numpy())
                buffer.weight = None
    return arrays
