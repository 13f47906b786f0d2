"""Mutations of a one-node model. Each function yields `(description, mutant)` for every mutation of its kind."""

import copy
from dataclasses import replace

import numpy as np

from tenonrt_testing.variants import get_schema_history

MAX_INDEX_LIST_LENGTH = 8
CAST_DTYPES = [np.dtype(name) for name in ("float32", "float64", "float16", "int32", "int64", "int8", "uint8", "bool")]


def mutate_ranks(variant):
    for index, x in _iterate_tensors(variant):
        candidates = [x[None], x[..., None], x.ravel()]
        if x.ndim and x.size:
            candidates += [x[0, ...], x[..., 0]]
        for array in candidates:
            if array.shape != x.shape:
                yield f"x{index} has shape {list(array.shape)}", _replace_inputs(variant, {index: array})


def mutate_dims(variant):
    """Resizes one axis of one input."""
    for index, x in _iterate_tensors(variant):
        for axis, size in enumerate(x.shape):
            for new_size in sorted({0, 1, size + 1} - {size}) if x.size else ():
                array = _resize_axis(x, axis, new_size)
                yield f"x{index} has shape {list(array.shape)}", _replace_inputs(variant, {index: array})


def mutate_shared_dims(variant):
    """Resizes all axes of one size together, which usually keeps the node valid."""
    tensors = {index: x for index, x in _iterate_tensors(variant) if x.size}
    for size in sorted({size for x in tensors.values() for size in x.shape}):
        for new_size in sorted({0, 1} - {size}):
            arrays = dict(tensors)
            for index, x in tensors.items():
                for axis in np.flatnonzero(np.equal(x.shape, size)):
                    arrays[index] = _resize_axis(arrays[index], axis, new_size)
            yield f"each dim {size} is {new_size}", _replace_inputs(variant, arrays)


def mutate_integer_inputs(variant):
    """Changes axes, shapes, indices and counts."""
    for index, x in _iterate_tensors(variant):
        if x.dtype in (np.int32, np.int64) and x.ndim < 2 and x.size <= MAX_INDEX_LIST_LENGTH:
            for value in _list_alternatives(x.tolist(), _get_rank(variant)):
                yield f"x{index} is {value}", _replace_inputs(variant, {index: np.array(value).astype(x.dtype)})


def insert_nan(variant):
    for index, x in _iterate_tensors(variant):
        if index == 0 and x.dtype.kind == "f" and x.size:
            array = x.copy()
            array.flat[x.size // 2] = np.nan
            yield f"x{index} has a NaN", _replace_inputs(variant, {index: array})


def mutate_attributes(variant):
    attributes = variant.sample.attributes
    for name, value in (_get_integer_defaults(variant) | attributes).items():
        for alternative in _list_alternatives(value, _get_rank(variant)):
            description = f"{name} is {str(alternative)[:40]!r}"
            yield description, _replace_sample(variant, attributes=attributes | {name: alternative})
    for name in attributes:
        remaining = {key: value for key, value in attributes.items() if key != name}
        yield f"{name} is absent", _replace_sample(variant, attributes=remaining)


def add_unknown_attribute(variant):
    yield "an attribute is unknown", _replace_sample(variant, attributes=variant.sample.attributes | {"unknown": 1})


def mutate_arity(variant):
    for index, _ in _iterate_tensors(variant):
        yield f"x{index} is omitted", _replace_inputs(variant, {index: None})
    count = variant.sample.output_count
    for new_count in sorted({1, count + 1} - {count}):
        yield f"it has {new_count} outputs", _replace_sample(variant, output_count=new_count)


def mutate_dtypes(variant):
    """Casts all inputs of one dtype together."""
    tensors = {index: x for index, x in _iterate_tensors(variant) if x.dtype in CAST_DTYPES}
    for source in dict.fromkeys(x.dtype for x in tensors.values()):
        for target in CAST_DTYPES:
            if target != source:
                with np.errstate(all="ignore"):
                    arrays = {index: x.astype(target) for index, x in tensors.items() if x.dtype == source}
                yield f"{source} is {target}", _replace_inputs(variant, arrays)


MUTATIONS = [
    mutate_ranks,
    mutate_dims,
    mutate_shared_dims,
    mutate_integer_inputs,
    insert_nan,
    mutate_attributes,
    add_unknown_attribute,
    mutate_arity,
    mutate_dtypes,
]


def _list_alternatives(value, rank):
    """Returns values near `value`. An integer less `rank` is the same axis, counted from the end."""
    if isinstance(value, int):
        candidates = [0, -1, 2, value + 1, value - rank]
    elif isinstance(value, float):
        candidates = [0.0, -value]
    elif isinstance(value, str):
        candidates = ["", value.swapcase()]
    elif isinstance(value, list) and value:
        candidates = [value[1:], [*value, value[0]], value[::-1], [value[0]] * len(value)]
        if isinstance(value[0], int):
            candidates += [[], *([*value[:-1], last] for last in _list_alternatives(value[-1], rank))]
    else:
        candidates = []
    unique = {repr(candidate): candidate for candidate in candidates if candidate != value and _fits_int64(candidate)}
    return list(unique.values())


def _fits_int64(value):
    items = value if isinstance(value, list) else [value]
    return all(-(2**63) <= item < 2**63 for item in items if isinstance(item, int))


def _get_integer_defaults(variant):
    versions = get_schema_history().get((variant.sample.domain, variant.sample.op_type), [])
    schema = next((schema for schema in versions if schema.since_version <= variant.opset), None)
    attributes = schema.attributes if schema else {}
    defaults = {name: attributes[name].default_value for name in sorted(attributes)}
    return {name: default.i for name, default in defaults.items() if default.HasField("i")}


def _get_rank(variant):
    return next((x.ndim for _, x in _iterate_tensors(variant)), 1)


def _iterate_tensors(variant):
    return ((index, x) for index, x in enumerate(variant.inputs) if isinstance(x, np.ndarray))


def _resize_axis(x, axis, size):
    return np.take(x, np.arange(size), axis, mode="wrap") if size else np.compress([], x, axis)


def _replace_inputs(variant, arrays):
    inputs = list(variant.inputs)
    dtypes = list(variant.dtypes)
    for index, array in arrays.items():
        inputs[index] = None if array is None else array.copy()
        dtypes[index] = None if array is None else array.dtype
    return replace(variant, inputs=inputs, dtypes=dtypes)


def _replace_sample(variant, **fields):
    sample = copy.copy(variant.sample)
    vars(sample).update(fields)
    return replace(variant, sample=sample)
