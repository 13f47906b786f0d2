"""Makes a model's input dims static or dynamic, and redeclares all shapes that follow from them.

Requires that the model is valid with the new dims. A dim that an exporter wrote into a constant does not change.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from numbers import Integral

import onnx_ir as ir

from tenonrt.plugin import InvalidArgument, Rewrite, axis_index
from tenonrt_passes.on_demand.shape_annotation import reannotate_shapes

DeclaredShape = list[int | str | None]


def fix_dims(
    rewrite: Rewrite, *, dims: Mapping[str, int] | None = None, shapes: Mapping[str, Sequence[int]] | None = None
) -> bool:
    """`dims` maps dim names to sizes, and `shapes` maps input names to static shapes."""
    shapes = shapes or {}
    declared = _get_input_shapes(rewrite, shapes)
    sizes = dict(dims or {})
    dim_names = {dim for shape in declared.values() for dim in shape or () if isinstance(dim, str)}
    unknown_names = sorted(sizes.keys() - dim_names)
    if unknown_names:
        raise InvalidArgument(f"no input has a dim named {unknown_names[0]!r}. The names are {sorted(dim_names)}.")
    for size in chain(sizes.values(), *shapes.values()):
        if not isinstance(size, Integral) or size < 0:
            raise InvalidArgument(f"a dim must be a non-negative integer, not {size!r}.")
    for name, shape in shapes.items():
        _bind_dims(name, declared[name], shape, sizes)
        declared[name] = list(shape)
    for shape_to_fix in declared.values():
        if shape_to_fix is not None:
            shape_to_fix[:] = [sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in shape_to_fix]
    return _set_input_shapes(rewrite, declared)


def _bind_dims(name: str, declared: DeclaredShape | None, shape: Sequence[int], sizes: dict[str, int]) -> None:
    """Validates `shape` for the input `name`, and adds to `sizes` the size that it implies for each named dim."""
    if declared is None:
        return
    expected = [sizes.setdefault(dim, size) if isinstance(dim, str) else dim for dim, size in zip(declared, shape)]
    if len(declared) != len(shape) or any(dim not in (size, None) for dim, size in zip(expected, shape)):
        raise InvalidArgument(f"the input {name!r} of shape {declared} cannot be {list(shape)} where dims are {sizes}.")


def make_dims_dynamic(rewrite: Rewrite, *, axes: Mapping[str, Mapping[int, str]]) -> bool:
    """`axes` names the dims to make dynamic, by input and axis, as in `{"x": {0: "batch"}}`."""
    declared = _get_input_shapes(rewrite, axes)
    for name, names in axes.items():
        shape = declared[name]
        if shape is None:
            raise InvalidArgument(f"the input {name!r} has an unknown rank, so all its dims are already dynamic.")
        for axis, dim in names.items():
            if not (dim and isinstance(dim, str)):
                raise InvalidArgument(f"axis {axis} of {name!r} needs a name, not {dim!r}.")
            shape[axis_index(axis, len(shape))] = dim
    return _set_input_shapes(rewrite, declared)


def _get_input_shapes(rewrite: Rewrite, requested: Mapping[str, object]) -> dict[str, DeclaredShape | None]:
    declared = {value.name or "": _get_declared_shape(value) for value in _get_required_inputs(rewrite)}
    missing = sorted(requested.keys() - declared.keys())
    if missing:
        raise InvalidArgument(f"the model has no input {missing[0]!r}. Its inputs are {list(declared)}.")
    return declared


def _get_required_inputs(rewrite: Rewrite) -> list[ir.Value]:
    return [value for value in rewrite.model.graph.inputs if not value.is_initializer()]


def _get_declared_shape(value: ir.Value) -> DeclaredShape | None:
    if value.shape is None:
        return None
    dims: DeclaredShape = [dim.value if isinstance(dim, ir.SymbolicDim) else dim for dim in value.shape]
    return [None if dim in (-1, "?", "") else dim for dim in dims]


def _set_input_shapes(rewrite: Rewrite, shapes: Mapping[str, DeclaredShape | None]) -> bool:
    for value in _get_required_inputs(rewrite):
        shape = shapes[value.name or ""]
        if shape is not None and shape != _get_declared_shape(value):
            value.shape = ir.Shape(shape)
            rewrite.notes.append(f"gave the input {value.name!r} the shape {value.shape}")
    if not rewrite.notes:
        return False
    rewrite.invalidate_types()
    _ = rewrite.typed_graph  # Raises if a node is invalid with the new dims.
    reannotate_shapes(rewrite)
    return True
