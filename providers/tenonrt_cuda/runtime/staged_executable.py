"""The executable of traced nodes. It runs their stages in order, and the plan cache can store it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tenonrt.dims import Symbol, evaluator
from tenonrt.errors import EPFail
from tenonrt.plugin import BaseExecutable, Call, TensorType, Weight, compute_last_uses
from tenonrt_cuda.passes.staging import StagedProgram
from tenonrt_cuda.runtime.buckets import round_bytes_to_bucket
from tenonrt_cuda.runtime.device import CudaDevice
from tenonrt_cuda.runtime.launcher import Launcher
from tenonrt_cuda.runtime.size_bindings import SizeBinder
from tenonrt_cuda.selection.kv_cache import find_in_place_outputs
from tenonrt_loops import PassInstrumentation, Program
from tenonrt_loops.ir.loop_ir import Buffer


class ProgramLoader(Protocol):
    """The provider, which the plan cache stores by name."""

    device: CudaDevice

    def load_program(self, program: Program, instrumentation: PassInstrumentation | None = None) -> Launcher: ...


class OutputSpec(NamedTuple):
    type: TensorType
    partition_index: int | None
    """Its index among the outputs of the whole partition. None if only a later segment of that partition reads it."""


class _LoadedStage(NamedTuple):
    launcher: Launcher
    binder: SizeBinder | None
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    releases: Sequence[Buffer]


class StagedExecutable(BaseExecutable):
    def __init__(
        self,
        loader: ProgramLoader,
        program: StagedProgram,
        output_specs: Sequence[OutputSpec],
        instrumentation: PassInstrumentation | None = None,
    ) -> None:
        self._loader = loader
        self._device = loader.device
        self._program = program
        self._output_specs = dict(zip(program.outputs, output_specs, strict=True))
        self.in_place = _find_in_place_outputs(program)

        buffers_by_stage = []
        for stage in program.stages:
            size_buffers = [binding.source for binding in stage.bindings if isinstance(binding.source, Buffer)]
            buffers_by_stage.append([*stage.program.inputs.values(), *stage.program.outputs, *size_buffers])
        self._stages = [
            _LoadedStage(
                loader.load_program(stage.program, instrumentation),
                SizeBinder(stage, self._device) if stage.bindings else None,
                list(stage.program.inputs.values()),
                stage.program.outputs,
                releases,
            )
            for stage, releases in zip(program.stages, compute_last_uses(buffers_by_stage, set(program.outputs)))
        ]
        shapes = {buffer: (buffer.size,) for stage in program.stages for buffer in stage.program.outputs}
        self._shape_evaluators = {buffer: evaluator(shape) for buffer, shape in shapes.items()}
        self._shape_evaluators |= {buffer: evaluator(spec.type.shape) for buffer, spec in self._output_specs.items()}

    def __call__(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        device = self._device
        sizes = {**call.sizes, **(call.unbacked_sizes or {})}
        tensors = {buffer: device.ensure_aligned(inputs[index]) for index, buffer in self._program.inputs.items()}
        has_copies = any(tensors[buffer] is not inputs[index] for index, buffer in self._program.inputs.items())
        results: dict[Buffer, Any] = {}
        for launcher, binder, stage_inputs, stage_outputs, releases in self._stages:
            workspace = launcher.reserve_workspace(sizes, call)
            for buffer in stage_outputs:
                if buffer in self._output_specs and buffer not in tensors:
                    result = self._allocate_output(buffer, sizes, call)
                    results[buffer] = result
                    tensors[buffer] = result if device.is_aligned(result) else device.empty(result.shape, result.dtype)
                elif buffer not in tensors:
                    tensors[buffer] = self._allocate_temporary(buffer, sizes)
            input_tensors = [tensors[buffer] for buffer in stage_inputs]
            output_tensors = [tensors[buffer] for buffer in stage_outputs]
            replay = launcher.run(input_tensors, output_tensors, sizes, workspace, call)
            if binder:
                binder.bind_sizes(sizes, tensors)
            for buffer in releases:
                del tensors[buffer]
        for buffer, result in results.items():
            if tensors[buffer] is not result:
                device.copy_on_session_stream(result, tensors[buffer])
                has_copies = True
        if call.unbacked_sizes is not None:
            call.unbacked_sizes.update((symbol, size) for symbol, size in sizes.items() if symbol not in call.sizes)
        if not has_copies and self._stages[0].binder is None:
            call.replay = replay
        device.order_before_other_sessions(call.run)
        # No kernel writes an empty output.
        return [
            results[buffer] if buffer in results else self._allocate_output(buffer, sizes, call)
            for buffer in self._program.outputs
        ]

    def serialize(self) -> object:
        weights = [stage.launcher.download_weights() for stage in self._stages]
        has_tensor_cores = self._device.driver.has_tensor_cores
        return self._loader, self._program, list(self._output_specs.values()), weights, has_tensor_cores

    @classmethod
    def deserialize(cls, data: Any) -> BaseExecutable:
        """The kernels are generated again, for this GPU's architecture. The code cache usually has their cubins."""
        loader, program, output_specs, weights, has_tensor_cores = data
        if loader.device.driver.has_tensor_cores != has_tensor_cores:
            raise EPFail(f"its kernels are for a GPU {'with' if has_tensor_cores else 'without'} tensor cores")
        for stage_weights in weights:
            for buffer, array in stage_weights.items():
                buffer.weight = Weight(array)
        return cls(loader, program, output_specs)

    def _allocate_output(self, buffer: Buffer, sizes: Mapping[Symbol, int], call: Call) -> Any:
        output_type, partition_index = self._output_specs[buffer]
        if partition_index is not None and not output_type.unbacked_symbols:
            return call.output(partition_index)
        shape = self._shape_evaluators[buffer](sizes)
        if partition_index is None:
            return self._device.empty(shape, output_type.dtype)
        return call.allocate_output(partition_index, shape, output_type.dtype)

    def _allocate_temporary(self, buffer: Buffer, sizes: Mapping[Symbol, int]) -> Any:
        """The block's size is bucketed, so that similar runs leave later workspaces at the same address."""
        shape = self._shape_evaluators[buffer](sizes)
        block = self._device.lease_block(round_bytes_to_bucket(shape[0] * buffer.dtype.itemsize))
        return self._device.wrap(block.address, shape, buffer.dtype, block.owner)


def _find_in_place_outputs(program: StagedProgram) -> dict[int, int]:
    """An output may alias an input if only the stage that writes it reads either of them."""
    input_indices = {buffer: index for index, buffer in program.inputs.items()}
    in_place = {}
    for stage in program.stages:
        others = [other for other in program.stages if other is not stage]
        other_buffers = {
            buffer for other in others for buffer in (*other.program.inputs.values(), *other.program.outputs)
        }
        for output_index, input_index in find_in_place_outputs(stage.program).items():
            output = stage.program.outputs[output_index]
            past = stage.program.inputs[input_index]
            if output in program.outputs and past in input_indices and other_buffers.isdisjoint([output, past]):
                in_place[program.outputs.index(output)] = input_indices[past]
    return in_place
