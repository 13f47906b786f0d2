"""The provider. It claims the nodes that can be traced, and the other nodes that CuPy can compute."""

from __future__ import annotations

import weakref

from tenonrt.plugin import (
    Arena,
    Claim,
    Executable,
    Node,
    Partition,
    Provider,
    ProviderSettings,
    shared_allocators,
)
from tenonrt_cuda.compiler import compile_partition, get_tracing_unsupported_reason
from tenonrt_cuda.cupy_fallback import CupyNode, get_cupy_unsupported_reason
from tenonrt_cuda.libraries.problem import Precision
from tenonrt_cuda.options import CudaOptions
from tenonrt_cuda.runtime.compiled_program import CompiledProgram
from tenonrt_cuda.runtime.device import CudaDevice, get_default_device
from tenonrt_cuda.runtime.executable import Segment, SegmentedExecutable, split_into_segments
from tenonrt_cuda.runtime.graph_cache import GraphManager
from tenonrt_cuda.runtime.launcher import Launcher
from tenonrt_cuda.runtime.staged_executable import OutputSpec, StagedExecutable
from tenonrt_cuda.runtime.stream_queue import get_pinned_memory
from tenonrt_loops import PassInstrumentation, Program, SessionInstrumentation, report_generator_failures


class CudaProvider(Provider):
    device: CudaDevice
    supports_unbacked_symbols = True

    def __init__(self, settings: ProviderSettings) -> None:
        options = CudaOptions.from_strings(settings.options)
        registered_allocators = shared_allocators(settings.session)
        self.options = {**settings.options, **options.to_strings()}
        default_device = get_default_device(options.device_id)
        allocator = registered_allocators.get(default_device.memory) or Arena(default_device, options.arena)
        # An arena reuses memory in stream order, so sessions that share an arena also share the default stream.
        has_own_stream = default_device.memory not in registered_allocators and not options.user_compute_stream
        staging = registered_allocators.get(get_pinned_memory(options.device_id).memory)
        self.device = CudaDevice(
            options.device_id, allocator, staging, options.user_compute_stream, has_own_stream=has_own_stream
        )
        self._graphs = GraphManager(options.enable_cuda_graph)
        self._log = settings.log
        self._instrumentation = SessionInstrumentation(settings, "cuda")
        self._precision = Precision(options.use_tf32, settings.session.use_deterministic_compute)
        self._allows_cpu_fallback = settings.session.get_config_entry("session.disable_cpu_ep_fallback") != "1"
        self._cupy_nodes: weakref.WeakSet[Node] = weakref.WeakSet()

    def claim(self, node: Node) -> Claim:
        tracing_reason = get_tracing_unsupported_reason(node)
        if tracing_reason is None:
            return Claim()
        if node.has_unbacked_symbols:  # It is offered again after a graph break.
            return Claim(tracing_reason)
        cupy_reason = get_cupy_unsupported_reason(node)
        if cupy_reason is None:
            self._cupy_nodes.add(node)
            return Claim()
        return Claim(cupy_reason if cupy_reason == tracing_reason else f"{tracing_reason}, and {cupy_reason}")

    @report_generator_failures()
    def compile(self, part: Partition) -> Executable:
        # If a run is in progress, raise its failed checks now, so that they are not attributed to constant folding.
        self.device.synchronize()
        if not any(node in self._cupy_nodes for node in part.nodes):
            return self._compile_traceable(part, part)
        segments = [self._compile_segment(segment, part) for segment in split_into_segments(part, self._cupy_nodes)]
        return SegmentedExecutable(part, segments, self.device)

    def load_program(self, program: Program, instrumentation: PassInstrumentation | None = None) -> Launcher:
        """Compiles the selected kernels of `program`, and moves its weights to the GPU."""
        compiled_program = CompiledProgram(program, self.device, self._precision, instrumentation)
        compiled_program.release_host_weights()
        return Launcher(compiled_program, self.device, self._graphs, self._log)

    def release_captured_graph(self, graph_annotation_id: int) -> None:
        with self.device.queue.lock:
            self._graphs.release_graphs(graph_annotation_id)

    def _compile_segment(self, segment: Partition | Node, partition: Partition) -> Segment:
        if isinstance(segment, Node):
            return self._create_cupy_segment(segment, partition)
        executable = self._compile_traceable(segment, partition)
        in_place = {
            segment.outputs[output_index]: segment.inputs[input_index]
            for output_index, input_index in executable.in_place.items()
        }
        return Segment(executable, segment.inputs, segment.outputs, in_place)

    def _compile_traceable(self, segment: Partition, partition: Partition) -> StagedExecutable:
        instrumentation = self._instrumentation.instrument_partition(segment)
        program = compile_partition(segment, self.device, instrumentation)
        output_specs = []
        for value in segment.outputs:
            output_type = segment.types[value]
            assert output_type is not None
            output_index = partition.outputs.index(value) if value in partition.outputs else None
            output_specs.append(OutputSpec(output_type, output_index))
        return StagedExecutable(self, program, output_specs, instrumentation)

    def _create_cupy_segment(self, node: Node, partition: Partition) -> Segment:
        output = node.outputs[0]
        output_index = partition.outputs.index(output) if output in partition.outputs else None
        executable = CupyNode(node, self.device, self._log, output_index, allows_cpu_fallback=self._allows_cpu_fallback)
        input_index = None if output_index is None else partition.overwritable().get(output_index)
        in_place = {} if input_index is None else {output: partition.inputs[input_index]}
        return Segment(executable, node.inputs, node.outputs, in_place)
