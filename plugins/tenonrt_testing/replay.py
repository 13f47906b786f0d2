"""Replays an executable's calls under conditions that the contract allows and a simple test never produces."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tenonrt.dims import evaluator
from tenonrt.plugin import HOST, Block, Node
from tenonrt_testing.comparison import EXACT, assert_matches
from tenonrt_testing.lockstep import run_in_lockstep
from tenonrt_testing.operands import is_float
from tenonrt_testing.recorder import RecordedCall, RecordingExecutable, copy_to_host


class _ReplayedCall:
    """The `Call` of a replay. All memory that it allocates is filled with the byte `fill`."""

    def __init__(
        self,
        compiled: RecordingExecutable,
        recorded: RecordedCall,
        fill: int = 0,
        layout: Callable[..., Any] = copy.deepcopy,
    ):
        self._compiled = compiled
        self._visit = recorded
        self._fill = fill
        self._device = compiled.device
        self.inputs = [self._device.upload(layout(value)) for value in recorded.inputs]
        self.scratch: list[Any] = []
        self.results: Sequence[Any] = ()
        self.in_place: dict[int, int] = {}

    def __call__(self) -> list[Any]:
        self.results = self._compiled.executable(list(self.inputs), self)  # type: ignore[arg-type, unused-ignore]
        return copy_to_host(self.results, self._device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._visit.call, name)

    def list_outputs(self, count: int) -> list[Any]:
        return list(map(self.output, range(count)))

    def output(self, index: int) -> Any:
        if index in self.in_place:
            return self.inputs[self.in_place[index]]
        part = self._compiled.part
        tensor = part.types[part.outputs[index]]
        assert tensor is not None
        return self.fill_tensor(self._device.empty(evaluator(tensor.shape)(self.sizes), tensor.dtype), self._fill)

    def workspace(self, size: int) -> Block:
        block = self._device.allocate(size)
        self.scratch.append(
            self.fill_tensor(self._device.wrap(block.address, [size], np.dtype("u1"), block), self._fill)
        )
        return block

    def fill_tensor(self, tensor: Any, byte: int) -> Any:
        if not tensor.dtype.hasobject:
            pattern = np.full(tensor.dtype.itemsize, byte, np.uint8).view(tensor.dtype)[0]
            self._device.copy(tensor, self._device.upload(np.full(tensor.shape, pattern, tensor.dtype)))
        return tensor


def check_calls(compiled: RecordingExecutable) -> None:
    """Raises an `AssertionError` that starts with the name of the rule that was broken."""
    if not compiled.calls:
        return
    for array, original in compiled.weights:
        assert_matches(array, original, EXACT, "inputs left unchanged: a weight")
    recorded = max(compiled.calls, key=lambda recorded: sum(getattr(value, "size", 1) for value in recorded.inputs))
    expected = _check_inputs(compiled, recorded)
    if any(map(_is_random, compiled.part.nodes)):
        return
    _assert_returns("no state between calls: an equal call's result", _ReplayedCall(compiled, recorded), expected)
    _assert_returns(
        "no reading of new memory: with other bytes in it, the result",
        _ReplayedCall(compiled, recorded, 0xFF),
        expected,
    )
    if compiled.device is HOST:
        _assert_returns(
            "any layout: with strided, read-only inputs, the result",
            _ReplayedCall(compiled, recorded, 0, _make_strided_read_only),
            expected,
        )
    for output, source in getattr(compiled, "in_place", {}).items():
        if (expected[output].dtype, expected[output].shape) == (
            recorded.inputs[source].dtype,
            recorded.inputs[source].shape,
        ):
            replay = _ReplayedCall(compiled, recorded)
            replay.in_place = {output: source}
            _assert_returns(
                f"in_place: with output {output} in the memory of input {source}, the result", replay, expected
            )
    for other, other_expected in _generate_other_calls(compiled, recorded):
        _check_lifetimes(compiled, recorded, other)
        both = partial(run_in_lockstep, _ReplayedCall(compiled, recorded), _ReplayedCall(compiled, other))
        _assert_returns("re-entrancy: with two calls at once, [call][output] ", both, [expected, other_expected])


def _assert_returns(description: str, function: Callable[[], Any], expected: Any) -> None:
    try:
        actual = function()
    except Exception as error:
        raise AssertionError(f"{description} was {error!r}") from error
    assert_matches(actual, expected, description=description)


def _check_inputs(compiled: RecordingExecutable, recorded: RecordedCall) -> list[Any]:
    replay = _ReplayedCall(compiled, recorded)
    results = replay()
    assert_matches(copy_to_host(replay.inputs, compiled.device), recorded.inputs, EXACT, "inputs left unchanged: input")
    return results


def _check_lifetimes(compiled: RecordingExecutable, recorded: RecordedCall, other: RecordedCall) -> None:
    """Checks that the executable neither reads nor writes an earlier call's workspace or results."""
    first = _ReplayedCall(compiled, recorded)
    results = first()
    scratch = copy_to_host([first.fill_tensor(tensor, 0x5A) for tensor in first.scratch], compiled.device)
    assert_matches(
        copy_to_host(first.results, compiled.device), results, EXACT, "lifetimes: without its workspace, result"
    )
    _ReplayedCall(compiled, other)()
    assert_matches(
        copy_to_host(first.results, compiled.device), results, EXACT, "lifetimes: after the next call, result"
    )
    assert_matches(
        copy_to_host(first.scratch, compiled.device), scratch, EXACT, "lifetimes: an earlier call's workspace"
    )


def _generate_other_calls(
    compiled: RecordingExecutable, recorded: RecordedCall
) -> Iterator[tuple[RecordedCall, list[Any]]]:
    """Yields a call with other elements and one with other dims, each with its results."""
    types = [compiled.part.types[value] for value in compiled.part.inputs]
    perturbed = [
        _perturb_input(value, index) if value_type and value_type.static_value is None else value
        for index, (value, value_type) in enumerate(zip(recorded.inputs, types))
    ]
    resized = [other for other in compiled.calls if other.call.sizes != recorded.call.sizes]
    for other in [RecordedCall(perturbed, recorded.call), *resized[-1:]]:
        with suppress(Exception):  # The operator may reject those elements.
            yield other, _ReplayedCall(compiled, other)()


def _perturb_input(value: Any, index: int) -> Any:
    """Integers after the first input are mostly indices, which are left valid."""
    rolled = np.roll(value, 1)
    return np.asarray(rolled / 2, value.dtype) if is_float(value.dtype) else value if index else rolled


def _make_strided_read_only(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return copy.deepcopy(value)
    strided = np.stack([np.zeros_like(value), value], axis=-1)[..., 1]
    strided.flags.writeable = False
    return strided


def _is_random(node: Node) -> bool:
    return not node.operator.pure if node.operator else any(map(_is_random, node.expansion or ()))
