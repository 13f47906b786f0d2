"""Function inlining: expands a node by a Python function, by a function of the model, or by its schema's body."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import onnx
import onnx_ir as ir

from tenonrt._graph.node import Node
from tenonrt._graph.scope import ScopedNode
from tenonrt._ops.builder import Builder
from tenonrt._ops.operator import Operator
from tenonrt._ops.schema import Schema
from tenonrt._shapes.containers import ValueType
from tenonrt._shapes.limits import MAX_NESTING
from tenonrt._shapes.types import TensorType
from tenonrt.errors import InvalidArgument, quote_op_type

_MAX_CALL_DEPTH = 2 * MAX_NESTING  # Operators expand too, inside the deepest function.
_call_ids = itertools.count()


class FunctionBody(NamedTuple):
    """The body that all calls of a function share."""

    inputs: Sequence[ir.Value | None]
    nodes: Sequence[ir.Node]
    outputs: Sequence[ir.Value | None]
    """An output that the body does not produce is None."""
    opsets: Mapping[str, int]
    default_attributes: Mapping[str, ir.Attr]
    captured: Sequence[ir.Value] = ()
    """The formal parameters for the values that the calling node's subgraphs capture."""


def expand_node(node: Node) -> list[ScopedNode] | None:
    """Returns nodes that compute the outputs of `node` from its inputs, or None if it has no expansion.

    Only a call of a model's function can be expanded without input types.
    """
    body = build_body(node)
    return None if body is None else inline_call(node, body)


def build_body(node: Node) -> FunctionBody | None:
    """The first step of `expand_node`."""
    if node.function is not None:
        return _get_model_function_body(node.function)
    if not node.has_operand_types:
        return None
    node.check_types(node.operand_types)
    return _build_python_body(node, node.expander) if node.expander else _build_schema_body(node)


def flatten_expansions(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields `nodes`, with each one that shape inference has expanded replaced by its expansion, recursively."""
    for node in nodes:
        if node.expansion is None:
            yield node
        else:
            yield from flatten_expansions(node.expansion)


def walk_nested_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields `nodes`, each followed by the nodes of its expansion and its subgraphs. Constructing one validates it."""
    for node in nodes:
        yield node
        if node.expansion is not None:
            yield from walk_nested_nodes(node.expansion)
        elif node.function is not None:
            with node.blamed():
                scoped_nodes = expand_node(node) or []
            yield from walk_nested_nodes(itertools.starmap(Node, scoped_nodes))
        try:
            for body in node.bodies.values():
                yield from walk_nested_nodes(Node(source, body.scope) for source in body.graph)
        except InvalidArgument as error:
            raise InvalidArgument(f"{node}: {error}") from None


def inline_call(node: Node, body: FunctionBody) -> list[ScopedNode]:
    """The second step of `expand_node`. It binds the nodes of `body` to the values of `node`."""
    _check_call(node, body)
    bindings, output_copies = _bind_values(node, body)
    scope = replace(
        node.scope,
        opsets={**node.scope.opsets, **body.opsets},
        values=bindings,
        caller=str(node),
        outermost_caller=node.model_node,
        call_stack=(*node.scope.call_stack, node.source.op_identifier()),
    )
    defaults = {name: (attribute, scope) for name, attribute in body.default_attributes.items()}
    return replace(scope, arguments=defaults | node.raw_attributes).bind_nodes([*body.nodes, *output_copies])


def _check_call(node: Node, body: FunctionBody) -> None:
    callee = node.source.op_identifier()
    call_stack = node.scope.call_stack
    if (node.function and callee in call_stack) or len(call_stack) > _MAX_CALL_DEPTH:
        chain = " -> ".join(quote_op_type(name) for _, name, _ in (*call_stack[:4], callee))
        raise InvalidArgument(f"a function may not call itself, or nest over {_MAX_CALL_DEPTH} deep, but does: {chain}")
    input_count = len(node.source.inputs)
    if input_count > len(body.inputs) or any(value.name for value in node.outputs[len(body.outputs) :]):
        raise InvalidArgument(
            f"it has {input_count} inputs and {len(node.outputs)} outputs, "
            f"but its function has {len(body.inputs)} and {len(body.outputs)}"
        )


def _bind_values(node: Node, body: FunctionBody) -> tuple[dict[ir.Value | None, ir.Value | None], list[ir.Node]]:
    """Maps each value of `body` to an input or output of `node`, or to a new value.

    Also returns an Identity node for each output that is already bound, as an input or as an earlier output.
    """
    actual_inputs = node.inputs[: len(node.source.inputs)]
    bindings: dict[ir.Value | None, ir.Value | None] = dict(itertools.zip_longest(body.inputs, actual_inputs))
    bindings.update(zip(body.captured, _find_all_captured_values(node)))
    bindings.pop(None, None)

    output_copies = []
    for formal, actual in zip(body.outputs, node.outputs):
        if formal in bindings:
            placeholder = ir.Value(name=actual.name)
            identity = ir.node("Identity", [placeholder])
            bindings[placeholder] = bindings[formal]
            bindings[identity.outputs[0]] = actual
            output_copies.append(identity)
        elif formal is not None:
            bindings[formal] = actual

    prefix = f"{node.op_type}#{next(_call_ids)}"
    for index, value in enumerate(value for body_node in body.nodes for value in body_node.outputs):
        if value not in bindings:
            bindings[value] = ir.Value(name="" if value.name == "" else f"{prefix}/{value.name or index}")
    return bindings, output_copies


def _find_all_captured_values(node: Node) -> list[ir.Value]:
    """Unlike `Body.captured`, this includes constants."""
    captured = [value for body in node.bodies.values() for value in body.scope.resolve_captured_values(body.graph)]
    return list(dict.fromkeys(captured))


def _get_model_function_body(function: ir.Function) -> FunctionBody:
    defaults = {name: attribute for name, attribute in function.attributes.items() if attribute.value is not None}
    return FunctionBody(function.inputs, list(function), function.outputs, function.opset_imports, defaults)


def _build_python_body(node: Node, expander: Operator) -> FunctionBody:
    inputs = [None if value is None else ir.Value(name=value.name) for value in node.inputs]
    builder = Builder({value: input_type for value, input_type in zip(inputs, node.operand_types) if value is not None})
    outputs = node.call_with_attributes(expander.function, [builder, *inputs], output_count=len(node.outputs))
    if not isinstance(outputs, list | tuple):
        outputs = [outputs]
    return FunctionBody(inputs, builder.nodes, outputs, {"": expander.opset}, {})


def _build_schema_body(node: Node) -> FunctionBody | None:
    schema = node.schema
    if schema is None or not schema.body_versions:
        return None
    opset = node.scope.opsets.get(node.domain, node.version)
    version = max((version for version in schema.body_versions if version <= opset), default=min(schema.body_versions))
    serialized_node = _serialize_anonymous_node(node, schema)
    serialized_types = tuple(map(_serialize_type, node.operand_types[: len(node.source.inputs)]))
    captured_names = tuple(value.name or "" for value in _find_all_captured_values(node))
    try:
        body = _load_schema_body(schema.source, version, serialized_node, serialized_types, captured_names)
    except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise InvalidArgument(f"onnx has no body for such inputs and attributes: {error}") from None
    return None if body is None else body._replace(default_attributes=schema.default_attributes)


def _serialize_anonymous_node(node: Node, schema: Schema) -> bytes:
    """The values get generic names, so that equal nodes share one entry in the cache of `_load_schema_body`."""
    inputs = node.inputs[: len(node.source.inputs)]
    proto = onnx.helper.make_node(
        node.op_type,
        ["" if value is None else f"input{index}" for index, value in enumerate(inputs)],
        [f"output{index}" if value.name else "" for index, value in enumerate(node.outputs)],
        domain=node.domain,
    )
    explicit_attributes = {name: attribute for name, (attribute, _) in node.raw_attributes.items()}
    for name, attribute in (schema.default_attributes | explicit_attributes).items():
        proto.attribute.append(ir.serde.serialize_attribute(attribute))
        proto.attribute[-1].name = name
    return proto.SerializeToString()


def _serialize_type(value_type: ValueType | None) -> bytes:
    if not isinstance(value_type, TensorType):
        return onnx.TypeProto().SerializeToString()
    shape = [dim if isinstance(dim, int) else None for dim in value_type.shape]
    return onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(value_type.dtype), shape).SerializeToString()


@lru_cache(256)
def _load_schema_body(
    schema: onnx.defs.OpSchema, version: int, node: bytes, types: tuple[bytes, ...], captured_names: tuple[str, ...]
) -> FunctionBody | None:
    if version in schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined, unused-ignore]
        serialized = schema.get_context_dependent_function_with_opset_version(version, node, types)  # type: ignore[attr-defined, unused-ignore]
    else:
        serialized = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined, unused-ignore]
    proto = onnx.FunctionProto.FromString(serialized)
    if not proto.node:
        return None
    input_count = len(proto.input)
    output_names = list(proto.output)
    proto.input.extend(captured_names)
    proto.ClearField("output")
    function = ir.serde.deserialize_function(proto)
    values_by_name = {value.name: value for body_node in function for value in body_node.outputs if value.name}
    inputs = list(function.inputs)
    outputs = [values_by_name.get(name) for name in output_names]
    return FunctionBody(inputs[:input_count], list(function), outputs, function.opset_imports, {}, inputs[input_count:])
