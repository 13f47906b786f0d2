"""The executable of a partition that has CuPy nodes: segments of compiled nodes run between those."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import onnx_ir as ir

from tenonrt.plugin import BaseExecutable, Call, Executable, Node, Partition, compute_last_uses
from tenonrt_cuda.runtime.device import CudaDevice


class Segment(NamedTuple):
    run: Executable
    inputs: Sequence[ir.Value | None]
    outputs: Sequence[ir.Value]
    in_place: dict[ir.Value, ir.Value]
    """Maps an output to the input that it can overwrite."""


class SegmentedExecutable(BaseExecutable):
    def __init__(self, part: Partition, segments: Sequence[Segment], device: CudaDevice) -> None:
        self._inputs = part.inputs
        self._outputs = part.outputs
        self._segments = segments
        self._device = device
        use_counts = Counter(value for segment in segments for value in set(segment.inputs))
        self.in_place = {
            part.outputs.index(output): part.inputs.index(operand)
            for segment in segments
            for output, operand in segment.in_place.items()
            if output in part.outputs and operand in part.inputs and use_counts[operand] == 1
        }
        self._weights = {
            value: device.upload_weight(weight.numpy()) for value, weight in part.weights.items() if value in use_counts
        }
        values_by_segment = [(*segment.inputs, *segment.outputs) for segment in segments]
        self._releases = compute_last_uses(values_by_segment, {None, *part.outputs})

    def __call__(self, inputs: Sequence[Any], call: Call) -> list[Any]:
        values: dict[ir.Value | None, Any] = dict([(None, None), *self._weights.items(), *zip(self._inputs, inputs)])
        if call.unbacked_sizes is None:
            call.unbacked_sizes = {}  # The segments share it.
        for segment, releases in zip(self._segments, self._releases):
            call.run.check()
            values.update(zip(segment.outputs, segment.run([values[value] for value in segment.inputs], call)))
            for value in releases:
                del values[value]
        call.replay = None  # It would repeat only the last segment.
        self._device.order_before_other_sessions(call.run)
        return [values[value] for value in self._outputs]


def split_into_segments(part: Partition, fallback_nodes: Container[Node]) -> list[Partition | Node]:
    """Returns each of `fallback_nodes` by itself, and the consecutive nodes between them as partitions."""
    segments: list[Partition | Node] = []
    for is_fallback, nodes in groupby(part.nodes, lambda node: node in fallback_nodes):
        if is_fallback:
            segments += nodes
            continue
        segment = part.extract_subset(list(nodes))
        if segment.outputs:
            segments.append(segment)
    return segments
