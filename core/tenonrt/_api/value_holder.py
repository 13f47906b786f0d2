"""The base class of `OrtValue`, by which a run recognizes one without importing its factories."""

from typing import Any


class ValueHolder:
    __slots__ = ("value",)
    value: Any
    """An array, a `DeviceTensor`, a `SparseTensor`, a list, a dict, or None."""
