"""Validates what an operator's function and shape rule return. Consumers trust the types, generated code above all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tenonrt._ops.declarations import Declaration
from tenonrt._ops.namespace import Array, Namespace
from tenonrt._ops.numpy_namespace import NUMPY
from tenonrt._ops.type_constraints import FormalParameter, TypeMismatch
from tenonrt._ops.type_namespace import Outline
from tenonrt._shapes.containers import OptionalType, ValueType, spell, type_of
from tenonrt._shapes.ir_types import from_ir
from tenonrt._shapes.symbolic import Dim, Expr, Symbol, substitute
from tenonrt._shapes.types import DType, TensorType, is_low_precision_float, type_name
from tenonrt.errors import Fail


def to_output_list(returned: Any, result_types: Sequence[ValueType | None]) -> Sequence[Any]:
    """Returns one value for each output. A returned list is one sequence, unless the first result type is a tensor."""
    multiple_output_classes = (list, tuple) if result_types and isinstance(result_types[0], TensorType) else tuple
    outputs = returned if isinstance(returned, multiple_output_classes) else [returned]
    if len(outputs) < len(result_types):
        raise Fail(f"its function returned {len(outputs)} outputs, but the node has {len(result_types)}")
    return outputs[: len(result_types)]


def validate_rule_results(result_types: Sequence[Any]) -> None:
    for result_type in result_types:
        if not isinstance(result_type, ValueType | None):
            class_name = type(result_type).__name__
            raise Fail(f"its shape rule returned {class_name}, but must return a TensorType for each output")
        if isinstance(result_type, TensorType) and not all(map(_is_valid_dim, result_type.shape)):
            raise Fail(
                f"its shape rule returned {result_type}, but a dim must be an int >= 0, symbolic or unknown_dim()"
            )


def _is_valid_dim(dim: object) -> bool:
    return isinstance(dim, Expr) or (type(dim) is int and dim >= 0)


def validate_rule_consistency(operands: Iterable[tuple[Any, Any]], results: Iterable[tuple[Any, Any]]) -> None:
    """Checks that a shape rule agrees on symbolic and concrete dims. Each pair is a planned type and an actual type."""
    sizes = {}
    for planned, actual in operands:
        if isinstance(planned, TensorType) and isinstance(actual, TensorType):
            sizes.update({dim: size for dim, size in zip(planned.shape, actual.shape) if isinstance(dim, Symbol)})
    for planned, actual in results:
        if isinstance(planned, TensorType) and isinstance(actual, TensorType):
            expected_shape = [substitute(dim, sizes) for dim in planned.shape]
            if actual.dtype != planned.dtype or not _are_compatible(actual.shape, expected_shape):
                raise Fail(f"its shape rule returned {actual} now, but {planned} when the run was planned")


def find_low_precision_dtype(inputs: Sequence[Any]) -> DType | None:
    """Returns the dtype of the first float input, if it has fewer than 32 bits."""
    dtype = next((x.dtype for x in inputs if hasattr(x, "dtype") and "float" in x.dtype.name), None)
    return dtype if dtype is not None and is_low_precision_float(dtype) else None


def conform_declared_outputs(
    xp: Namespace,
    outputs: Sequence[Any],
    result_types: Sequence[ValueType | None],
    declaration: Declaration | None,
    inputs: Sequence[Any],
    low_precision_dtype: DType | None,
) -> list[Array]:
    """Conforms `outputs` to `result_types` and to the return annotation.

    A float32 output is rounded to `low_precision_dtype` where neither of those forbids it.
    """
    if declaration and declaration.outputs:
        parameters = declaration.outputs
        type_bindings = declaration.check_types([*map(_get_type, inputs)])
    else:
        parameters = [FormalParameter("")] * len(outputs)
        type_bindings = {}
    conformed = []
    for output, result_type, parameter in zip(outputs, result_types, parameters):
        may_round = low_precision_dtype is not None and (
            not parameter.allowed_types or type_name(low_precision_dtype) in parameter.allowed_types
        )
        conformed.append(conform_output(xp, output, result_type, low_precision_dtype if may_round else None))
        try:
            parameter._replace(scalar=False).check_type("result", _get_type(conformed[-1]), type_bindings)
        except TypeMismatch as error:
            raise Fail(str(error)) from None
    return conformed


def _get_type(value: Any) -> ValueType:
    """Unlike `type_of`, this accepts any namespace's array, and records no static value."""
    return TensorType(value.dtype, value.shape) if hasattr(value, "dtype") else type_of(value)


def conform_output(
    xp: Namespace, output: Any, result_type: ValueType | None, low_precision_dtype: DType | None = None
) -> Array:
    """Validates `output` against `result_type`, and converts it to the runtime's representation.

    A float32 output is rounded if `result_type`, or else `low_precision_dtype`, is a low-precision float.
    """
    if isinstance(output, list) and not isinstance(result_type, TensorType):
        return [conform_output(xp, element, None) for element in output]
    if isinstance(output, dict) and not isinstance(result_type, TensorType):
        return output
    if output is None and isinstance(result_type, OptionalType):
        return output
    if isinstance(output, np.ndarray | np.generic):
        output = to_host_tensor(np.asarray(output))
    elif not isinstance(output, Outline) and (xp is NUMPY or not hasattr(output, "dtype")):
        raise Fail(f"its function returned {type(output).__name__}, but must return an array")
    expected_dtype = result_type.dtype if isinstance(result_type, TensorType) else low_precision_dtype
    if expected_dtype is not None and output.dtype == np.float32 and is_low_precision_float(expected_dtype):
        return xp.cast(output, expected_dtype)
    if not isinstance(result_type, OptionalType | None) and spell(result_type) != type_name(output.dtype):
        raise Fail(f"its function returned {type_name(output.dtype)}, but its shape rule returned {spell(result_type)}")
    return xp.cast(output, output.dtype)


def conform_standard_outputs(xp: Namespace, returned: Any, result_types: Sequence[ValueType | None]) -> list[Array]:
    """Casts each tensor to its result type, which the specification fixes for a standard operator."""
    return [
        xp.cast(output, result_type.dtype) if isinstance(result_type, TensorType) else output
        for output, result_type in zip(to_output_list(returned, result_types), result_types)
    ]


def validate_output_shape(output: Any, result_type: ValueType | None) -> None:
    """Symbolic dims are left to the plan, which knows their values."""
    if not isinstance(result_type, TensorType) or output.shape == result_type.shape:
        return
    if not _are_compatible(output.shape, result_type.shape):
        raise Fail(f"its function returned shape {list(output.shape)}, but its shape rule returned {result_type}")


def _are_compatible(actual_shape: Sequence[Dim], expected_shape: Sequence[Dim]) -> bool:
    """Whether the shapes have one rank, and agree wherever both dims are constant."""
    return len(actual_shape) == len(expected_shape) and all(
        isinstance(actual, Expr) or isinstance(expected, Expr) or actual == expected
        for actual, expected in zip(actual_shape, expected_shape)
    )


def validate_graph_output_dtype(output: Any, value: ir.Value) -> None:
    """If no shape rule types the graph output `value`, callers rely on the dtype that the model declares."""
    declared = from_ir(value.type) if value.is_graph_output() else None
    if not isinstance(declared, np.dtype):
        return
    actual = spell(_get_type(output))
    if actual != type_name(declared):
        raise Fail(f"its function returned {actual}, but the model declares {value.name!r} as {type_name(declared)}")


def make_read_only(value: Any) -> Any:
    """Returns a read-only view of an input, which may be a weight or the caller's array."""
    if isinstance(value, list):
        return [*map(make_read_only, value)]
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def to_host_tensor(array: Any) -> Any:
    """Converts NumPy's string dtypes to object, and rejects a dtype or an element that ONNX cannot represent."""
    if array.dtype.kind in "UT":
        array = array.astype(object)
    if not type_name(array.dtype).startswith("tensor") or array.dtype.kind == "S":
        raise Fail(f"its function returned the dtype {array.dtype}, which ONNX does not have")
    if array.dtype == object:
        invalid_classes = set(map(type, array.flat)) - {str, np.str_}
        if invalid_classes:
            class_name = invalid_classes.pop().__name__
            raise Fail(f"its function returned an array of {class_name} objects, but those must be str")
    return array
