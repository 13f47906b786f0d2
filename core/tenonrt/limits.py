"""The size limits on a model, for plugins. docs/limits.md says what happens past each."""

from tenonrt._shapes.limits import (
    MAX_ELEMENTS,
    MAX_FOLDED_BYTES,
    MAX_KNOWN_TEXT,
    MAX_LOOP_NESTING,
    MAX_NESTING,
    MAX_NODES,
    MAX_RANK,
    MAX_SIZE_FACTORS,
    MAX_SIZE_NESTING,
    MAX_STACK_BYTES,
    MAX_TYPE_NESTING,
    check_shape_limits,
    count_characters,
    exceeds_complexity_limit,
    exceeds_static_value_limits,
    require_addressable,
)

__all__ = [
    "MAX_ELEMENTS",
    "MAX_FOLDED_BYTES",
    "MAX_KNOWN_TEXT",
    "MAX_LOOP_NESTING",
    "MAX_NESTING",
    "MAX_NODES",
    "MAX_RANK",
    "MAX_SIZE_FACTORS",
    "MAX_SIZE_NESTING",
    "MAX_STACK_BYTES",
    "MAX_TYPE_NESTING",
    "check_shape_limits",
    "count_characters",
    "exceeds_complexity_limit",
    "exceeds_static_value_limits",
    "require_addressable",
]
