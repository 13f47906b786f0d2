"""The arity and the type constraints of an operator."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tenonrt._shapes.containers import ValueType, spell
from tenonrt._shapes.guards import require_equal
from tenonrt._shapes.types import TensorType
from tenonrt.errors import InvalidArgument

ANY_COUNT = 1 << 31


class TypeMismatch(InvalidArgument):
    """An input's type is wrong for every shape, so the node is invalid even if it never runs."""


class FormalParameter(NamedTuple):
    """A formal input or output."""

    name: str
    optional: bool = False
    type_variable: str | None = None
    allowed_types: Collection[str] = ()
    """Type names in ONNX's notation. If it is empty, any type is allowed."""
    scalar: bool = False

    def check_type(self, role: str, value_type: ValueType | None, type_bindings: dict[str, str]) -> None:
        """Checks `value_type`, and binds the type variable in `type_bindings` unless an earlier value has."""
        actual = spell(value_type)
        if "?" in actual:
            return
        description = f"its {role} {self.name!r}"
        allowed = self.allowed_types
        if allowed and actual not in allowed and f"optional({actual})" not in allowed:
            raise TypeMismatch(f"{description} is {actual}, but must be one of {', '.join(sorted(allowed))}")
        if self.type_variable:
            expected = type_bindings.setdefault(self.type_variable, actual)
            if actual != expected:
                raise TypeMismatch(f"{description} is {actual}, but must match the earlier {expected}")
        if self.scalar and isinstance(value_type, TensorType):
            require_equal(value_type.size, 1, f"the element count of {description} and 1")


class NodeSignature:
    """The base of `Schema`, which comes from onnx, and `Declaration`, which comes from Python annotations."""

    inputs: Sequence[FormalParameter]
    variadic_count: int
    """The number of trailing inputs that repeat as a group."""
    input_counts: range
    output_counts: range

    def iterate_formal_inputs(self) -> Iterator[FormalParameter]:
        variadic_inputs = self.inputs[len(self.inputs) - self.variadic_count :]
        return itertools.chain(self.inputs, itertools.cycle(variadic_inputs))

    def check_arity(self, inputs: Sequence[object], output_count: int) -> None:
        if len(inputs) not in self.input_counts:
            bound = _describe_violated_bound(len(inputs), self.input_counts)
            raise InvalidArgument(f"it has {len(inputs)} inputs, but takes {bound}")
        if output_count not in self.output_counts:
            bound = _describe_violated_bound(output_count, self.output_counts)
            raise InvalidArgument(f"it has {output_count} outputs, but gives {bound}")
        if None in inputs:
            for parameter, value in zip(self.iterate_formal_inputs(), inputs):
                if value is None and not parameter.optional:
                    raise InvalidArgument(f"its input {parameter.name!r} is required")

    def check_types(self, types: Sequence[ValueType | None]) -> dict[str, str]:
        """Checks the input `types`, and returns the type name that each type variable is bound to."""
        type_bindings: dict[str, str] = {}
        for parameter, value_type in zip(self.iterate_formal_inputs(), types):
            parameter.check_type("input", value_type, type_bindings)
        return type_bindings


def _describe_violated_bound(count: int, allowed: range) -> str:
    return f"at least {allowed.start}" if count < allowed.start else f"at most {allowed[-1]}"
