"""Applies a session's dim and initializer overrides to its model, and a model's `ort_config` to the options."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt._config.settings import SessionSettings
from tenonrt._graph.traversal import get_model_graphs
from tenonrt._memory.weights import Weight
from tenonrt._shapes.types import type_name
from tenonrt.errors import InvalidArgument

_MODEL_SETTABLE_OPTIONS = (
    "intra_op_num_threads",
    "inter_op_num_threads",
    "execution_mode",
    "graph_optimization_level",
    "enable_profiling",
)


def apply_dim_overrides(graph: ir.Graph, options: SessionSettings) -> None:
    for value in graph.inputs:
        if value.shape is not None:
            denotations = [value.shape.get_denotation(axis) for axis in range(len(value.shape))]
            sizes = [
                _override_dim(value, axis, dim, denotations[axis], options) for axis, dim in enumerate(value.shape)
            ]
            value.shape = ir.Shape(sizes, denotations)


def _override_dim(value: ir.Value, axis: int, dim: Any, denotation: str | None, options: SessionSettings) -> Any:
    name = getattr(dim, "value", None)
    requested = [
        dim if isinstance(dim, int) and dim >= 0 else None,
        options.sizes_by_name.get(name) if name else None,
        options.sizes_by_denotation.get(denotation.lower()) if denotation else None,
    ]
    sizes = set(requested) - {None}
    if len(sizes) > 1:
        first, second = (size for size in requested if size is not None)
        raise InvalidArgument(
            f"Axis {axis} of the input {value.name!r} has size {first}, so its denotation {denotation!r} cannot be "
            f"overridden with {second}."
        )
    return sizes.pop() if sizes else dim


def replace_initializers(model: ir.Model, arrays: Mapping[str, NDArray[Any]]) -> set[str]:
    """Replaces the outermost initializer of each name in `arrays`. Returns the names that match none."""
    unmatched = dict(arrays)
    for graph in get_model_graphs(model) if arrays else ():
        for name in unmatched.keys() & graph.initializers.keys():
            value = graph.initializers[name]
            array = unmatched.pop(name)
            assert value.const_value is not None
            array = array.astype(object) if array.dtype.kind == "U" else array
            dtype = value.const_value.dtype.numpy()
            shape = value.const_value.shape.numpy()
            if (dtype, shape) != (array.dtype, array.shape):
                raise InvalidArgument(
                    f"The initializer {name!r} is {type_name(dtype)}{list(shape)} in the model, "
                    f"but the one added to the options is {type_name(array.dtype)}{list(array.shape)}."
                )
            value.const_value = Weight(array, name, borrowed=True)
    return set(unmatched)


def apply_model_config[Options: SessionSettings](model: ir.Model, options: Options) -> Options:
    """Returns a copy of `options` with the model's `ort_config`, which cannot name a file or run code."""
    options = copy.copy(options)
    try:
        config = json.loads(model.metadata_props.get("ort_config", "{}"))
        overrides = config.get("session_options", {}) if isinstance(config, dict) else None
        if not isinstance(overrides, dict):
            raise ValueError("it and its session_options must be JSON objects")
        for name in overrides.keys() & _MODEL_SETTABLE_OPTIONS:
            setattr(options, name, overrides[name])
    except (ValueError, RecursionError, InvalidArgument) as error:
        raise InvalidArgument(f"The model's metadata 'ort_config' cannot be used: {error}") from None
    return options
