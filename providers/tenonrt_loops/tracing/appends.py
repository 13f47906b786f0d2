"""Recognizes a tensor that is another with elements appended, so that control flow need not copy that prefix."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tenonrt_loops.ir.indexing import Index
from tenonrt_loops.ir.tensor_ir import Concat, Tensor, View


class Append(NamedTuple):
    """A tensor, as the concatenation of `prefix` and `parts` along `axis`. `axis` is None if there are no parts."""

    prefix: Tensor
    axis: int | None
    parts: tuple[Tensor, ...]


def map_rebound_index(index: Index) -> Index:
    """The index map of a view whose dims are new symbols for those of its operand."""
    return index


def find_append(tensor: Tensor, prefix: Tensor) -> Append | None:
    return next((append for append in _iterate_appends(tensor) if append.prefix is prefix), None)


def find_common_prefix(first: Tensor, second: Tensor) -> tuple[int, Append, Append] | None:
    """Finds the longest prefix that both tensors extend along one axis, and returns that axis too."""
    second_appends = {append.prefix: append for append in _iterate_appends(second)}
    for first_append in _iterate_appends(first):
        second_append = second_appends.get(first_append.prefix)
        if second_append:
            axes = [axis for axis in {first_append.axis, second_append.axis} if axis is not None]
            return (axes[0], first_append, second_append) if len(axes) == 1 else None
    return None


def _iterate_appends(tensor: Tensor) -> Iterator[Append]:
    """Each decomposition of `tensor`, from the longest prefix to the shortest."""
    append = Append(tensor, None, ())
    while True:
        yield append
        prefix = append.prefix
        if isinstance(prefix, View) and prefix.map_index is map_rebound_index:
            append = append._replace(prefix=prefix.operands[0])
            continue
        axis = _find_concat_axis(prefix)
        if axis is None or append.axis not in (None, axis):
            return
        append = Append(prefix.operands[0], axis, (*prefix.operands[1:], *append.parts))


def _find_concat_axis(tensor: Tensor) -> int | None:
    """None unless `tensor` joins its operands along one axis, starting with the first."""
    if type(tensor) is not Concat or not tensor.operands or any(offset != 0 for offset in tensor.offsets[0]):
        return None
    axes = [axis for axis, dim in enumerate(tensor.shape) if any(part.shape[axis] != dim for part in tensor.operands)]
    return axes[0] if len(axes) == 1 else None
