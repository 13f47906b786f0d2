"""Verifies and dumps the IR between the stages of a compile."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from tenonrt.dims import Symbol
from tenonrt.plugin import Partition, ProviderSettings
from tenonrt_loops.dump import DUMP_IR_DIRECTORY_KEY, DumpDirectory
from tenonrt_loops.ir.loop_ir import ExternKernel, Kernel, Program
from tenonrt_loops.ir.tensor_ir import Tensor


class PassInstrumentation:
    """Receives the IR after each stage of one partition's compile.

    It verifies the IR if it has a `dump` directory, or if `TENONRT_STRICT_COMPILE=1`. Otherwise it does nothing, and
    the printer and the verifier are not even imported. A stage is dumped first, so that malformed IR can be read.
    """

    def __init__(self, dump: DumpDirectory | None = None) -> None:
        self.dump = dump
        self._is_enabled = dump is not None or os.environ.get("TENONRT_STRICT_COMPILE") == "1"

    def record_tensor_ir(self, stage: str, outputs: Sequence[Tensor]) -> None:
        if not self._is_enabled:
            return
        from tenonrt_loops.ir.tensor_printer import format_tensor_ir
        from tenonrt_loops.ir.tensor_verifier import verify_tensor_ir

        if self.dump:
            self.dump.write_file(f"{stage}.tensor-ir.txt", format_tensor_ir(outputs))
        verify_tensor_ir(outputs, stage)

    def record_loop_ir(
        self, stage: str, program: Program, *, verify: bool = True, bound_symbols: Collection[Symbol] = ()
    ) -> None:
        if not self._is_enabled:
            return
        from tenonrt_loops.ir.loop_printer import format_loop_ir
        from tenonrt_loops.ir.loop_verifier import verify_loop_ir

        if self.dump:
            self.dump.write_file(f"{stage}.loop-ir.txt", format_loop_ir(program))
        if verify:
            verify_loop_ir(program, stage, bound_symbols)

    def record_schedules(self, program: Program, schedules: Sequence[tuple[Kernel | ExternKernel, Any]]) -> None:
        """`schedules` are the provider's dataclasses in execution order, each with the kernel that it is part of."""
        if self.dump:
            from tenonrt_loops.ir.loop_printer import format_schedules

            self.dump.write_file("schedules.txt", format_schedules(program, schedules))


class SessionInstrumentation:
    """Creates the `PassInstrumentation` for each partition that one provider of a session compiles.

    With the config entry `tenonrt.dump_ir_directory`, each partition gets a subdirectory. The ONNX graph that it is
    part of, as the passes left it, is written before its first partition.
    """

    def __init__(self, settings: ProviderSettings, provider_name: str) -> None:
        path = settings.session.get_config_entry(DUMP_IR_DIRECTORY_KEY)
        self._dump = DumpDirectory(Path(path).absolute()) if path else None
        self._provider_name = provider_name
        self._dumped_graphs: set[ir.Graph] = set()

    def instrument_partition(self, partition: Partition) -> PassInstrumentation:
        if self._dump is None:
            return PassInstrumentation()
        from tenonrt_loops.ir.graph_printer import format_onnx_graph

        for value in (*partition.inputs, *partition.outputs):
            if isinstance(value.graph, ir.Graph) and value.graph not in self._dumped_graphs:
                self._dumped_graphs.add(value.graph)
                self._dump.write_file("onnx-graph.txt", format_onnx_graph(value.graph))
        return PassInstrumentation(self._dump.create_subdirectory(f"{self._provider_name}-partition"))
