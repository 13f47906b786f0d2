"""Validates a feed against its input's declared type, and converts it to the form that a run uses."""

from __future__ import annotations

import math
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenonrt import errors
from tenonrt._api.value_holder import ValueHolder
from tenonrt._config.settings import RunOptions
from tenonrt._memory.tensor import DeviceTensor, Tensor, copy_value, is_contiguous, to_host
from tenonrt._shapes.containers import ContainerType, MapType, OptionalType, SequenceType, spell
from tenonrt._shapes.limits import MAX_ELEMENTS, MAX_RANK
from tenonrt._shapes.types import DType, type_name

if TYPE_CHECKING:
    from tenonrt._runtime.fast_path import FeedValidator

_STRUCT_FORMATS = {np.dtype(np.float32): "f", np.dtype(np.float64): "d", np.dtype(np.int64): "q"}
_SCALAR_CLASSES_BY_KIND: dict[str, frozenset[type]] = {
    "O": frozenset([str]),
    "i": frozenset([int, np.int64]),
    "f": frozenset([int, float, np.float32, np.float64]),
}


type DeclaredShape = Sequence[int | str | None] | None


class InputDeclaration(NamedTuple):
    name: str
    type: DType | ContainerType
    shape: DeclaredShape
    is_sparse: bool


def create_feed_validator(declaration: InputDeclaration) -> FeedValidator:
    validate = _create_validator(declaration.type, declaration.name, declaration.shape)
    if declaration.is_sparse:
        return lambda feed: validate(_densify(_unwrap(feed)))
    if isinstance(declaration.type, ContainerType):
        return (lambda feed: validate(_unwrap(feed))) if isinstance(declaration.type, OptionalType) else validate
    return validate


def add_adapter_feeds(feeds: Mapping[str, Any], options: RunOptions | None) -> Mapping[str, Any]:
    """As in onnxruntime, an adapter's parameter takes precedence over a later adapter's, and over a feed."""
    if not isinstance(options, RunOptions) or not options.active_adapters:
        return feeds
    merged_feeds = dict(feeds)
    for adapter in reversed(options.active_adapters):
        merged_feeds.update(adapter.parameters)
    return merged_feeds


def _unwrap(feed: Any) -> Any:
    return feed.value if isinstance(feed, ValueHolder) else feed


def _densify(feed: Any) -> Any:
    from tenonrt._api.sparse_tensor import SparseTensor

    return feed.to_dense() if isinstance(feed, SparseTensor) else feed


def _create_validator(declared_type: DType | ContainerType | None, name: str, shape: DeclaredShape) -> FeedValidator:
    assert declared_type is not None
    if isinstance(declared_type, OptionalType):
        validate_element = _create_validator(declared_type.element, name, shape)
        return lambda feed: None if feed is None else validate_element(feed)
    if isinstance(declared_type, SequenceType):
        return _create_sequence_validator(declared_type, name)
    if isinstance(declared_type, MapType):
        return _create_map_validator(declared_type, name)
    return _TensorValidator(name, declared_type, shape).validate


def _create_sequence_validator(sequence_type: SequenceType, name: str) -> FeedValidator:
    validate_element = _create_validator(sequence_type.element, name, None)

    def validate_any_sequence(feed: Any) -> list[Any]:
        feed = _unwrap(feed)
        _require_instance(feed, list | tuple, name, sequence_type, "a list")
        return [to_host(validate_element(element)) for element in feed]

    dtype = sequence_type.element
    if not isinstance(dtype, np.dtype) or dtype.hasobject:
        return validate_any_sequence

    def validate_numeric_sequence(feed: Any) -> list[Any]:
        """Makes no call for an element that needs no conversion."""
        if type(feed) is not list:
            return validate_any_sequence(feed)
        elements = feed.copy()
        for x in elements:
            if type(x) is not np.ndarray or x.dtype != dtype or x.ndim > MAX_RANK or not 0 < x.size <= MAX_ELEMENTS:
                return validate_any_sequence(elements)
        return elements

    return validate_numeric_sequence


def _create_map_validator(map_type: MapType, name: str) -> FeedValidator:
    """A dict from `str` or integers to numbers is converted without NumPy, whose overhead exceeds a small run."""

    def validate_any_map(feed: Any) -> dict[Any, Any]:
        return _validate_map(_unwrap(feed), name, map_type)

    key_type = map_type.key
    value_type = map_type.value
    if key_type not in (object, np.int64) or not isinstance(value_type, np.dtype) or value_type not in _STRUCT_FORMATS:
        return validate_any_map
    assert key_type is not None
    has_string_keys = key_type.hasobject
    are_key_classes = _SCALAR_CLASSES_BY_KIND[key_type.kind].issuperset
    are_value_classes = _SCALAR_CLASSES_BY_KIND[value_type.kind].issuperset
    typecode = _STRUCT_FORMATS[value_type]

    def validate_numeric_map(feed: Any) -> dict[Any, Any]:
        if type(feed) is not dict:
            return validate_any_map(feed)
        values = feed.values()
        if not (are_key_classes(map(type, feed)) and are_value_classes(map(type, values))):
            return validate_any_map(feed)
        try:
            keys = feed if has_string_keys else _convert_numbers(feed, "q")
            return dict(zip(keys, _convert_numbers(values, typecode)))
        except (OverflowError, struct.error):
            return validate_any_map(feed)

    return validate_numeric_map


def _convert_numbers(numbers: Collection[Any], typecode: str) -> tuple[Any, ...]:
    """Returns Python numbers with the values of a C type. `struct` is faster at that than `array` and NumPy."""
    layout = f"{len(numbers)}{typecode}"
    return struct.unpack(layout, struct.pack(layout, *numbers))


def _validate_map(feed: Any, name: str, map_type: MapType) -> dict[Any, Any]:
    _require_instance(feed, Mapping, name, map_type, "a dict")
    keys = _validate_map_column(list(feed), map_type.key, "keys", name, map_type)
    values = _validate_map_column(list(feed.values()), map_type.value, "values", name, map_type)
    return dict(zip(keys, values))


def _validate_map_column(
    elements: list[Any], element_type: DType | ContainerType | None, role: str, name: str, map_type: MapType
) -> list[Any]:
    """Validates the keys or the values of a map. Scalars become Python numbers and strings."""
    if not isinstance(element_type, np.dtype):
        return list(map(_create_validator(element_type, name, None), elements))
    classes_by_kind = {"O": str, "f": int | np.integer | float | np.floating}
    classes = classes_by_kind.get(element_type.kind, int | np.integer)
    for representative in {type(element): element for element in elements}.values():
        _require_instance(representative, classes, name, map_type, f"{role} of {type_name(element_type)}")
    return to_host(_TensorValidator(name, element_type, None).validate(elements)).tolist()


def _require_instance(feed: Any, classes: Any, name: str, declared_type: ContainerType, expected: str) -> None:
    if not isinstance(feed, classes):
        raise _make_feed_error(name, f"type {type(feed).__name__}", spell(declared_type), expected)


class _TensorValidator:
    def __init__(self, name: str, dtype: DType, shape: DeclaredShape) -> None:
        self._name = name
        self._dtype = dtype
        self._is_string = dtype.kind == "O"
        dims = list(shape or ())
        self._declaration = type_name(dtype) if shape is None else f"{type_name(dtype)}{dims}"
        self._rank = len(dims) or None
        """None if any rank is accepted, as it also is for an input that is declared as a scalar."""
        self._static_dims = [(axis, dim) for axis, dim in enumerate(dims) if isinstance(dim, int) and dim >= 0]

    def validate(self, feed: Any) -> Tensor:
        if type(feed) is not np.ndarray or feed.dtype != self._dtype:
            feed = self._convert_feed(feed)
        if self._rank is not None and feed.ndim != self._rank:
            raise self._make_error(f"rank {feed.ndim} (shape {list(feed.shape)})", f"rank {self._rank}")
        for axis, size in self._static_dims:
            if feed.shape[axis] != size:
                raise self._make_error(f"size {feed.shape[axis]} on axis {axis}", f"size {size}")
        if feed.ndim > MAX_RANK or (feed.size or math.prod(filter(None, feed.shape))) > MAX_ELEMENTS:
            raise self._make_error(f"shape {list(feed.shape)}", f"at most {MAX_RANK} axes and 2**48 elements")
        return self._convert_strings(feed) if self._is_string else feed

    def _convert_feed(self, feed: Any) -> Tensor:
        feed = _unwrap(feed)
        if isinstance(feed, list | tuple):
            try:
                with np.errstate(all="ignore"):
                    return np.array(feed, self._dtype)
            except (ValueError, TypeError, OverflowError) as error:
                raise self._make_error(f"a list that makes no tensor ({error})", type_name(self._dtype)) from None
        if not isinstance(feed, np.ndarray | np.generic | DeviceTensor):
            feed = self._import_dlpack(feed)
        is_convertible = _is_text(feed.dtype) if self._is_string else np.can_cast(feed.dtype, self._dtype, "equiv")
        if not is_convertible:
            expected = f"{type_name(self._dtype)}, which is NumPy's {self._dtype}"
            raise self._make_error(f"type {type_name(feed.dtype)}", expected)
        if isinstance(feed, DeviceTensor):
            return feed if is_contiguous(feed) else copy_value(feed)
        return np.asarray(feed, self._dtype)

    def _import_dlpack(self, feed: Any) -> Tensor:
        from tenonrt._plugins.device_lookup import import_dlpack

        if not hasattr(feed, "__dlpack__"):
            raise self._make_error(f"type {type(feed).__name__}", "a NumPy array, a list or an object with DLPack")
        try:
            return import_dlpack(feed)
        except BufferError as error:
            raise self._make_error(f"a tensor that DLPack cannot import ({error})", "an importable tensor") from None

    def _convert_strings(self, feed: NDArray[Any]) -> NDArray[Any]:
        """As in onnxruntime, an object of another class, such as a data frame's NaN, is converted with `str`."""
        if set(map(type, feed.flat)) <= {str}:
            return feed
        try:
            strings = [element.decode() if isinstance(element, bytes) else str(element) for element in feed.flat]
        except UnicodeDecodeError as error:
            raise self._make_error(f"the bytes {error.object!r}", "UTF-8") from None
        return np.array(strings, object).reshape(feed.shape)

    def _make_error(self, actual: str, expected: str) -> errors.InvalidArgument:
        return _make_feed_error(self._name, actual, self._declaration, expected)


def _is_text(dtype: DType) -> bool:
    """An unstructured void element is a fixed-width byte string that keeps its trailing NULs."""
    return dtype.kind in "SUT" or (dtype.type is np.void and dtype.names is None)


def _make_feed_error(name: str, actual: str, declaration: str, expected: str) -> errors.InvalidArgument:
    return errors.InvalidArgument(f"The feed for {name!r} has {actual}, but {declaration} expects {expected}.")
