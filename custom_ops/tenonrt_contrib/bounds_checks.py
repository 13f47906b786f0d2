"""Runtime range checks on lengths and positions, with errors that name the model's inputs.

No standard operator can report such an error.
"""

import numpy as np
from onnx_ir import Value

from tenonrt.plugin import Array, Builder, Dim, Namespace, like_input
from tenonrt_contrib.schema import INTERNAL_DOMAIN, internal_operator


def check_bounds(xp: Namespace, x: Array, limit: Dim, description: str) -> Array:
    """Returns `x` as int64. The run fails unless every element is in [0, `limit`]."""
    escaped = description.replace("{", "{{").replace("}", "}}")
    return xp.check_range(xp.cast(x, np.int64), limit, escaped + " is {0}, but must lie between 0 and {1}")


@internal_operator("Bounded", shape=like_input)
def bounded(xp: Namespace, x: Array, reference: Array, *, axis: int, slack: int, what: str) -> Array:
    """Checks `x` against the limit `reference.shape[axis] + slack`. `what` describes `x` in the error."""
    return check_bounds(xp, x, reference.shape[axis] + slack, what)


def check_index(op: Builder, x: Value, reference: Value, axis: int, description: str) -> Value:
    """Returns the int64 value `x`, checked at run time to be in [0, `reference.shape[axis]`)."""
    return op.Bounded(x, reference, domain=INTERNAL_DOMAIN, axis=axis, slack=-1, what=description)


def check_length(op: Builder, x: Value, reference: Value, axis: int, description: str) -> Value:
    """Returns the int64 value `x`, checked at run time to be in [0, `reference.shape[axis]`]."""
    return op.Bounded(x, reference, domain=INTERNAL_DOMAIN, axis=axis, slack=0, what=description)


@internal_operator("Asserted", shape=like_input)
def asserted(xp: Namespace, x: Array, condition: Array, *, message: str) -> Array:
    violation_count = xp.reshape(xp.sum(xp.cast(~condition, np.int64), list(range(condition.ndim))), [])
    return x + xp.cast(xp.check_range(violation_count, 0, message), x.dtype)


def check_condition(op: Builder, x: Value, condition: Value, message: str) -> Value:
    """Returns the integer value `x`. The run fails with `message` unless every element of `condition` is true."""
    return op.Asserted(x, condition, domain=INTERNAL_DOMAIN, message=message)
