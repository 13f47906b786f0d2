"""Weights, each resident once: a reversible packed form replaces the original.

Sessions that share weights match them by a hash of their contents, so no file name or model has to be trusted.
"""

from __future__ import annotations

import hashlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt._support.platform import trim_heap

_MIN_SHARED_BYTES = 1024
_sharing = ContextVar("sharing", default=False)
_shared: weakref.WeakValueDictionary[tuple[Hashable, Packing | None], NDArray[Any]] = weakref.WeakValueDictionary()


@contextmanager
def share_weights(enabled: bool) -> Iterator[None]:
    """A `Weight` created in the block shares its array and packed forms with equal weights created in such blocks."""
    token = _sharing.set(enabled)
    try:
        yield
    finally:
        _sharing.reset(token)
        if enabled:  # glibc would otherwise keep the memory of the dropped duplicates.
            trim_heap()


class Packing(Protocol):
    """A provider's layout for a weight. Equal packings share one result, so it must be hashable."""

    def pack(self, array: NDArray[Any]) -> NDArray[Any]: ...

    def keeps_all(self, size: int) -> bool:
        """Whether `unpack` can restore an array of `size` elements."""

    def unpack(self, packed: NDArray[Any], size: int) -> NDArray[Any]:
        """The original's elements, flat."""


class WeightForms(NamedTuple):
    """A weight as plain data."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    original: NDArray[Any] | None
    """None if a reversible packed form has replaced it."""
    packed: dict[Packing, NDArray[Any]]


class Weight(ir.LazyTensor):
    """A constant tensor and its packed forms. To keep the original resident, hold a reference to `numpy()`."""

    def __init__(self, array: NDArray[Any], name: str | None = None, *, borrowed: bool = False) -> None:
        """A `borrowed` array belongs to the caller, so it is shared only among weights that borrow the same memory."""
        if not array.flags.c_contiguous:
            array = array.copy()
        identity = None
        if (borrowed or _sharing.get()) and array.nbytes >= _MIN_SHARED_BYTES and not array.dtype.hasobject:
            digest = hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
            identity = digest, array.dtype, array.shape, borrowed and array.ctypes.data
        forms = WeightForms(array.dtype, array.shape, array, {})
        self._bind_storage(_WeightStorage(forms, identity), forms, name)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.numpy().flat)) if self.dtype == ir.DataType.STRING else super().nbytes

    def numpy(self) -> NDArray[Any]:
        return self._storage.get_original()

    def packed(self, packing: Packing) -> NDArray[Any]:
        return self._storage.get_packed(packing)

    def export_forms(self) -> WeightForms:
        return self._storage.export_forms()

    @classmethod
    def from_forms(cls, forms: WeightForms, name: str) -> Weight:
        """Neither copies nor unpacks an array."""
        weight = cls.__new__(cls)
        weight._bind_storage(_WeightStorage(forms, None), forms, name)
        return weight

    def _bind_storage(self, storage: _WeightStorage, forms: WeightForms, name: str | None) -> None:
        self._storage = storage
        super().__init__(storage.to_ir_tensor, ir.DataType.from_numpy(forms.dtype), ir.Shape(forms.shape), name=name)


class _WeightStorage:
    """Separate from `Weight` to avoid a reference cycle, so that a dropped weight is freed at once."""

    def __init__(self, forms: WeightForms, identity: Hashable) -> None:
        self._dtype = forms.dtype
        self._shape = forms.shape
        self._size = math.prod(forms.shape)
        self._identity = identity
        self._strong_original: NDArray[Any] | None = None
        self._weak_original: Callable[[], NDArray[Any] | None] = lambda: None
        original = forms.original
        if original is not None:
            self._strong_original = self._get_or_share(None, lambda: original)
            self._weak_original = weakref.ref(self._strong_original)
        self._packed = dict(forms.packed)

    def export_forms(self) -> WeightForms:
        original = self._strong_original  # It is read first, since another thread drops it after adding a packed form.
        return WeightForms(self._dtype, self._shape, original, dict(self._packed))

    def to_ir_tensor(self) -> ir.TensorProtocol:
        return ir.tensor(self.get_original())

    def get_original(self) -> NDArray[Any]:
        array = (
            self._weak_original() if (held := self._strong_original) is None else held
        )  # A collection clears weak references first.
        if array is None:
            packing = next(packing for packing in list(self._packed) if packing.keeps_all(self._size))
            array = self._get_or_share(
                None, lambda: packing.unpack(self._packed[packing], self._size).reshape(self._shape)
            )
            self._weak_original = weakref.ref(array)
        return array

    def get_packed(self, packing: Packing) -> NDArray[Any]:
        if packing not in self._packed:
            self._packed[packing] = self._get_or_share(packing, lambda: packing.pack(self.get_original()))
            if packing.keeps_all(self._size):
                self._strong_original = None
        return self._packed[packing]

    def _get_or_share(self, packing: Packing | None, build: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        if self._identity is None:
            return build()
        key = self._identity, packing
        shared = _shared.get(key)
        return _shared.setdefault(key, build()) if shared is None else shared


def get_weight(value: ir.Value) -> Weight:
    """Returns the `Weight` of the initializer `value`, and stores it as that value's tensor."""
    tensor = value.const_value
    assert tensor is not None
    if not isinstance(tensor, Weight):
        tensor = value.const_value = Weight(tensor.numpy(), value.name)
    return tensor
