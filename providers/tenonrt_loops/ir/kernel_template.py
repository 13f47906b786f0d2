"""A kernel without its buffers and runtime checks, so that equal layers share the result of a transformation.

A memoized transformation takes a `KernelTemplate`, and works on an instance with placeholder bindings. It never sees a
weight, so its result cannot depend on a weight's values, and its cache keeps no weight alive.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np

from tenonrt.dims import Dim, Symbol
from tenonrt.plugin import DType
from tenonrt_loops.ir.loop_ir import Buffer, Kernel, Literal, RuntimeCheck, Value

TEMPLATE_CACHE_SIZE = 1024

type Binding = Buffer | RuntimeCheck

_BINDING_FIELDS = ("buffer", "check")
_PLACEHOLDER_WEIGHT: Any = object()


class _BufferType(NamedTuple):
    dtype: DType
    size: Dim
    is_weight: bool


type _ValueRecord = tuple[type, bytes, tuple[int, ...], tuple[Any, ...], tuple[tuple[str, int], ...]]
"""Its class, a literal's bits (as 0.0 == -0.0), its operands' indices, its other fields and its bindings' indices."""


@dataclass(frozen=True)
class KernelTemplate:
    """Equal for kernels that differ only in their bindings, their source nodes and their enclosing loop."""

    loops: tuple[Symbol, ...]
    offset: Dim
    values: tuple[_ValueRecord, ...]
    """In postorder."""
    binding_types: tuple[_BufferType | None, ...]
    """None for a runtime check. The first is the buffer that the kernel writes."""

    def instantiate(self, bindings: Sequence[Binding], original: Kernel | None = None) -> Kernel:
        """Returns a kernel of new values, with the source nodes and the enclosing loop of `original`."""
        values: list[Value] = []
        for value_class, _, operand_indices, fields, binding_indices in self.values:
            value: Value = object.__new__(value_class)
            attributes = value.__dict__
            attributes.update(zip(_get_field_names(value_class)[0], fields))
            attributes["operands"] = tuple([values[index] for index in operand_indices])
            for name, index in binding_indices:
                attributes[name] = None if index < 0 else bindings[index]
            values.append(value)
        kernel = Kernel(self.loops, cast(Buffer, bindings[0]), self.offset, values[-1])
        if original:
            kernel.source_nodes = original.source_nodes
            kernel.enclosing_loop = original.enclosing_loop
        return kernel

    def create_placeholders(self) -> list[Binding]:
        """Returns bindings that have only the properties in `binding_types`."""
        return [
            RuntimeCheck("", "")
            if buffer is None
            else Buffer(buffer.dtype, buffer.size, _PLACEHOLDER_WEIGHT if buffer.is_weight else None)
            for buffer in self.binding_types
        ]


def abstract_kernel(kernel: Kernel, known_bindings: Sequence[Binding] = ()) -> tuple[KernelTemplate, list[Binding]]:
    """Returns the template of `kernel`, and the bindings with which `instantiate` returns an equal kernel.

    They start with `known_bindings`, of which the first must be `kernel.buffer`.
    """
    binding_indices = {binding: index for index, binding in enumerate(known_bindings or [kernel.buffer])}
    assert binding_indices[kernel.buffer] == 0
    value_indices: dict[Value, int] = {}
    records: list[_ValueRecord] = []

    def record_value(value: Value) -> int:
        operands = [value_indices[x] if x in value_indices else record_value(x) for x in value.operands]
        attributes = value.__dict__
        value_class: type = value.__class__
        field_names, binding_names = _get_field_names(value_class)
        bindings = []
        for name in binding_names:
            binding = attributes[name]
            bindings.append(
                (name, -1 if binding is None else binding_indices.setdefault(binding, len(binding_indices)))
            )
        bits = np.asarray(value.value).tobytes() if isinstance(value, Literal) else b""
        fields = tuple([attributes[name] for name in field_names])
        value_indices[value] = len(records)
        records.append((value_class, bits, tuple(operands), fields, tuple(bindings)))
        return value_indices[value]

    record_value(kernel.value)
    binding_types = [
        _BufferType(binding.dtype, binding.size, binding.weight is not None) if isinstance(binding, Buffer) else None
        for binding in binding_indices
    ]
    return KernelTemplate(kernel.loops, kernel.offset, tuple(records), tuple(binding_types)), list(binding_indices)


def abstract_result(kernel: Kernel, placeholders: Sequence[Binding]) -> KernelTemplate:
    """Returns the template of a transformation's result, to instantiate with the bindings of its argument."""
    template, bindings = abstract_kernel(kernel, placeholders)
    assert len(bindings) == len(placeholders), "a memoized transformation must not create a buffer or a runtime check"
    return template


@cache
def _get_field_names(value_class: type[Value]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the fields that hold plain data, and those that hold a binding."""
    names = [name for name in value_class.__dataclass_fields__ if name != "operands"]
    binding_names = tuple(name for name in names if name in _BINDING_FIELDS)
    return tuple(name for name in names if name not in binding_names), binding_names
