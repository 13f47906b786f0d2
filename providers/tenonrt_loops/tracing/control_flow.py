"""The methods of the tracing namespace for loops and branches. A branch is a loop of one iteration or none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tenonrt.dims import Dim, Symbol, get_unbacked_symbols, maximum
from tenonrt.plugin import Array, Turn, Unknown, require_at_least
from tenonrt_loops.ir.tensor_ir import Region, Tensor, sort_topologically
from tenonrt_loops.tracing.appends import Append, find_common_prefix
from tenonrt_loops.tracing.elementwise import ElementwiseTracing
from tenonrt_loops.tracing.loop_state import FixedState, LoopState, VaryingState
from tenonrt_loops.tracing.state_buffers import (
    TYPE_MISMATCH,
    ResizableBuffer,
    SlotBuffer,
    StateBuffer,
    require_same_dtype_and_rank,
)
from tenonrt_loops.tracing.traced_array import TracedArray
from tenonrt_loops.tracing.varying_dims import DimGroup, compute_state_shapes, refine_dim_groups

_UNBOUNDED_TRIP_COUNT = np.iinfo(np.int64).max
_MAX_BODY_TRACES = 8

type _Update = tuple[LoopState, TracedArray]
"""A carried value's storage, with its value in the next iteration."""


class _BodyTrace(NamedTuple):
    """A loop's body, traced on the assumption that only the dims in `dim_groups` change."""

    region: Region
    dim_groups: Sequence[DimGroup]
    size_states: Sequence[FixedState]
    """The carried integer of each group."""
    states: Sequence[LoopState]
    next_condition: TracedArray | None
    updates: Sequence[_Update]
    """Those of `states`, and then those of `size_states`."""
    scan_elements: Sequence[TracedArray]


class ControlFlowTracing(ElementwiseTracing):
    has_conditional_region = False
    """Whether it has traced a region with a data-dependent condition."""
    allows_varying_shapes = False
    """Whether the current node has a subgraph. In any other, guards make branches and iterations agree."""
    bound_symbols: set[Symbol]
    _region_count = 0

    def __init__(self) -> None:
        self.size_bindings: dict[Region | None, list[Tensor]] = defaultdict(list)
        """Those of each region, in the order of tracing."""

    def iterate(self, count: Dim, states: Sequence[Array], step: Callable[..., Sequence[Array]]) -> list[Array]:
        require_at_least(count, 0, "a count")
        buffers = [self._create_initialized_buffer(count + 1, state) for state in states]
        region = self._create_region(count)
        with self._enter_region(region):
            next_states = step(region.counter, *(buffer.load_slot(region.counter) for buffer in buffers))
            for buffer, state in zip(buffers, next_states, strict=True):
                buffer.store_slot(region.counter + 1, self.broadcast_to(state, buffer.slot_shape))
        stores = self._collect_stores(buffers, self.size_bindings[region])
        return [buffer.load_all(stores) for buffer in buffers]

    def loop(
        self, count: Dim | None, condition: Array | None, states: Sequence[Array], step: Callable[..., Turn]
    ) -> tuple[list[Array], list[Array] | None]:
        trip_count = _UNBOUNDED_TRIP_COUNT if count is None else count
        outer_symbols = frozenset(self.bound_symbols)
        body = self._trace_body_to_fixed_point(trip_count, states, step)
        region = body.region
        if not all(get_unbacked_symbols(*element.shape) <= outer_symbols for element in body.scan_elements):
            raise Unknown("the shape of a scan output depends on the iteration")

        if region.parent:
            self._omit_unread_initial_values(body)
        updates = list(body.updates)
        if not _is_always_true(condition) or not _is_always_true(body.next_condition):
            condition_state = FixedState(self, self._to_scalar_condition(condition), region.counter)
            self._set_condition(region, condition_state.buffer)
            with self._enter_region(region):
                updates.append((condition_state, self._to_scalar_condition(body.next_condition)))
        static_length = count if region.condition is None else None
        length_state = None
        if body.scan_elements and static_length is None:
            length_state = FixedState(self, self._to_scalar(0), region.counter)
            with self._enter_region(region):
                updates.append((length_state, self._to_scalar(region.counter + 1)))
        with self._enter_region(region):
            scan_buffers = self._store_scan_elements(body.scan_elements, region, static_length)
        after = self._store_updates(region, updates, scan_buffers)

        final_sizes = [self.bind_size(state.load_final((), after), None) for state in body.size_states]
        final_shapes = compute_state_shapes([state.shape for state in states], body.dim_groups, final_sizes)
        final_states = [state.load_final(shape, after) for state, shape in zip(body.states, final_shapes)]
        length = self.bind_size(length_state.load_final((), after), count) if length_state else trip_count
        scan_outputs = [
            buffer.load((length, *element.shape), after) for buffer, element in zip(scan_buffers, body.scan_elements)
        ]
        return final_states, scan_outputs

    def _omit_unread_initial_values(self, body: _BodyTrace) -> None:
        """An enclosing loop can then append in place what this loop appends."""
        arrays = [*body.scan_elements, body.next_condition]
        roots = [*self.size_bindings[body.region], *(array.tensor for array in arrays if array is not None)]
        appended_states = []
        for state, next_value in body.updates:
            append = state.match_append(next_value) if isinstance(state, VaryingState) else None
            roots += append.parts if append else [next_value.tensor]
            if append and isinstance(state, VaryingState):
                appended_states.append((state, append.prefix))
        read_tensors = set(sort_topologically(roots)) if appended_states else set()
        for state, current in appended_states:
            state.omits_initial_value = current not in read_tensors

    def _store_updates(
        self, region: Region, updates: Sequence[_Update], scan_buffers: Sequence[StateBuffer]
    ) -> list[Tensor]:
        """Returns all that the loop computes, in order: initial values, size bindings, and then the body's stores."""
        with self._enter_region(region):
            stores = [store for state, value in updates for store in state.store_next(value)]
            stores += [store for buffer in scan_buffers for store in buffer.stores]
            stores += [store for state, _ in updates for store in state.commit_next()]
        body_roots = [*self.size_bindings[region], *stores]
        _replace_operands(body_roots, {old: new for state, _ in updates for old, new in state.replacements.items()})
        return [*(state.store_initial() for state, _ in updates), *body_roots]

    def _trace_body_to_fixed_point(
        self, trip_count: Dim, initial_values: Sequence[TracedArray], step: Callable[..., Turn]
    ) -> _BodyTrace:
        """Nothing refers to the region of a trace that is rejected, so that it is not part of the graph."""
        initial_shapes = [value.shape for value in initial_values]
        dim_groups: list[DimGroup] = []
        for _ in range(_MAX_BODY_TRACES):
            body = self._trace_body(self._create_region(trip_count), initial_values, dim_groups, step)
            if not self.allows_varying_shapes:
                return body
            next_shapes = [value.shape for _, value in body.updates[: len(initial_values)]]
            dim_groups = refine_dim_groups(dim_groups, initial_shapes, next_shapes)
            if dim_groups == body.dim_groups:
                return body
        raise Unknown(TYPE_MISMATCH)

    def _trace_body(
        self,
        region: Region,
        initial_values: Sequence[TracedArray],
        dim_groups: Sequence[DimGroup],
        step: Callable[..., Turn],
    ) -> _BodyTrace:
        initial_shapes = [value.shape for value in initial_values]
        initial_sizes = [group.compute_carried_value(initial_shapes, initial_shapes) for group in dim_groups]
        size_states = [FixedState(self, self._to_scalar(size), region.counter) for size in initial_sizes]
        varying_indices = {member.state_index for group in dim_groups for member in group.members}
        states = [
            (VaryingState if index in varying_indices else FixedState)(self, value, region.counter)
            for index, value in enumerate(initial_values)
        ]
        with self._enter_region(region):
            sizes = [self.bind_size(state.load_current(()), None) for state in size_states]
            shapes = compute_state_shapes(initial_shapes, dim_groups, sizes)
            values = [state.load_current(shape) for state, shape in zip(states, shapes)]
            next_condition, next_values, scan_elements = step(region.counter, *values)
            for value, next_value in zip(values, next_values, strict=True):
                require_same_dtype_and_rank(value, next_value)
            next_shapes = [value.shape for value in next_values]
            next_sizes = [group.compute_carried_value(next_shapes, initial_shapes) for group in dim_groups]
            updates = [*zip(states, next_values), *zip(size_states, map(self._to_scalar, next_sizes))]
        return _BodyTrace(region, dim_groups, size_states, states, next_condition, updates, scan_elements)

    def _store_scan_elements(
        self, elements: Sequence[TracedArray], region: Region, length: Dim | None
    ) -> Sequence[StateBuffer]:
        """Without the `length` of the scan outputs, their buffers grow with the counter."""
        if length is not None:
            slot_buffers = [SlotBuffer(self, length, element) for element in elements]
            for slot_buffer, element in zip(slot_buffers, elements):
                slot_buffer.store_slot(region.counter, element)
            return slot_buffers
        buffers = [ResizableBuffer(self, element.dtype) for element in elements]
        if elements:
            row_index = self.bind_size(self._to_scalar(region.counter), None)
            for buffer, element in zip(buffers, elements):
                piece = self.reshape(element, (1, *element.shape)), (row_index, *[0] * element.ndim)
                buffer.store_pieces((row_index + 1, *element.shape), [piece])
        return buffers

    def branch(
        self, condition: Array, when_true: Callable[[], Sequence[Any]], when_false: Callable[[], Sequence[Any]]
    ) -> Sequence[Any]:
        if condition.static_value is not None:
            return super().branch(condition.static_value, when_true, when_false)
        is_true = self._to_scalar_condition(condition)
        condition_buffers = [self._create_initialized_buffer(2, flag) for flag in (is_true, ~is_true)]
        regions = [self._create_region(1) for _ in condition_buffers]
        branch_results = []
        for region, condition_buffer, body in zip(regions, condition_buffers, (when_true, when_false)):
            self._set_condition(region, condition_buffer)
            with self._enter_region(region):
                branch_results.append(body())
        # In a loop, the branches give only what they append to a value, so that the loop can append it in place.
        result_pairs = list(zip(*branch_results, strict=True))
        prefixes: dict[int, tuple[Tensor, int]] = {}
        for index, (first, second) in enumerate(result_pairs):
            common_prefix = find_common_prefix(first.tensor, second.tensor)
            if common_prefix and self.region and self.allows_varying_shapes:
                axis, *appends = common_prefix
                prefixes[index] = appends[0].prefix, axis
                result_pairs[index] = tuple(map(partial(self._join_appended_parts, axis), regions, appends))
        results = self._merge_branch_results(regions, condition_buffers, result_pairs)
        for index, (prefix, axis) in prefixes.items():
            results[index] = self.concatenate([TracedArray(self, prefix), results[index]], axis)
        return results

    def _join_appended_parts(self, axis: int, region: Region, append: Append) -> TracedArray:
        empty_shape = list(append.prefix.shape)
        empty_shape[axis] = 0
        with self._enter_region(region):
            empty = self.broadcast_to(self.constant(0, append.prefix.dtype), empty_shape)
            parts = [TracedArray(self, part) for part in append.parts]
            joined: TracedArray = self.concatenate(parts, axis) if parts else empty
        return joined

    def _merge_branch_results(
        self,
        regions: Sequence[Region],
        condition_buffers: Sequence[SlotBuffer],
        result_pairs: Sequence[Sequence[TracedArray]],
    ) -> list[TracedArray]:
        dim_pairs = self._find_differing_dims(result_pairs)
        result_buffers = [self._store_alternatives(regions, pair, dim_pairs) for pair in result_pairs]
        size_buffers = [SlotBuffer(self, 1, self.constant(0, np.int64)) for _ in dim_pairs]
        for size_buffer, dims in zip(size_buffers, dim_pairs):
            for region, dim in zip(regions, dims):
                with self._enter_region(region):
                    size_buffer.store_slot(0, self._to_scalar(dim))
        size_bindings = [binding for region in regions for binding in self.size_bindings[region]]
        stores = self._collect_stores([*condition_buffers, *result_buffers, *size_buffers], size_bindings)

        merged_dims = {
            dims: self.bind_size(buffer.load_slot(0, stores), maximum(*dims))
            for buffer, dims in zip(size_buffers, dim_pairs)
        }
        results = []
        for buffer, (first, second) in zip(result_buffers, result_pairs):
            if isinstance(buffer, SlotBuffer):
                results.append(buffer.load_slot(0, stores))
            else:
                shape = tuple(merged_dims.get(dims, dims[0]) for dims in zip(first.shape, second.shape))
                results.append(buffer.load(shape, stores))
        return results

    def _find_differing_dims(self, result_pairs: Sequence[Sequence[TracedArray]]) -> list[tuple[Dim, Dim]]:
        """The distinct pairs of dims that the two branches give for one axis. Each pair becomes an unbacked symbol."""
        dim_pairs: list[tuple[Dim, Dim]] = []
        if self.allows_varying_shapes:
            for first, second in result_pairs:
                require_same_dtype_and_rank(first, second)
                dim_pairs += [dims for dims in zip(first.shape, second.shape) if dims[0] != dims[1]]
        return list(dict.fromkeys(dim_pairs))

    def _store_alternatives(
        self, regions: Sequence[Region], results: Sequence[TracedArray], dim_pairs: Sequence[tuple[Dim, Dim]]
    ) -> StateBuffer:
        """Returns a buffer to which each of `regions` writes its element of `results`."""
        first, second = results
        is_varying = any(dims in dim_pairs for dims in zip(first.shape, second.shape))
        buffer = ResizableBuffer(self, first.dtype) if is_varying else SlotBuffer(self, 1, first)
        for region, result in zip(regions, results):
            with self._enter_region(region):
                if isinstance(buffer, SlotBuffer):
                    buffer.store_slot(0, result)
                else:
                    buffer.store(result)
        return buffer

    def _collect_stores(self, buffers: Sequence[StateBuffer], size_bindings: Sequence[Tensor]) -> list[Tensor]:
        """Orders what a finished region computes: initial values, then its `size_bindings`, and then its own stores."""
        stores = [buffer.stores[0] for buffer in buffers] + [store for buffer in buffers for store in buffer.stores[1:]]
        initial_stores = [store for store in stores if store.region is self.region]
        return [*initial_stores, *size_bindings, *(store for store in stores if store.region is not self.region)]

    def _to_scalar(self, dim: Dim) -> TracedArray:
        return self.constant(dim, np.int64)

    def _to_scalar_condition(self, condition: Array | None) -> TracedArray:
        return self.constant(True, bool) if condition is None else self.reshape(condition, [])

    def _create_initialized_buffer(self, slot_count: Dim, initial_value: TracedArray) -> SlotBuffer:
        buffer = SlotBuffer(self, slot_count, initial_value)
        buffer.store_slot(0, initial_value)
        return buffer

    def _create_region(self, trip_count: Dim) -> Region:
        if get_unbacked_symbols(trip_count):  # A driver evaluates any other trip count before the run.
            trip_count = self.bind_size(self._to_scalar(trip_count), trip_count)
        self._region_count += 1
        return Region(Symbol(f"time {self._region_count}"), trip_count, self.region)

    def _set_condition(self, region: Region, buffer: SlotBuffer) -> None:
        region.condition = buffer.storage
        self.has_conditional_region = True

    @contextmanager
    def _enter_region(self, region: Region) -> Iterator[None]:
        self.region = region
        yield
        self.region = region.parent


def _replace_operands(roots: Sequence[Tensor], replacements: Mapping[Tensor, Tensor]) -> None:
    if replacements:
        for tensor in sort_topologically(roots):
            tensor.operands = tuple(replacements.get(operand, operand) for operand in tensor.operands)


def _is_always_true(condition: TracedArray | None) -> bool:
    return condition is None or (condition.static_value is not None and bool(condition.static_value.all()))
