"""Where the results of a bound run go: into the caller's buffers, or onto the devices that the caller named."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tenonrt._memory.device import Device
from tenonrt._memory.tensor import (
    TENSOR_TYPES,
    Tensor,
    copy_into,
    copy_value,
    get_byte_range,
    get_device,
    group_overlapping,
    is_contiguous,
    is_same_buffer,
    to_device,
    wrap_device_tensor,
)
from tenonrt._runtime.execution_plan import ExecutionPlan
from tenonrt._shapes.containers import spell, type_of
from tenonrt._shapes.types import DType, type_name
from tenonrt.errors import InvalidArgument


class OutputBinding(NamedTuple):
    name: str
    device: Device
    buffer: Tensor | None = None

    def validate_type(self, dtype: DType, shape: Sequence[int]) -> None:
        if self.buffer is not None and (self.buffer.dtype, self.buffer.shape) != (dtype, tuple(shape)):
            raise self.make_mismatch_error(f"{type_name(dtype)}{list(shape)}")

    def validate_overlap(self, past: Any) -> None:
        """`past` is the input that this output updates. The two must be one buffer, or disjoint."""
        if self.buffer is None or not isinstance(past, TENSOR_TYPES) or is_same_buffer(self.buffer, past):
            return
        if is_contiguous(self.buffer) and is_contiguous(past) and len(group_overlapping([self.buffer, past])) == 1:
            offset = get_byte_range(self.buffer)[1] - get_byte_range(past)[1]
            present_type, past_type = (f"{type_name(x.dtype)}{list(x.shape)}" for x in (self.buffer, past))
            raise InvalidArgument(
                f"The buffer bound to the output {self.name!r}, {present_type}, overlaps only in part the input that "
                f"it updates, {past_type}, from which its offset is {offset} bytes. Bind one buffer of one shape to "
                "both, or disjoint buffers."
            )

    def make_mismatch_error(self, actual_type: str) -> InvalidArgument:
        assert self.buffer is not None
        return InvalidArgument(
            f"The buffer bound to the output {self.name!r} is {type_name(self.buffer.dtype)}{list(self.buffer.shape)}, "
            f"but this run gives {actual_type}. Bind a buffer of that type, or bind only a device."
        )


class DirectOutputs(NamedTuple):
    """The bound buffers that the executables of `plan` may write into."""

    plan: ExecutionPlan
    buffers: dict[int, Any]
    """By slot, as their devices' own tensors."""
    in_place_slots: set[int]
    """The slots whose buffers are also inputs."""


class OutputBindings:
    """A binding for each result, with their alias analysis. It is valid for any number of runs on the same `feeds`."""

    def __init__(self, outputs: Sequence[OutputBinding], feeds: Iterable[Any]) -> None:
        self.outputs = outputs
        self.disjoint_indices: set[int] = set()
        """The outputs whose buffers are contiguous and overlap nothing, so that a kernel can write them at any time."""
        self.aliased_feeds: dict[int, Tensor] = {}
        """For each output whose buffer is exactly one feed and overlaps nothing else, that feed."""
        self.direct_outputs: DirectOutputs | None = None
        """Cached by the executor."""
        self.replay: Callable[[], bool] | None = None
        """Repeats the last run into the same buffers, if its executable set `Call.replay`."""
        self._analyze_aliasing(feeds)

    def _analyze_aliasing(self, feeds: Iterable[Any]) -> None:
        buffers = {index: output.buffer for index, output in enumerate(self.outputs) if output.buffer is not None}
        if not buffers:
            return
        output_indices = list(buffers)
        tensors = [*buffers.values(), *_walk_tensors(feeds)]
        for first, *others in map(sorted, group_overlapping(tensors)):
            if first >= len(buffers) or not is_contiguous(tensors[first]):
                continue
            if not others:
                self.disjoint_indices.add(output_indices[first])
            elif len(others) == 1 and others[0] >= len(buffers) and is_same_buffer(tensors[first], tensors[others[0]]):
                self.aliased_feeds[output_indices[first]] = tensors[others[0]]

    def find_in_place_indices(self, in_place: Mapping[int, str], feeds: Mapping[str, Any]) -> list[int]:
        """The outputs that are bound to the buffer of the feed that `in_place` names for them."""
        return [index for index, name in in_place.items() if self.aliased_feeds.get(index) is feeds[name]]

    def store_results(
        self, results: Sequence[Any], unaliased_indices: Collection[int], written_indices: Collection[int]
    ) -> list[Any]:
        """Returns the results as they are bound. Those at `written_indices` are already in their buffers."""
        stored = []
        copy_targets = []
        copy_sources = []
        for index, (result, output) in enumerate(zip(results, self.outputs)):
            if output.buffer is None:
                stored.append(_move_to_device(result, output.device, is_unaliased=index in unaliased_indices))
                continue
            stored.append(output.buffer)
            if index in written_indices:
                continue
            if not isinstance(result, TENSOR_TYPES):
                raise output.make_mismatch_error(spell(type_of(result)))
            output.validate_type(result.dtype, result.shape)
            if not is_same_buffer(output.buffer, result):
                copy_targets.append(output.buffer)
                copy_sources.append(result)
        if copy_targets:
            _copy_all(copy_targets, copy_sources)
        return stored


def _copy_all(targets: Sequence[Tensor], sources: list[Tensor]) -> None:
    """A source may be a view of a feed that is also a target. It is then copied before any target is written."""
    for group in group_overlapping([*sources, *targets]):
        source_indices = [index for index in group if index < len(sources)]
        if len(source_indices) < len(group):
            for index in source_indices:
                sources[index] = copy_value(sources[index])
    for target, source in zip(targets, sources):
        copy_into(target, source)


def _move_to_device(result: Any, device: Device, *, is_unaliased: bool) -> Any:
    if isinstance(result, TENSOR_TYPES) and get_device(result).memory != device.memory and result.dtype != object:
        return wrap_device_tensor(to_device(result, device), device)
    return result if is_unaliased else copy_value(result)


def _walk_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, TENSOR_TYPES):
            yield value
        elif isinstance(value, list):
            yield from _walk_tensors(value)
        elif isinstance(value, dict):
            yield from _walk_tensors(value.values())
