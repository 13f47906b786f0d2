"""Merges the initializers of a graph that are bitwise equal.

Requires that no feed can override them, and that the removed one is not a graph output. onnx-ir's passes copy or hash
every weight. This one compares two weights in full only if their types and a sample of their elements agree.
"""

from collections.abc import Hashable
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt.editing import release
from tenonrt.matching import constant_of
from tenonrt.plugin import Rewrite, graphs_in

_SAMPLE_COUNT = 16
_CHUNK_SIZE = 1 << 14


def merge_initializers(rewrite: Rewrite) -> bool:
    for graph in graphs_in(rewrite.model.graph):
        buckets: dict[Hashable, list[tuple[ir.Value, NDArray[Any]]]] = {}
        for value in list(graph.initializers.values()):
            array = constant_of(value)
            if array is None:
                continue
            flat = array.reshape(-1)
            stride = (flat.size // _SAMPLE_COUNT) | 1
            bucket = buckets.setdefault((array.dtype, array.shape, _to_bits(flat[::stride])), [])
            original = next((other for other, elements in bucket if _is_bitwise_equal(elements, flat)), None)
            if original is None:
                bucket.append((value, flat))
            elif not value.is_graph_output():
                rewrite.notes.append(f"merged {value.name!r} into {original.name!r}")
                value.replace_all_uses_with(original)
                release(rewrite, [value])
    return bool(rewrite.notes)


def _is_bitwise_equal(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return all(
        _to_bits(a[start : start + _CHUNK_SIZE]) == _to_bits(b[start : start + _CHUNK_SIZE])
        for start in range(0, a.size, _CHUNK_SIZE)
    )


def _to_bits(array: NDArray[Any]) -> Hashable:
    return tuple(array) if array.dtype == object else array.tobytes()
