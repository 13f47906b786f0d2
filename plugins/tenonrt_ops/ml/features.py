"""Operators that scale, impute, select and concatenate numeric features."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tenonrt.dims import minimum, product, total
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    TensorType,
    like_input,
    operator,
    require_at_least,
    require_broadcastable,
    require_choice,
    require_equal,
)
from tenonrt_ops.attributes import Attributes, HostArray, read_array, read_typed_array
from tenonrt_ops.dtypes import to_float
from tenonrt_ops.ml import DOMAIN
from tenonrt_ops.ml.scores import get_matrix_shape
from tenonrt_ops.nn.normalization import compute_lp_norm
from tenonrt_ops.operands import has_equal_dims
from tenonrt_ops.specialized_functions import PicklableClosure, create_string_gather

_NORM_ORDERS = {"L1": 1, "L2": 2}


def _squeeze_scalar(values: HostArray) -> HostArray:
    """Makes a single value 0-D, so that it broadcasts against an input of any rank."""
    return values.reshape(()) if values.size == 1 else values


def _read_scaler(attributes: Attributes) -> list[HostArray]:
    offset = read_array(attributes, "offset", np.float32)
    scale = read_array(attributes, "scale", np.float32)
    return [
        _squeeze_scalar(offset if offset.size else np.zeros(1)),
        _squeeze_scalar(scale if scale.size else np.ones(1)),
    ]


def infer_scaler_shape(x: TensorType, *, prepared: list[HostArray]) -> TensorType:
    for name, values in zip(("offset", "scale"), prepared):
        require_broadcastable(values.shape, x.shape, f"its attribute {name!r}")
    return TensorType(np.float32, x.shape)


@operator("Scaler", domain=DOMAIN, shape=infer_scaler_shape, prepare=_read_scaler)
def scaler(xp: Namespace, x: Array, *, prepared: list[HostArray]) -> Array:
    x = to_float(xp, x, np.float32)
    offset, scale = (xp.constant(values, x.dtype) for values in prepared)
    return (x - offset) * scale


def infer_normalizer_shape(x: TensorType, *, norm: str) -> TensorType:
    require_choice("norm", norm, ("MAX", "L1", "L2"))
    get_matrix_shape(x)
    return TensorType(np.float32, x.shape)


@operator("Normalizer", domain=DOMAIN, shape=infer_normalizer_shape)
def normalizer(xp: Namespace, x: Array, *, norm: str) -> Array:
    x = to_float(xp, x, np.float32)
    axes = [x.ndim - 1]
    norms = xp.max(x, axes) if norm == "MAX" else compute_lp_norm(xp, x, axes, _NORM_ORDERS[norm])
    return x / xp.where(xp.equal(norms, 0), 1, norms)


@operator("Binarizer", domain=DOMAIN, shape=like_input)
def binarizer(xp: Namespace, x: Array, *, threshold: float) -> Array:
    return to_float(xp, x) > threshold


def infer_imputer_shape(x: TensorType, *, prepared: HostArray) -> TensorType:
    if prepared.dtype.kind != x.dtype.kind:
        expected = "imputed_value_floats" if x.dtype.kind == "f" else "imputed_value_int64s"
        raise InvalidArgument(f"its input is {x}, which needs the attribute {expected!r}")
    return like_input(x)


@operator(
    "Imputer",
    domain=DOMAIN,
    shape=infer_imputer_shape,
    prepare=lambda attributes: _squeeze_scalar(read_typed_array(attributes, "imputed_value_")),
)
def imputer(
    xp: Namespace, x: Array, *, prepared: HostArray, replaced_value_float: float, replaced_value_int64: int
) -> Array:
    if x.dtype.kind == "f":
        is_missing = ~xp.equal(x, x) if math.isnan(replaced_value_float) else xp.equal(x, replaced_value_float)
    else:
        is_missing = xp.equal(xp.cast(x, np.int64), replaced_value_int64)
    if prepared.ndim and not has_equal_dims(prepared.shape, x.shape[-1:]):
        prepared = prepared[0]  # As in onnxruntime, unless each feature has a value, the first serves for all.
    return xp.where(is_missing, xp.constant(prepared, x.dtype), x)


def infer_extractor_shape(x: TensorType, indices: TensorType) -> TensorType:
    require_at_least(x.ndim, 1, "the input's rank")
    return TensorType(x.dtype, [*(x.shape[:-1] or [1]), indices.size])


def specialize_extractor(x: TensorType, indices: TensorType) -> Callable[..., Array] | None:
    """Selects columns of strings, such as a text column for a tokenizer."""
    if x.dtype != object or x.ndim < 2:
        return None
    return PicklableClosure(partial(create_string_gather, flattens_indices=True), x.ndim - 1)


@operator("ArrayFeatureExtractor", domain=DOMAIN, shape=infer_extractor_shape, specialize=specialize_extractor)
def array_feature_extractor(xp: Namespace, x: Array, indices: Array, *, results: Sequence[TensorType]) -> Array:
    return xp.reshape(xp.take(x, indices, x.ndim - 1), results[0].shape)


def _get_flattened_shape(x: TensorType) -> tuple[Dim, Dim]:
    return get_matrix_shape(x) if x.ndim < 3 else (x.shape[0], product(x.shape[1:]))


def infer_vectorizer_shape(*inputs: TensorType, inputdimensions: Sequence[Dim] | None) -> TensorType:
    widths = inputdimensions or [_get_flattened_shape(x)[1] for x in inputs]
    require_equal(len(widths), len(inputs), "the numbers of entries in 'inputdimensions' and of inputs")
    row_count = _get_flattened_shape(inputs[0])[0]
    for x, width in zip(inputs, widths):
        row_count = require_equal(row_count, _get_flattened_shape(x)[0], "the inputs' numbers of rows")
        require_at_least(width, 0, "an entry of 'inputdimensions'")
    return TensorType(np.float32, [row_count, total(widths)])


@operator("FeatureVectorizer", domain=DOMAIN, shape=infer_vectorizer_shape)
def feature_vectorizer(xp: Namespace, *inputs: Array, inputdimensions: Sequence[Dim] | None) -> Array:
    """Each input is truncated or zero-padded to its entry of `inputdimensions`."""
    matrices = [xp.cast(xp.reshape(x, _get_flattened_shape(x)), np.float32) for x in inputs]
    for index, width in enumerate(inputdimensions or ()):
        if matrices[index].shape[1] != width:
            kept_width = minimum(matrices[index].shape[1], width)
            truncated = xp.slice(matrices[index], 1, 0, kept_width)
            matrices[index] = xp.pad(truncated, [0, 0], [0, width - kept_width], xp.constant(0, np.float32))
    return xp.concatenate(matrices, 1)
