"""Skips the first of two consecutive Casts.

Requires that the first is lossless, and that the second either restores the input's dtype or treats both dtypes alike:
an integer wraps where a float of the same value is undefined, and the two convert to different strings.
"""

import ml_dtypes
import numpy as np

from tenonrt.editing import bypass, replace_node
from tenonrt.matching import producer
from tenonrt.plugin import DType, Node, Rewrite

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def merge_casts(rewrite: Rewrite, node: Node) -> bool:
    inner = producer(rewrite, node, 0, "Cast")
    if inner is None:
        return False
    x = inner.input_types[0]
    intermediate = node.input_types[0]
    output = node.output_types[0]
    if x is None or intermediate is None or output is None or not _is_lossless(x.dtype, intermediate.dtype):
        return False
    if output.dtype == x.dtype:
        return bypass(rewrite, node.source, inner.inputs[0])
    if _get_category(output.dtype) is None or _get_category(x.dtype) not in ("bool", _get_category(intermediate.dtype)):
        return False
    return replace_node(rewrite, node.source, "Cast", inner.inputs, to=node.attributes["to"])


def _get_category(dtype: DType) -> str | None:
    if dtype in (np.float16, _BFLOAT16, np.float32, np.float64):
        return "float"
    return {"b": "bool", "i": "integer", "u": "integer"}.get(dtype.kind)


def _is_lossless(source: DType, target: DType) -> bool:
    categories = _get_category(source), _get_category(target)
    if categories == ("integer", "float"):  # `np.can_cast` would accept int64 to float64.
        return source.itemsize * 8 <= ml_dtypes.finfo(target).nmant + 1
    if categories == ("float", "float"):
        return source.itemsize < target.itemsize
    return None not in categories and (source == np.bool_ or np.can_cast(source, target))
