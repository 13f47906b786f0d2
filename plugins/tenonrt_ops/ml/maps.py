"""Operators that convert between maps and tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tenonrt.plugin import (
    Array,
    InvalidArgument,
    MapType,
    Namespace,
    SequenceType,
    TensorType,
    operator,
    require_at_least,
    require_choice,
    spell,
    unknown_dim,
)
from tenonrt_ops.attributes import Attributes, HostArray, read_typed_array
from tenonrt_ops.ml import DOMAIN
from tenonrt_ops.ml.scores import get_row_count
from tenonrt_ops.specialized_functions import (
    PicklableClosure,
    ZipFunction,
    cast_dense_map_to_floats,
    create_dict_vectorizer,
    create_zip_map,
)
from tenonrt_ops.vocabulary import Vocabulary

_CAST_TYPES: dict[str, Any] = {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}


def infer_zip_map_shape(x: TensorType, *, prepared: HostArray) -> SequenceType:
    get_row_count(x, len(prepared))
    return SequenceType(MapType(prepared.dtype, x.dtype))


def specialize_zip_map(x: TensorType, *, prepared: HostArray) -> ZipFunction:
    return PicklableClosure(create_zip_map, prepared.tolist(), x.ndim)


@operator(
    "ZipMap",
    domain=DOMAIN,
    shape=infer_zip_map_shape,
    prepare=lambda attributes: read_typed_array(attributes, "classlabels_"),
    specialize=specialize_zip_map,
)
def zip_map(xp: Namespace, x: Array, *, prepared: HostArray) -> list[dict[Any, float]]:
    return create_zip_map(prepared.tolist(), x.ndim)(x)


def _read_vocabulary(attributes: Attributes) -> Vocabulary:
    return Vocabulary(read_typed_array(attributes, "_vocabulary"))


def infer_dict_vectorizer_shape(x: MapType, *, prepared: Vocabulary) -> TensorType:
    if x.key is None or not isinstance(x.value, np.dtype):
        raise InvalidArgument(f"its input is {spell(x)}, but the model must declare its types")
    prepared.require_key_type(TensorType(x.key, []))
    return TensorType(x.value, [1, len(prepared.keys)])


@operator(
    "DictVectorizer",
    domain=DOMAIN,
    shape=infer_dict_vectorizer_shape,
    prepare=_read_vocabulary,
    specialize=lambda x, *, prepared: PicklableClosure(create_dict_vectorizer, prepared, x.value),
)
def dict_vectorizer(xp: Namespace, x: dict[Any, Any], *, prepared: Vocabulary, results: list[TensorType]) -> Array:
    return xp.library.asarray(create_dict_vectorizer(prepared, results[0].dtype)(x))


def infer_cast_map_shape(x: MapType, *, cast_to: str, map_form: str, max_map: int) -> TensorType:
    require_choice("cast_to", cast_to, _CAST_TYPES)
    require_choice("map_form", map_form, ("DENSE", "SPARSE"))
    dtype = _CAST_TYPES[cast_to]
    if map_form == "DENSE":
        return TensorType(dtype, [1, unknown_dim()])
    require_at_least(max_map, 1, "max_map")
    return TensorType(dtype, [1, max_map])


def _convert_values(xp: Namespace, values: list[Any], dtype: Any) -> Array:
    np = xp.library
    if dtype is object:
        return np.array([value if isinstance(value, str) else f"{np.float32(value):f}" for value in values], object)
    if not (values and isinstance(values[0], str)):  # A map's values have one type.
        floats = np.fromiter(values, np.float32, len(values))
        return floats if floats.dtype == dtype else xp.cast(floats, dtype)
    try:
        return np.array(values, object).astype(dtype)
    except (ValueError, OverflowError) as error:
        raise InvalidArgument(f"one of its strings cannot be parsed as {np.dtype(dtype)}: {error}") from None


def specialize_cast_map(x: MapType, *, cast_to: str, map_form: str) -> Callable[..., HostArray] | None:
    is_supported = x.value == np.float32 and (cast_to, map_form) == ("TO_FLOAT", "DENSE")
    return partial(cast_dense_map_to_floats) if is_supported else None


@operator("CastMap", domain=DOMAIN, shape=infer_cast_map_shape, specialize=specialize_cast_map)
def cast_map(xp: Namespace, x: dict[int, Any], *, cast_to: str, map_form: str, max_map: int) -> Array:
    np = xp.library
    keys = sorted(x)
    values = _convert_values(xp, list(map(x.get, keys)), _CAST_TYPES[cast_to])
    if map_form == "DENSE":
        return values[None]
    if keys and not 0 <= keys[0] <= keys[-1] < max_map:
        raise InvalidArgument(f"its keys run from {keys[0]} to {keys[-1]}, but must be from 0 to {max_map - 1}")
    # The specification defines no fill value. These are onnxruntime's.
    row = np.full((1, max_map), "0.f" if cast_to == "TO_STRING" else 0, values.dtype)
    row[0, keys] = values
    return row
