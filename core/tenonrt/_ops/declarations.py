"""The signature of an operator that has no onnx schema, derived from the annotations of its Python functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeAliasType, Union, get_args, get_origin

import numpy as np
import onnx_ir as ir

from tenonrt._ops.subgraph import Subgraph
from tenonrt._ops.type_constraints import ANY_COUNT, FormalParameter, NodeSignature
from tenonrt._shapes.types import type_name
from tenonrt.errors import InvalidArgument

_INJECTED_PARAMETERS = ("prepared", "results", "output_count", "node")
_MISMATCH = object()


class Formal(NamedTuple):
    """A type constraint on an input or an output: `Annotated[Array, Formal("float32 float16", "T")]`."""

    dtypes: str = ""
    """The allowed dtypes, separated by spaces: NumPy's names, or "string". If it is empty, any dtype is allowed."""
    variable: str = ""
    """A type variable. Values that share one must have the same dtype."""
    optional: bool = False
    scalar: bool = False
    """Whether the value must have exactly one element."""


class Attribute(NamedTuple):
    annotation: Any
    default: Any
    """`inspect.Parameter.empty` if the attribute is required."""


class Declaration(NodeSignature):
    """Positional parameters are inputs, keyword-only ones are attributes, and the return annotation has the outputs."""

    def __init__(
        self, function: Callable[..., Any], shape_rule: Callable[..., Any] | None, max_outputs: int | None
    ) -> None:
        signature = inspect.signature(function, eval_str=True)
        function_parameters = list(signature.parameters.values())[1:]
        rule_parameters = list(inspect.signature(shape_rule, eval_str=True).parameters.values()) if shape_rule else []
        only_rule_has_formals = _has_formals(rule_parameters) and not _has_formals(function_parameters)
        self._declare_inputs(rule_parameters if only_rule_has_formals else function_parameters)
        self._declare_outputs(signature.return_annotation, max_outputs)
        self._declare_attributes([*function_parameters, *rule_parameters])

    def _declare_inputs(self, parameters: Sequence[Parameter]) -> None:
        fixed_inputs = []
        variadic_inputs = []
        for parameter in parameters:
            if parameter.kind < Parameter.VAR_POSITIONAL:
                has_default = parameter.default is not Parameter.empty
                fixed_inputs.append(_parse_parameters(parameter.name, parameter.annotation, optional=has_default)[0])
            elif parameter.kind is Parameter.VAR_POSITIONAL:
                is_unannotated = parameter.annotation is Parameter.empty
                variadic_inputs = _parse_parameters(parameter.name, parameter.annotation, optional=is_unannotated)
        self.inputs = fixed_inputs + variadic_inputs
        self.variadic_count = len(variadic_inputs)
        self.input_counts = range(ANY_COUNT if variadic_inputs else len(fixed_inputs) + 1)

    def _declare_outputs(self, return_annotation: Any, max_outputs: int | None) -> None:
        self.outputs = [
            _parse_parameters(f"output {index}", annotation, optional=True)[0]
            for index, annotation in enumerate(_get_output_annotations(return_annotation))
        ]
        self.output_counts = range(1, (len(self.outputs) or max_outputs or ANY_COUNT) + 1)

    def _declare_attributes(self, parameters: Sequence[Parameter]) -> None:
        self._accepts_any_attribute = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
        self.attributes: dict[str, Attribute] = {}
        for parameter in parameters:
            if parameter.kind is Parameter.KEYWORD_ONLY and parameter.name not in _INJECTED_PARAMETERS:
                self.attributes[parameter.name] = _merge_attribute(parameter, self.attributes.get(parameter.name))

    def has_attribute(self, name: str) -> bool:
        return name in self.attributes or self._accepts_any_attribute

    def count_omitted_inputs(self, input_count: int) -> int:
        """Returns how many trailing inputs a node with `input_count` omits, up to the end of a variadic group."""
        fixed_count = len(self.inputs) - self.variadic_count
        if input_count <= fixed_count:
            return fixed_count - input_count
        return (fixed_count - input_count) % (self.variadic_count or 1)

    def check_node(self, inputs: Sequence[object], output_count: int, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Validates a node. Returns `attributes` converted to their annotated types, with the defaults added."""
        omitted_inputs = [None] * self.count_omitted_inputs(len(inputs))
        self.check_arity([*inputs, *omitted_inputs], output_count)
        for name in attributes:
            if not self.has_attribute(name):
                raise InvalidArgument(f"it has no attribute {name!r}; it takes {sorted(self.attributes)}")
        converted = dict(attributes)
        for name, (annotation, default) in self.attributes.items():
            converted[name] = _convert_attribute(attributes[name], annotation) if name in attributes else default
            if converted[name] is Parameter.empty:
                raise InvalidArgument(f"its attribute {name!r} is required")
            if converted[name] is _MISMATCH:
                expected = inspect.formatannotation(annotation)
                raise InvalidArgument(f"its attribute {name!r} is {attributes[name]!r:.80}, but must be {expected}")
        return converted


def resolve_alias(annotation: Any) -> Any:
    """Returns the type behind a `type` statement, such as NumPy's `NDArray`, or else `annotation` itself."""
    while True:
        alias = get_origin(annotation) or annotation
        if not isinstance(alias, TypeAliasType):
            return annotation
        annotation = alias.__value__[get_args(annotation)] if get_args(annotation) else alias.__value__


def _get_union_members(annotation: Any) -> tuple[Any, ...]:
    annotation = resolve_alias(annotation)
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _find_formals(annotation: Any) -> list[Formal]:
    """A variadic input that repeats in groups is annotated with a tuple of constraints."""
    metadata: list[Any] = []
    for member in map(resolve_alias, _get_union_members(annotation)):
        if get_origin(member) is Annotated:
            for entry in get_args(member)[1:]:
                metadata += entry if type(entry) is tuple else [entry]
    return [entry for entry in metadata if isinstance(entry, Formal)]


def _has_formals(parameters: Sequence[Parameter]) -> bool:
    return any(_find_formals(parameter.annotation) for parameter in parameters)


def _get_output_annotations(return_annotation: Any) -> Sequence[Any]:
    """Returns one annotation for each output, or none if `return_annotation` does not fix their number."""
    if _find_formals(return_annotation):
        return [return_annotation]
    if get_origin(return_annotation) is tuple and ... not in get_args(return_annotation):
        return get_args(return_annotation)
    return []


def _parse_parameters(name: str, annotation: Any, *, optional: bool) -> list[FormalParameter]:
    """Returns one formal parameter for each constraint in `annotation`, and at least one."""
    annotation = resolve_alias(annotation)
    base_type = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    optional = optional or NoneType in _get_union_members(base_type)
    parameters = []
    for formal in _find_formals(annotation) or [Formal()]:
        allowed_types = [_to_onnx_type_name(dtype_name) for dtype_name in formal.dtypes.split()]
        parameters.append(
            FormalParameter(name, optional or formal.optional, formal.variable, allowed_types, formal.scalar)
        )
    return parameters


def _to_onnx_type_name(dtype_name: str) -> str:
    dtype = np.dtype(object if dtype_name == "string" else dtype_name)
    if dtype_name not in ("string", dtype.name):  # "float" has 64 bits in NumPy, and 32 in ONNX.
        raise TypeError(f"a Formal names a dtype in full, such as float32 or string, and not as {dtype_name!r}")
    return type_name(dtype)


def _merge_attribute(parameter: Parameter, previous: Attribute | None) -> Attribute:
    """If both the function and the rule name an attribute, each field comes from the first that has it."""
    annotation, default = previous or (Any, Parameter.empty)
    if default is Parameter.empty:
        default = parameter.default
    if annotation is Any and parameter.annotation is not Parameter.empty:
        annotation = parameter.annotation
    elif annotation is Any and type(default) in (bool, int, float, str, bytes):
        annotation = type(default)
    return Attribute(annotation, default)


def _convert_attribute(value: Any, annotation: Any) -> Any:
    """Returns `value` converted to the type `annotation`, or `_MISMATCH`."""
    annotation = resolve_alias(annotation)
    origin = get_origin(annotation) or annotation
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        candidates = (_convert_attribute(value, member) for member in arguments)
        return next((candidate for candidate in candidates if candidate is not _MISMATCH), _MISMATCH)
    if origin is Annotated:
        return _convert_attribute(value, arguments[0])
    if origin is Literal:
        return value if any(type(value) is type(choice) and value == choice for choice in arguments) else _MISMATCH
    if origin in (Sequence, list, tuple) and isinstance(value, list | tuple):
        element_type = arguments[0] if arguments else Any
        elements = [_convert_attribute(element, element_type) for element in value]
        if any(element is _MISMATCH for element in elements):
            return _MISMATCH
        return elements if origin is list else tuple(elements)
    if origin is bool and type(value) is int:
        return bool(value)
    if origin is bytes and isinstance(value, str):
        return value.encode()
    expected_class = ir.Graph if origin is Subgraph else origin
    if origin is Any or (origin is not Sequence and isinstance(value, expected_class)):
        return value
    return _MISMATCH
