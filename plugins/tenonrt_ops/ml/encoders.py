"""Operators that map categories to other categories, or to one-hot columns."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tenonrt.plugin import (
    Array,
    DType,
    InvalidArgument,
    Namespace,
    Operator,
    TensorType,
    operator,
    require_equal,
    type_name,
)
from tenonrt_ops.attributes import Attributes, HostArray, read_array, read_typed_array
from tenonrt_ops.ml import DOMAIN
from tenonrt_ops.vocabulary import Vocabulary

_DEFAULT_ATTRIBUTES = {"O": "default_string", "i": "default_int64", "f": "default_float"}
_UNKNOWN_CATEGORY = "{} is not among its categories. With zeros=1 it would give all zeros."


class LookupTable(NamedTuple):
    keys: Vocabulary
    values: HostArray  # one for each key, and then the default


def _build_table(attributes: Attributes, keys: HostArray, values: HostArray) -> LookupTable:
    require_equal(len(keys), len(values), "its numbers of keys and of values")
    name = _DEFAULT_ATTRIBUTES.get(values.dtype.kind) if attributes.get("default_tensor") is None else "default_tensor"
    if name is None or (name == "default_tensor" and attributes[name].dtype != values.dtype):
        raise InvalidArgument(f"its values are {type_name(values.dtype)}, but it has no default of that type")
    return LookupTable(Vocabulary(keys), np.concatenate([values, read_array(attributes, name, values.dtype, 1)]))


def _build_bidirectional_tables(
    attributes: Attributes, strings: HostArray, integer_values: HostArray
) -> list[LookupTable]:
    return [_build_table(attributes, strings, integer_values), _build_table(attributes, integer_values, strings)]


def _read_categories(attributes: Attributes) -> list[LookupTable]:
    return _build_bidirectional_tables(
        attributes, read_array(attributes, "cats_strings", object), read_array(attributes, "cats_int64s", np.int64)
    )


def _read_classes(attributes: Attributes) -> list[LookupTable]:
    strings = read_array(attributes, "classes_strings", object)
    return _build_bidirectional_tables(attributes, strings, np.arange(len(strings), dtype=np.int64))


def _read_keys_and_values(attributes: Attributes) -> list[LookupTable]:
    return [_build_table(attributes, read_typed_array(attributes, "keys_"), read_typed_array(attributes, "values_"))]


def select_table(tables: list[LookupTable], dtype: DType) -> LookupTable:
    return tables[0] if dtype.kind == "O" else tables[-1]


def infer_mapper_shape(x: TensorType, *, prepared: list[LookupTable]) -> TensorType:
    keys, values = select_table(prepared, x.dtype)
    keys.require_key_type(x)
    return TensorType(values.dtype, x.shape)


def define_mapper(op_type: str, since: int, read_tables: Callable[[Attributes], list[LookupTable]]) -> Operator:
    @operator(op_type, domain=DOMAIN, since=since, shape=infer_mapper_shape, prepare=read_tables)
    def function(xp: Namespace, x: Array, *, prepared: list[LookupTable]) -> Array:
        keys, values = select_table(prepared, x.dtype)
        return xp.take(xp.constant(values, values.dtype), keys.find_indices(xp, x), 0)

    return function


category_mapper = define_mapper("CategoryMapper", 1, _read_categories)
label_encoder_1 = define_mapper("LabelEncoder", 1, _read_classes)
label_encoder_2 = define_mapper("LabelEncoder", 2, _read_keys_and_values)


def infer_one_hot_shape(x: TensorType, *, prepared: Vocabulary) -> TensorType:
    prepared.require_key_type(x if x.dtype == object else TensorType(np.int64, x.shape))
    return TensorType(np.float32, [*x.shape, len(prepared.keys)])


@operator(
    "OneHotEncoder",
    domain=DOMAIN,
    shape=infer_one_hot_shape,
    prepare=lambda attributes: Vocabulary(read_typed_array(attributes, "cats_")),
)
def one_hot_encoder(xp: Namespace, x: Array, *, prepared: Vocabulary, zeros: int) -> Array:
    column = xp.reshape(x, [*x.shape, 1])
    if x.dtype == object:
        indices = prepared.find_indices(xp, column)
        if not zeros and (indices < 0).any():
            raise InvalidArgument(_UNKNOWN_CATEGORY.format(repr(column[indices < 0].item(0))))
        return xp.equal(indices, xp.arange(len(prepared.keys)))
    codes = xp.cast(column, np.int64)
    is_valid = xp.equal(column, column)  # NaN matches no category, although it casts to 0.
    if not zeros:
        is_valid = _check_categories(xp, codes, is_valid, prepared)
    return xp.equal(codes, xp.constant(prepared.keys, np.int64)) & is_valid


def _check_categories(xp: Namespace, codes: Array, is_number: Array, categories: Vocabulary) -> Array:
    """Raises unless each element is a number among `categories`. Returns all true, which depends on the checks."""

    def check_zero(x: Array, category: str) -> Array:
        return xp.equal(xp.check_range(xp.cast(x, np.int64), 0, _UNKNOWN_CATEGORY.format(category)), 0)

    is_unknown = (categories.find_indices(xp, codes) < 0) & is_number
    is_valid = check_zero(~is_number, "nan") & check_zero(xp.where(is_unknown, codes, 0), "{}")
    if 0 not in categories.indices:  # The check above cannot report that value.
        is_valid = is_valid & check_zero(xp.equal(codes, 0) & is_number, "0")
    return is_valid
