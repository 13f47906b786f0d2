"""Reads array-valued attributes, with the validation that their schemas cannot express."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tenonrt.plugin import InvalidArgument, require_at_least, require_choice

type Attributes = Mapping[str, Any]
type HostArray = NDArray[Any]

_DTYPES_BY_KEYWORD: dict[str, DTypeLike] = {"string": object, "int": np.int64, "float": np.float32}


def read_array(attributes: Attributes, name: str, dtype: DTypeLike | None, *allowed_sizes: int) -> HostArray:
    """Returns a 1-D array, which is empty if the attribute is absent. Without `allowed_sizes`, any size is valid."""
    value = attributes.get(f"{name}_as_tensor")
    if value is None:
        value = attributes.get(name)
    array = np.array(() if value is None else value, dtype).ravel()
    if allowed_sizes and array.size not in allowed_sizes:
        expected = " or ".join(map(str, dict.fromkeys(allowed_sizes)))
        raise InvalidArgument(f"its attribute {name!r} has {array.size} entries, but must have {expected}")
    return array


def read_prefix(attributes: Attributes, name: str, dtype: DTypeLike, size: int) -> HostArray:
    """Returns the first `size` entries. Any others are ignored, as in onnxruntime."""
    array = read_array(attributes, name, dtype)
    require_at_least(array.size, size, f"the number of entries in its attribute {name!r}")
    return array[:size]


def read_matrix(attributes: Attributes, name: str, dtype: DTypeLike, row_count: int) -> HostArray:
    array = read_array(attributes, name, dtype)
    if row_count < 1 or not array.size or array.size % row_count:
        raise InvalidArgument(
            f"its attribute {name!r} has {array.size} entries, which do not fill {row_count} equal rows"
        )
    return array.reshape(row_count, -1)


def read_typed_array(attributes: Attributes, common_part: str) -> HostArray:
    """Reads the only attribute that is set among alternatives such as `keys_floats` and `keys_strings`."""
    alternatives = sorted(name for name in attributes if common_part in name)
    present = [name for name in alternatives if attributes[name] is not None and np.shape(attributes[name]) != (0,)]
    if len(present) != 1:
        raise InvalidArgument(f"exactly one of its attributes {alternatives} must be set, but {len(present)} are")
    name = present[0]
    dtype = next((dtype for keyword, dtype in _DTYPES_BY_KEYWORD.items() if keyword in name), None)
    return read_array(attributes, name, dtype)


def read_choice(attributes: Attributes, name: str, choices: Collection[Any]) -> Any:
    require_choice(name, attributes[name], choices)
    return attributes[name]


def require_indices(indices: HostArray, limit: Any, name: str) -> HostArray:
    """Checks `0 <= indices < limit` and returns `indices`. `limit` is a scalar, or has one element per index."""
    invalid = indices[(indices < 0) | (indices >= limit)]
    if invalid.size:
        raise InvalidArgument(f"its attribute {name!r} holds {invalid[0]}, which is out of range")
    return indices
