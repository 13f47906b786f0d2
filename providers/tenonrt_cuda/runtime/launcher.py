"""Enqueues one run of a compiled program: by replaying a CUDA graph if one matches, and otherwise eagerly."""

from __future__ import annotations

import logging
import time
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tenonrt.dims import Symbol
from tenonrt.plugin import Allocator, Call, Run
from tenonrt_cuda.libraries.driver import Launch
from tenonrt_cuda.runtime.compiled_program import CompiledProgram, WorkspaceLayout
from tenonrt_cuda.runtime.device import CudaDevice
from tenonrt_cuda.runtime.frame import STATUS, Frame, FrameValues, GuardSet, Variable
from tenonrt_cuda.runtime.graph_cache import GraphCache, GraphKey, GraphManager
from tenonrt_loops.ir.loop_ir import Buffer

_MAX_GRAPH_NODES = 20_000
_MAX_GUARD_SETS = 16

type Replay = Callable[[], bool]


class _CapturedGraph(NamedTuple):
    launch: Launch
    indirect_variables: Sequence[Variable]
    """The contents of the argument table, in slot order."""
    launches: Sequence[Launch]
    """Keeps the libraries' plans and scratch memory alive."""

    def get_arguments(self, values: FrameValues) -> array[int]:
        return array("q", [values[variable] for variable in self.indirect_variables])


class Workspace(NamedTuple):
    layout: WorkspaceLayout
    address: int


class _GraphReplay(NamedTuple):
    """Holds no reference to the workspace or the graph, so a binding does not prevent freeing them."""

    device: CudaDevice
    allocator: Allocator
    workspace: Workspace
    status_address: int
    cache: GraphCache
    key: GraphKey
    indirect_variables: Sequence[Variable]
    arguments: array[int]

    def run(self) -> bool:
        """Returns False, and enqueues nothing, if the workspace address, the thread or the graph has changed."""
        device = self.device
        size = self.workspace.layout.size
        block = self.allocator.take(size) if size else None
        try:
            has_moved = block is not None and block.address != self.workspace.address
            if has_moved or device.shared.status.address != self.status_address:
                return False
            with device.use_kernel_stream() as stream:
                graph = self.cache.find(self.key)
                if graph is None or graph.indirect_variables is not self.indirect_variables:
                    return False
                device.queue.write_arguments(self.arguments, stream)
                graph.launch(stream)
            return True
        finally:
            if block:
                self.allocator.give_back(block)


class Launcher:
    """Launches one `CompiledProgram`, and captures and replays its CUDA graphs."""

    def __init__(self, program: CompiledProgram, device: CudaDevice, graphs: GraphManager, log: logging.Logger) -> None:
        self._program = program
        self._device = device
        self._graphs = graphs
        self._log = log
        self._signatures: dict[GuardSet, Callable[[FrameValues], Hashable]] = {}

    def download_weights(self) -> dict[Buffer, NDArray[Any]]:
        return self._program.download_weights()

    def reserve_workspace(self, sizes: Mapping[Symbol, int], call: Call) -> Workspace:
        """Call it before allocating the outputs, so that their sizes do not change the workspace address."""
        layout = self._program.plan_workspace(sizes)
        return Workspace(layout, call.workspace(layout.size).address if layout.size else 0)

    def run(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        sizes: Mapping[Symbol, int],
        workspace: Workspace,
        call: Call,
    ) -> Replay | None:
        """The tensors must be contiguous and aligned. If a graph ran, returns a function that replays it on them."""
        program = self._program
        device = self._device
        frame = program.create_frame(sizes, [*map(device.address, (*inputs, *outputs))], *workspace)
        with device.use_kernel_stream() as stream:
            frame.stream = stream
            cache = self._get_graph_cache(call.run, call.sizes, inputs)
            key = None if cache is None else self._find_key(cache, frame.values)
            graph = None if cache is None or key is None else cache.find(key)
            if cache is None or key is None or graph is None:
                self._launch_and_capture(frame, call.run, cache)
                return None
            arguments = graph.get_arguments(frame.values)
            device.queue.write_arguments(arguments, stream)
            graph.launch(stream)
        replay = _GraphReplay(
            device, call.allocator, workspace, frame.values[STATUS], cache, key, graph.indirect_variables, arguments
        )
        return replay.run

    def _get_graph_cache(self, run: Run, sizes: Mapping[Symbol, int], inputs: Sequence[Any]) -> GraphCache | None:
        graph_id = run.options.get_config_entry("gpu_graph_id")
        cache = self._graphs.get_cache(
            graph_id, self._program, tuple(sizes.values()), lambda: [list(x.shape) for x in inputs]
        )
        return None if run.record else cache

    def _find_key(self, cache: GraphCache, values: FrameValues) -> GraphKey | None:
        for get_signature in reversed(self._signatures.values()):
            key = GraphKey(get_signature, get_signature(values))
            if key in cache:
                return key
        return None

    def _launch_and_capture(self, frame: Frame, run: Run, cache: GraphCache | None) -> None:
        launch_count = self._launch_eagerly(frame, run)
        if cache is None or not 0 < launch_count <= _MAX_GRAPH_NODES:
            return
        guards = frame.get_guards()
        get_signature = self._signatures.pop(guards, None) or guards.compile_signature()
        self._signatures[guards] = get_signature
        if len(self._signatures) > _MAX_GUARD_SETS:
            del self._signatures[next(iter(self._signatures))]  # The least recently used.
        key = GraphKey(get_signature, get_signature(frame.values))
        if self._graphs.should_capture(cache, key):
            cache.put(key, self._capture_graph(frame))

    def _launch_eagerly(self, frame: Frame, run: Run) -> int:
        stream = frame.stream
        launch_count = 0
        for launch, name, source_nodes in self._program.get_launches(frame):
            run.check()
            launch_count += 1
            if run.record:
                stream.synchronize()
                start = time.perf_counter_ns()
                launch(stream)
                stream.synchronize()
                run.record(name, source_nodes, start, time.perf_counter_ns() - start)
            else:
                launch(stream)
        return launch_count

    def _capture_graph(self, frame: Frame) -> _CapturedGraph | None:
        """The launches have just run eagerly, so the libraries do no lazy initialization during the capture."""
        frame.slots = {}
        launches = [named_launch.launch for named_launch in self._program.get_launches(frame)]
        try:
            graph = self._device.driver.capture_graph(launches)
        except Exception as error:  # Each library raises its own exception class.
            self._log.warning("CUDA graph capture failed, so kernels are launched eagerly: %s", str(error))
            return None
        self._log.info("Captured a CUDA graph of %d launches", len(launches))
        return _CapturedGraph(graph, list(frame.slots), launches)
