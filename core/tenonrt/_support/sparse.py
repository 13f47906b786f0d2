"""The steps of converting a sparse tensor in COO form to a dense one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def create_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The zero of a string tensor is the empty string."""
    return np.full(shape, "", dtype) if dtype.hasobject else np.zeros(shape, dtype)


def flatten_coo_indices(
    shape: tuple[int, ...], values_shape: tuple[int, ...], indices: NDArray[Any]
) -> NDArray[np.intp]:
    """Returns the flat index of each value, or raises `ValueError`. `indices` holds flat indices or coordinates."""
    if len(values_shape) != 1:
        raise ValueError(f"its values must have rank 1, but have shape {list(values_shape)}")
    if indices.shape == values_shape:
        indices = indices[..., None]
        shape = (math.prod(shape),)
    if indices.shape != (*values_shape, len(shape)):
        raise ValueError(f"it has {values_shape[0]} values, but indices of shape {list(indices.shape)}")
    try:
        return np.ravel_multi_index(tuple(indices.T), shape)
    except ValueError:
        out_of_bounds = ((indices < 0) | (indices >= shape)).any(axis=1)
        if out_of_bounds.any():
            raise ValueError(f"the index {indices[out_of_bounds][0].tolist()} is outside it") from None
        raise
