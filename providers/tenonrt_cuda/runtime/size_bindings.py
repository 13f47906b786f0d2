"""Evaluates the data-dependent sizes and the size checks between two stages of a program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tenonrt.dims import Symbol, evaluator
from tenonrt.errors import InvalidOperand
from tenonrt.limits import MAX_ELEMENTS
from tenonrt_cuda.passes.staging import SizeBinding, Stage, list_loop_counters
from tenonrt_cuda.runtime.device import CudaDevice
from tenonrt_loops.ir.loop_ir import Buffer
from tenonrt_loops.ir.size_check import SIZE_FAULT, CheckSizesParams


class _CompiledBinding:
    def __init__(self, binding: SizeBinding) -> None:
        params, source, self._source_node = binding
        self._params = params
        self._buffer = source if isinstance(source, Buffer) else None
        self._evaluate_source = evaluator([0 if isinstance(source, Buffer) else source])
        self._evaluate_element_count = evaluator([params.element_count])
        self._evaluate_check = evaluator(
            [params.violation, *params.operands] if isinstance(params, CheckSizesParams) else []
        )

    def bind_size(self, sizes: dict[Symbol, int], downloaded: Mapping[Buffer, Any]) -> None:
        if isinstance(self._params, CheckSizesParams):
            violation, *operands = self._evaluate_check(sizes)
            if violation > 0:
                raise InvalidOperand(f"{self._source_node}: {self._params.message.format(*operands)}")
            return
        size = downloaded[self._buffer].item() if self._buffer else self._evaluate_source(sizes)[0]
        sizes[self._params.symbol] = size
        if size < 0 or self._evaluate_element_count(sizes)[0] > MAX_ELEMENTS:
            raise InvalidOperand(f"{self._source_node}: {SIZE_FAULT.format(size)}")


class SizeBinder:
    def __init__(self, stage: Stage, device: CudaDevice) -> None:
        self._device = device
        self._bindings = list(map(_CompiledBinding, stage.bindings))
        self._buffers = [binding.source for binding in stage.bindings if isinstance(binding.source, Buffer)]
        self._counters = list_loop_counters(stage.program)
        self._evaluate_trip_counts = evaluator(self._counters.values())

    def bind_sizes(self, sizes: dict[Symbol, int], tensors: Mapping[Buffer, Any]) -> None:
        """Adds the stage's symbols to `sizes`. It synchronizes once if the GPU has computed any of them."""
        for counter, trip_count in zip(self._counters, self._evaluate_trip_counts(sizes)):
            sizes[counter] = max(trip_count, 0)
        downloaded = self._device.download_all([tensors[buffer] for buffer in self._buffers]) if self._buffers else []
        values = dict(zip(self._buffers, downloaded))
        for binding in self._bindings:
            binding.bind_size(sizes, values)
