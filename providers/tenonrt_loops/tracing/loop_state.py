"""How each value that a loop carries is stored: double-buffered, appended to in place, or copied."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tenonrt.dims import Dim
from tenonrt.plugin import Shape
from tenonrt_loops.ir.tensor_ir import StateStore, Tensor
from tenonrt_loops.tracing.appends import Append, find_append
from tenonrt_loops.tracing.elementwise import ElementwiseTracing
from tenonrt_loops.tracing.state_buffers import Piece, ResizableBuffer, SlotBuffer
from tenonrt_loops.tracing.traced_array import TracedArray


class LoopState(ABC):
    """Its methods are called in the order of their definitions. `shape` is the value's shape at that point."""

    def __init__(self, xp: ElementwiseTracing, initial: TracedArray, counter: Dim) -> None:
        self._xp = xp
        self._initial = initial
        self._counter = counter
        self.replacements: dict[Tensor, Tensor] = {}
        """The tensors of the body whose consumers must read another."""

    @abstractmethod
    def load_current(self, shape: Shape) -> TracedArray:
        """In the body."""

    @abstractmethod
    def store_next(self, array: TracedArray) -> list[StateStore]:
        """In the body. Returns the stores, which overwrite nothing that the body reads."""

    def commit_next(self) -> list[StateStore]:
        """In the body. Returns the stores that must follow all its other work."""
        return []

    @abstractmethod
    def store_initial(self) -> StateStore:
        """Outside the body."""

    @abstractmethod
    def load_final(self, shape: Shape, after: Sequence[Tensor]) -> TracedArray:
        """Outside the body."""


class FixedState(LoopState):
    """A value of one shape. Each iteration reads slot `counter % 2`, and writes the other."""

    def __init__(self, xp: ElementwiseTracing, initial: TracedArray, counter: Dim) -> None:
        super().__init__(xp, initial, counter)
        self.buffer = SlotBuffer(xp, 2, initial)

    def load_current(self, shape: Shape) -> TracedArray:
        return self.load_final(shape, ())

    def store_next(self, array: TracedArray) -> list[StateStore]:
        self.buffer.store_slot((self._counter + 1) % 2, array)
        return self.buffer.stores[-1:]

    def store_initial(self) -> StateStore:
        self.buffer.store_slot(0, self._initial)
        return self.buffer.stores[-1]

    def load_final(self, shape: Shape, after: Sequence[Tensor]) -> TracedArray:
        return self.buffer.load_slot(self._counter % 2, after)


class VaryingState(LoopState):
    """A value whose shape changes.

    If the body only appends to it along one axis, that axis is stored outermost, and an iteration writes only the new
    rows. Otherwise the next value goes to a second buffer, and is copied back at the end of the body.
    """

    _current: TracedArray
    omits_initial_value = False
    """Whether the buffer holds only the appended rows. The body must then append to the value, and not read it."""

    def __init__(self, xp: ElementwiseTracing, initial: TracedArray, counter: Dim) -> None:
        super().__init__(xp, initial, counter)
        self._buffer = ResizableBuffer(xp, initial.dtype)
        self._axis_order = list(range(initial.ndim))
        self._uncommitted: TracedArray | None = None

    def load_current(self, shape: Shape) -> TracedArray:
        self._current = self._buffer.load(shape)
        return self._current

    def match_append(self, next_value: TracedArray) -> Append | None:
        """None unless `next_value` extends the current value along the only axis that varies."""
        shapes = zip(self._initial.shape, self._current.shape, next_value.shape)
        varying_axes = [axis for axis, dims in enumerate(shapes) if len(set(dims)) > 1]
        append = find_append(next_value.tensor, self._current.tensor)
        return append if append and varying_axes == [append.axis] else None

    def store_next(self, array: TracedArray) -> list[StateStore]:
        append = self.match_append(array)
        if append:
            return self._append_parts(array, append)
        next_buffer = ResizableBuffer(self._xp, array.dtype)
        next_buffer.store(array)
        self._uncommitted = next_buffer.load(array.shape, next_buffer.stores)
        return next_buffer.stores

    def commit_next(self) -> list[StateStore]:
        if self._uncommitted is None:
            return []
        self._buffer.store(self._uncommitted)
        return self._buffer.stores[-1:]

    def store_initial(self) -> StateStore:
        initial = self._xp.transpose(self._initial, self._axis_order)
        self._buffer.store(self._xp.slice(initial, 0, 0, 0) if self.omits_initial_value else initial)
        return self._buffer.stores[-1]

    def load_final(self, shape: Shape, after: Sequence[Tensor]) -> TracedArray:
        stored = self._buffer.load(self._get_stored_shape(shape), after)
        value = self._xp.transpose(stored, [self._axis_order.index(axis) for axis in range(len(shape))])
        return self._xp.concatenate([self._initial, value], self._axis_order[0]) if self.omits_initial_value else value

    def _append_parts(self, result: TracedArray, append: Append) -> list[StateStore]:
        """The body then reads `result` from the buffer, so that nothing copies the old rows."""
        assert append.axis is not None
        self._axis_order.insert(0, self._axis_order.pop(append.axis))
        row_count, *row_shape = self._get_stored_shape(self._current.shape)
        pieces: list[Piece] = []
        for part in append.parts:
            rows = self._xp.transpose(TracedArray(self._xp, part), self._axis_order)
            pieces.append((rows, (row_count, *[0] * len(row_shape))))
            row_count += rows.shape[0]
        self._buffer.store_pieces((row_count, *row_shape), pieces)
        stores = self._buffer.stores[-1:]
        if not self.omits_initial_value:
            self.replacements[self._current.tensor] = self.load_final(self._current.shape, ()).tensor
            self.replacements[result.tensor] = self.load_final(result.shape, stores).tensor
        return stores

    def _get_stored_shape(self, shape: Shape) -> Shape:
        stored_shape = [shape[axis] for axis in self._axis_order]
        if self.omits_initial_value:
            stored_shape[0] -= self._initial.shape[self._axis_order[0]]
        return tuple(stored_shape)
