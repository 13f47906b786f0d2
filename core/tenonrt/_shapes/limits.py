"""Size limits on a model. Each is far above what real models need; docs/limits.md says what happens past it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from tenonrt._shapes.guards import assume_at_least
from tenonrt._shapes.symbolic import Dim, Expr, get_symbols, get_unbacked_symbols, product, total
from tenonrt.errors import InvalidArgument, Unknown

MAX_NODES = 1_000_000
"""Includes the nodes of subgraphs, and counts each function call as the function's body."""
MAX_NESTING = 30
"""The depth of subgraphs and function calls together. Protobuf's own recursion limit is little higher."""
MAX_LOOP_NESTING = 8
"""Each loop infers its body until the types reach a fixed point, so the work is exponential in the depth."""
MAX_TYPE_NESTING = 8
MAX_RANK = 32
MAX_ELEMENTS = 1 << 48
"""Generated code computes offsets in int64, also in tensors that are never materialized."""
MAX_FOLDED_BYTES = 1 << 30
"""The bytes that constant folding, or the conversion of sparse tensors to dense, may add to a model."""
MAX_KNOWN_TEXT = 1 << 16
"""The characters in a string tensor whose value shape inference propagates."""
MAX_STACK_BYTES = 1 << 20
"""One kernel's stack scratch. Generators stay well below it, and this stops one that does not."""
MAX_SIZE_FACTORS = 1024
"""The factors in a symbolic dim. A dim with more is treated as data-dependent."""
MAX_SIZE_NESTING = 24
"""The depth of divisions, minima and maxima in a symbolic dim. A deeper dim is treated as data-dependent."""


def check_shape_limits(shape: Sequence[Dim]) -> None:
    """Dims of 0 are skipped, since the other axes of an empty tensor still have strides and loops."""
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"a tensor would have {len(shape)} axes, but the limit is {MAX_RANK}")
    element_count = 1
    for dim in shape:
        if type(dim) is int and dim:
            element_count *= dim
    if element_count > MAX_ELEMENTS:
        raise InvalidArgument(f"a tensor of shape {list(shape)} is too large: the limit is 2**48 elements")


def require_addressable(shapes: Iterable[Sequence[Dim]]) -> set[Dim]:
    """Requires that no offset in tensors of `shapes` overflows. One guard on the sum of their sizes covers all.

    Returns the sizes that have unbacked symbols, which the caller must check in each run.
    """
    element_counts = {product(dim for dim in shape if dim != 0) for shape in shapes}
    symbols = get_symbols(*element_counts)  # A product that is 0 at run time does not bound its other factors.
    sizes = element_counts | symbols
    unbacked_sizes = set(filter(get_unbacked_symbols, sizes))
    with suppress(Unknown):
        if not assume_at_least(MAX_ELEMENTS, total(sizes - unbacked_sizes)):
            raise InvalidArgument("The tensors of this run are too large: the limit is 2**48 elements.")
    return unbacked_sizes


def exceeds_complexity_limit(dim: Dim) -> bool:
    """Without this limit, a few nodes that square a dim or use it twice would build an exponentially long one."""
    if not isinstance(dim, Expr):
        return False
    factor_count, depth = dim.complexity
    return factor_count > MAX_SIZE_FACTORS or depth > MAX_SIZE_NESTING


def exceeds_static_value_limits(value: NDArray[Any]) -> bool:
    """Whether shape inference should not propagate `value`. Strings and expressions can double at each node."""
    if not value.dtype.hasobject:
        return False
    return any(map(exceeds_complexity_limit, value.flat)) or count_characters(value) > MAX_KNOWN_TEXT


def count_characters(array: NDArray[Any]) -> int:
    if not array.dtype.hasobject:
        return 0
    return sum(len(element) for element in array.flat if isinstance(element, str))
