"""Graph queries for passes. docs/writing-passes.md describes each."""

from tenonrt._graph.matching import (
    RESHAPES,
    constant_of,
    dtype_of,
    integers_of,
    is_private,
    operand,
    permutation,
    producer,
)
from tenonrt._graph.scope import is_constant

__all__ = [
    "RESHAPES",
    "constant_of",
    "dtype_of",
    "integers_of",
    "is_constant",
    "is_private",
    "operand",
    "permutation",
    "producer",
]
