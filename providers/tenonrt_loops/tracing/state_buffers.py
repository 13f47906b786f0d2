"""Mutable storage, through which values leave a branch or pass from one iteration of a loop to the next."""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt.dims import Dim
from tenonrt.plugin import DType, Shape, Unknown, assume_equal
from tenonrt_loops.ir.indexing import Index
from tenonrt_loops.ir.tensor_ir import ResizableStorage, StateLoad, StateStore, Tensor
from tenonrt_loops.tracing.elementwise import ElementwiseTracing
from tenonrt_loops.tracing.traced_array import TracedArray

TYPE_MISMATCH = "the dtype or shape of a value differs between branches or iterations"

type Piece = tuple[TracedArray, Index]
"""An array, with the index at which it starts in a larger one."""


class StateBuffer:
    def __init__(self, xp: ElementwiseTracing, storage: Tensor) -> None:
        self._xp = xp
        self.storage = storage
        self.stores: list[StateStore] = []

    def store_pieces(self, shape: Shape, pieces: Sequence[Piece]) -> None:
        """Views the storage as a row-major tensor of `shape`, and writes the `pieces` of it."""
        store = StateStore(
            shape,
            self.storage.dtype,
            tuple(array.tensor for array, _ in pieces),
            offsets=tuple(offsets for _, offsets in pieces),
            storage=self.storage,
            source_node=self._xp.source_node,
            region=self._xp.region,
        )
        self.stores.append(store)

    def load(self, shape: Shape, after: Sequence[Tensor] = ()) -> TracedArray:
        return self._xp.record(StateLoad(shape, self.storage.dtype, tuple(after), storage=self.storage))


class SlotBuffer(StateBuffer):
    """It has `slot_count` slots, each with the shape and dtype of `prototype`."""

    def __init__(self, xp: ElementwiseTracing, slot_count: Dim, prototype: TracedArray) -> None:
        super().__init__(xp, Tensor((slot_count, *prototype.shape), prototype.dtype))
        self.slot_shape = prototype.shape

    def store_slot(self, slot: Dim, array: TracedArray) -> None:
        xp = self._xp
        shape = self.slot_shape
        has_slot_type = (
            array.dtype == self.storage.dtype
            and array.ndim == len(shape)
            and all(map(assume_equal, array.shape, shape))
        )
        if not has_slot_type:
            raise Unknown(TYPE_MISMATCH)
        operand = xp.reshape(xp.broadcast_to(array, shape), (1, *shape))
        self.store_pieces(self.storage.shape, [(operand, (slot, *[0] * len(shape)))])

    def load_all(self, after: Sequence[Tensor] = ()) -> TracedArray:
        return self.load(self.storage.shape, after)

    def load_slot(self, slot: Dim, after: Sequence[Tensor] = ()) -> TracedArray:
        return self._xp.reshape(self._xp.slice(self.load_all(after), 0, slot, 1), self.slot_shape)


class ResizableBuffer(StateBuffer):
    """Each store and load has its own shape. A store of more rows keeps the rows that it does not write."""

    def __init__(self, xp: ElementwiseTracing, dtype: DType) -> None:
        super().__init__(xp, ResizableStorage((), dtype))

    def store(self, array: TracedArray) -> None:
        self.store_pieces(array.shape, [(array, (0,) * array.ndim)])


def require_same_dtype_and_rank(first: TracedArray, second: TracedArray) -> None:
    if (first.dtype, first.ndim) != (second.dtype, second.ndim):
        raise Unknown(TYPE_MISMATCH)
