"""Casts operands that must share a dtype, but do not, to a common one.

The dtype follows PyTorch's promotion: floats win over integers and those over bools, the widest wins within a category,
and a constant yields to a tensor of its category. Requires that the operator allows that dtype, and that integer
constants fit it.
"""

import functools
from collections.abc import Iterable

import numpy as np
from onnx_ir import DataType

from tenonrt.editing import add_constant, add_node, redeclare_dtypes, release
from tenonrt.matching import constant_of, dtype_of, is_constant
from tenonrt.plugin import Node, Rewrite
from tenonrt_passes.constant_folding import fold_constants
from tenonrt_passes.type_constraints import get_type_variables

_INTEGERS = (
    DataType.INT8,
    DataType.INT16,
    DataType.INT32,
    DataType.INT64,
    DataType.UINT8,
    DataType.UINT16,
    DataType.UINT32,
    DataType.UINT64,
)
_CATEGORIES = (
    {DataType.BOOL: 0}
    | dict.fromkeys(_INTEGERS, 1)
    | dict.fromkeys((DataType.FLOAT16, DataType.BFLOAT16, DataType.FLOAT, DataType.DOUBLE), 2)
)


def unify_operand_types(rewrite: Rewrite) -> bool:
    for node in rewrite.walk():
        for variable in get_type_variables(node):
            values = [node.source.inputs[index] for index in variable.input_indices]
            if len({dtype_of(rewrite, value) for value in values} - {None}) > 1:
                target = _choose_target_dtype(rewrite, node, variable.input_indices)
                if target is not None and variable.allows(target):
                    _cast_operands(rewrite, node, variable.input_indices, target)
        if rewrite.notes:
            redeclare_dtypes(rewrite, node.source)
    return bool(rewrite.notes)


def promote_dtypes(dtypes: Iterable[DataType | None]) -> DataType | None:
    """The widest dtype of the highest category, or None if no dtype of that category holds all the others in it."""
    distinct = set(dtypes)
    if not distinct or not distinct <= _CATEGORIES.keys():
        return None
    category = max(_CATEGORIES[dtype] for dtype in distinct if dtype is not None)
    candidates = [dtype for dtype in _CATEGORIES if dtype in distinct and _CATEGORIES[dtype] == category]
    if candidates[:2] == [DataType.FLOAT16, DataType.BFLOAT16]:
        candidates[:2] = [DataType.FLOAT]
    widest = DataType.from_numpy(functools.reduce(np.promote_types, [dtype.numpy() for dtype in candidates]))
    return widest if _CATEGORIES[widest] == category else None


def _choose_target_dtype(rewrite: Rewrite, node: Node, indices: list[int]) -> DataType | None:
    for index in indices:
        value = node.source.inputs[index]
        source = None if value is None else value.producer()
        if source is not None and (source.domain, source.op_type) == ("", "Constant"):
            fold_constants(rewrite, rewrite.node(source))
    values = [node.source.inputs[index] for index in indices]
    widest = promote_dtypes(dtype_of(rewrite, value) for value in values)
    preferred = promote_dtypes(dtype_of(rewrite, value) for value in values if not is_constant(value))
    if widest is None or preferred is None or _CATEGORIES[preferred] < _CATEGORIES[widest]:
        return widest
    arrays = [array for array in map(constant_of, values) if array is not None]
    constants_fit = preferred not in _INTEGERS or all(np.array_equal(x, x.astype(preferred.numpy())) for x in arrays)
    return preferred if constants_fit else widest


def _cast_operands(rewrite: Rewrite, node: Node, indices: list[int], target: DataType) -> None:
    source = node.source
    for index in indices:
        value = source.inputs[index]
        if value is None or dtype_of(rewrite, value) == target:
            continue
        rewrite.notes.append(f"cast {value.name!r} to {target.name.lower()} for {node}")
        array = constant_of(value)
        if array is None:
            converted = add_node(rewrite, source, "Cast", [value], to=target)
        else:
            with np.errstate(over="ignore"):
                array = array.astype(target.numpy())
            converted = add_constant(rewrite, source.graph, array, value.name or "")
        source.replace_input_with(index, converted)
        release(rewrite, [value])
