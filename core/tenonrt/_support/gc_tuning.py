"""Tunes Python's garbage collector for model graphs. It counts objects, so it does not see how large weights are."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tenonrt._support.platform import register_fork_hooks, trim_heap

if TYPE_CHECKING:
    import onnx_ir as ir

_DISABLED_THRESHOLD = 1 << 30
_MIN_YOUNG_THRESHOLD = 20_000
_MIN_GARBAGE_BYTES = 16 << 20
_BYTES_PER_NODE = 4096
_BYTES_PER_LIST_ELEMENT = 32

_saved_thresholds: list[int] = []
_garbage_bytes = 0


@contextmanager
def suspend_full_collections() -> Iterator[None]:
    """Avoids traversals of the whole heap while a graph is built.

    The thresholds are process-wide, so they are restored as soon as any load ends, and in a forked child.
    """
    young, middle, old = gc.get_threshold()
    if old != _DISABLED_THRESHOLD:
        _saved_thresholds[:] = young, middle, old
        if young:  # A threshold of 0 turns collection off.
            young = max(young, _MIN_YOUNG_THRESHOLD)
        gc.set_threshold(young, middle, _DISABLED_THRESHOLD)
    try:
        yield
    finally:
        _restore_thresholds()


@contextmanager
def skip_young_collections() -> Iterator[None]:
    """For a large import, whose objects all survive: moves them to the oldest generation without traversing them.

    It does nothing if the application has disabled the collector, or has frozen objects, which it would unfreeze.
    """
    if not gc.isenabled() or gc.get_freeze_count():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def _restore_thresholds() -> None:
    if gc.get_threshold()[2] == _DISABLED_THRESHOLD and _saved_thresholds:
        gc.set_threshold(*_saved_thresholds)


def should_collect(discarded_model: ir.Model) -> bool:
    """Adds `discarded_model` to the estimate of garbage, and returns whether a full collection is now worth its cost.

    A graph has reference cycles, so only a full collection frees its weights.
    """
    global _garbage_bytes
    _garbage_bytes += sum(map(_estimate_bytes, discarded_model.graphs()))
    return _garbage_bytes >= _MIN_GARBAGE_BYTES and gc.isenabled()


def collect_garbage() -> None:
    global _garbage_bytes
    _garbage_bytes = 0
    gc.collect()
    trim_heap()


def _estimate_bytes(graph: ir.Graph) -> int:
    attribute_values = [attribute.value for node in graph for attribute in node.attributes.values()]
    constants = [*(value.const_value for value in graph.initializers.values()), *attribute_values]
    list_element_count = sum(len(value) for value in attribute_values if isinstance(value, list | tuple))
    tensor_bytes = sum(getattr(constant, "nbytes", 0) for constant in constants)
    return tensor_bytes + _BYTES_PER_LIST_ELEMENT * list_element_count + _BYTES_PER_NODE * len(graph)


register_fork_hooks(after_in_child=_restore_thresholds)
