"""Specialized functions that the plan cache can store. A warm load imports this module, so it must not import onnx."""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np

from tenonrt.plugin import DType
from tenonrt_ops.attributes import HostArray
from tenonrt_ops.vocabulary import Vocabulary

_MAX_UNROLLED_KEYS = 16

type ZipFunction = Callable[[HostArray], list[dict[Any, float]]]


class PicklableClosure(partial[Any]):
    """The function `factory(*arguments)`, which unpickling creates again. Calling it adds no Python frame."""

    _recipe: tuple[Any, ...]

    def __new__(cls, factory: Callable[..., Callable[..., Any]], *arguments: Any) -> Self:
        closure = super().__new__(cls, factory(*arguments))
        closure._recipe = (factory, *arguments)
        return closure

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._recipe


def create_string_gather(axis: int, flattens_indices: bool = False) -> Callable[[HostArray, HostArray], HostArray]:
    def take_strings(x: HostArray, indices: HostArray) -> HostArray:
        if flattens_indices:
            indices = indices.ravel()
        if x.size:
            return x.take(indices, axis)
        from tenonrt.plugin import NUMPY

        return NUMPY.take(x, indices, axis)  # `ndarray.take` checks no index into an empty array.

    return take_strings


def create_zip_map(keys: list[Any], rank: int) -> ZipFunction:
    zip_rows = _generate_zip_factory(len(keys))(keys)
    return zip_rows if rank == 2 else lambda row: zip_rows(row[None])


def create_dict_vectorizer(vocabulary: Vocabulary, dtype: DType) -> Callable[[dict[Any, Any]], HostArray]:
    """A key that is not in `vocabulary` is ignored, as it is in the library that the model came from."""
    get_index = vocabulary.indices.get
    has_strings = dtype.hasobject
    empty_row = np.full(len(vocabulary.keys), "" if has_strings else 0, dtype)

    def vectorize_dict(x: dict[Any, Any]) -> HostArray:
        row = empty_row.copy()
        elements: Any = row if has_strings else row.data  # A memoryview stores a number faster than an array does.
        for key, value in x.items():
            index = get_index(key)
            if index is not None:
                elements[index] = value
        return row[None]

    return vectorize_dict


def cast_dense_map_to_floats(x: dict[int, Any]) -> HostArray:
    """Returns the values in the order of their keys. `struct` converts numbers faster than `np.fromiter` does."""
    keys = sorted(x)
    values = x.values() if keys == list(x) else map(x.get, keys)
    row = np.empty((1, len(keys)), np.float32)
    struct.pack_into(f"{len(keys)}f", row.data, 0, *values)
    return row


def copy_slices(indices: Sequence[Any], x: HostArray, *unused_inputs: Any) -> list[HostArray]:
    return [x[index].copy() for index in indices]


def join_tensors(join: Callable[..., HostArray], axis: int, tensors: list[HostArray]) -> HostArray:
    """`join` is `np.concatenate` or `np.stack`, whose result has the memory order of `tensors`."""
    return np.ascontiguousarray(join(tensors, axis))


@np.errstate(all="ignore")
def invert_complex_spectrum(axis: int, x: HostArray, *unused_inputs: Any) -> HostArray:
    """The last axis of `x` and of the result holds the real and imaginary parts."""
    signal = np.fft.ifft(x.view(f"c{2 * x.itemsize}"), axis=axis)
    return np.ascontiguousarray(signal).view(x.dtype)


@lru_cache(64)
def _generate_zip_factory(key_count: int) -> Callable[[list[Any]], ZipFunction]:
    """A dict display is three times as fast as `dict(zip(...))`. Only indices are interpolated into the source."""
    if not 0 < key_count <= _MAX_UNROLLED_KEYS:
        return lambda keys: lambda x: [dict(zip(keys, row)) for row in x.tolist()]
    keys, values = ("".join(f"{letter}{index}," for index in range(key_count)) for letter in "kv")
    items = ",".join(f"k{index}:v{index}" for index in range(key_count))
    return eval(f"lambda keys: (lambda {keys}: lambda x: [{{{items}}} for {values} in x.tolist()])(*keys)")
