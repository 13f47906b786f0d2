"""Sparse tensors, as feeds and results. Inside a run they are dense."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tenonrt._memory.device import HOST, Device
from tenonrt._memory.tensor import Tensor, get_device, to_device, to_host, wrap_device_tensor
from tenonrt._plugins.device_lookup import get_device_for_memory
from tenonrt._shapes.types import type_name
from tenonrt._support.sparse import create_zeros, flatten_coo_indices
from tenonrt.errors import BindingError

if TYPE_CHECKING:
    from tenonrt._api.memory_info import OrtDevice


class OrtSparseFormat(IntEnum):
    ORT_SPARSE_UNDEFINED = 0
    ORT_SPARSE_COO = 1
    ORT_SPARSE_CSRC = 2
    ORT_SPARSE_BLOCK_SPARSE = 4


class SparseCooView:
    def __init__(self, indices: Tensor) -> None:
        self._indices = indices

    def indices(self) -> NDArray[np.int64]:
        """Returns, for each value, its flat index or a row of coordinates."""
        return _get_read_only_view(self._indices)


class SparseCsrView:
    def __init__(self, inner: Tensor, outer: Tensor) -> None:
        self._inner = inner
        self._outer = outer

    def inner(self) -> NDArray[np.int64]:
        """Returns the column of each value."""
        return _get_read_only_view(self._inner)

    def outer(self) -> NDArray[np.int64]:
        """Returns the offset of each row among the values, and then the count of values."""
        return _get_read_only_view(self._outer)


class SparseTensor:
    """In main memory it shares the arrays that it was created from."""

    def __init__(self, dense_shape: Sequence[int], values: Tensor, *indices: Tensor) -> None:
        self._shape = tuple(map(int, dense_shape))
        self._values = values
        self._indices = indices

    @staticmethod
    def sparse_coo_from_numpy(
        dense_shape: Sequence[int], values: NDArray[Any], coo_indices: NDArray[np.int64], ort_device: OrtDevice
    ) -> SparseTensor:
        return _create_validated(dense_shape, values, coo_indices)._to_device(get_device_for_memory(ort_device.memory))

    @staticmethod
    def sparse_csr_from_numpy(
        dense_shape: Sequence[int],
        values: NDArray[Any],
        inner_indices: NDArray[np.int64],
        outer_indices: NDArray[np.int64],
        ort_device: OrtDevice,
    ) -> SparseTensor:
        return _create_validated(dense_shape, values, inner_indices, outer_indices)._to_device(
            get_device_for_memory(ort_device.memory)
        )

    @staticmethod
    def from_dense(tensor: Tensor) -> SparseTensor:
        """Returns the COO form, with flat indices."""
        dense = to_host(tensor)
        flat_indices = np.flatnonzero(dense)
        return SparseTensor(dense.shape, dense.ravel()[flat_indices], flat_indices)

    def to_dense(self) -> NDArray[Any]:
        """Values with the same index are added, as in SciPy."""
        values = to_host(self._values)
        dense = create_zeros(self._shape, values.dtype)
        np.add.at(dense.reshape(-1), self._compute_flat_indices(), values)
        return dense

    def values(self) -> NDArray[Any]:
        return _get_read_only_view(self._values)

    def as_coo_view(self) -> SparseCooView:
        return SparseCooView(*self._get_indices(OrtSparseFormat.ORT_SPARSE_COO))

    def as_csrc_view(self) -> SparseCsrView:
        return SparseCsrView(*self._get_indices(OrtSparseFormat.ORT_SPARSE_CSRC))

    get_coo_data = as_coo_view
    get_csrc_data = as_csrc_view

    def to_cuda(self, ort_device: OrtDevice) -> SparseTensor:
        """Returns a copy on `ort_device`."""
        return self._to_device(get_device_for_memory(ort_device.memory))

    def format(self) -> OrtSparseFormat:
        return OrtSparseFormat.ORT_SPARSE_COO if len(self._indices) == 1 else OrtSparseFormat.ORT_SPARSE_CSRC

    def dense_shape(self) -> list[int]:
        return list(self._shape)

    def data_type(self) -> str:
        return f"sparse_{type_name(self._values.dtype)}"

    def device_name(self) -> str:
        return get_device(self._values).memory.kind

    def _get_indices(self, expected: OrtSparseFormat) -> tuple[Tensor, ...]:
        if self.format() != expected:
            raise BindingError(f"This sparse tensor's format is {self.format().name}, not {expected.name}.")
        return self._indices

    def _to_device(self, device: Device) -> SparseTensor:
        if device is not HOST and self._values.dtype == object:
            raise BindingError(f"Strings can only be in main memory, not on {device.memory}.")
        return SparseTensor(
            self._shape,
            *(wrap_device_tensor(to_device(part, device), device) for part in (self._values, *self._indices)),
        )

    def _compute_flat_indices(self) -> NDArray[np.intp]:
        try:
            return _flatten_indices(self._shape, self._values.shape, *map(to_host, self._indices))
        except ValueError as error:
            raise BindingError(f"The sparse tensor of shape {list(self._shape)} is invalid: {error}.") from None


def _create_validated(dense_shape: Sequence[int], values: Any, *indices: Any) -> SparseTensor:
    values = np.asarray(values)
    parts = [np.asarray(part) for part in indices]
    if any(part.size and part.dtype.kind not in "iu" for part in parts):
        raise BindingError(f"A sparse tensor's indices are integers, not {[str(part.dtype) for part in parts]}.")
    values = values.astype(str).astype(object) if values.dtype.kind in "SUT" else values
    tensor = SparseTensor(dense_shape, values, *(part.astype(np.int64, copy=False) for part in parts))
    tensor._compute_flat_indices()  # Raises for an invalid index.
    return tensor


def _flatten_indices(
    shape: tuple[int, ...],
    values_shape: tuple[int, ...],
    indices: NDArray[Any],
    row_offsets: NDArray[Any] | None = None,
) -> NDArray[np.intp]:
    if len(values_shape) != 1 or min(shape, default=0) < 0:
        raise ValueError(f"it needs sizes from 0 up and values of rank 1, which have shape {list(values_shape)}")
    if values_shape == (0,) and not indices.size:
        return np.zeros(0, np.intp)
    if row_offsets is not None:
        if len(shape) != 2 or indices.shape != values_shape or row_offsets.shape != (shape[0] + 1,):
            raise ValueError("CSR needs a matrix, an inner index for each value, and one more outer index than rows")
        if row_offsets[0] != 0 or row_offsets[-1] != values_shape[0] or (np.diff(row_offsets) < 0).any():
            raise ValueError(f"its outer indices must rise from 0 to {values_shape[0]}")
        indices = np.stack([np.repeat(np.arange(shape[0]), np.diff(row_offsets)), indices], axis=1)
    return flatten_coo_indices(shape, values_shape, indices)


def _get_read_only_view(part: Tensor) -> NDArray[Any]:
    view = to_host(part).view()
    view.flags.writeable = False
    return view
