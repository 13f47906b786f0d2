"""Shape inference: computes the dtype and symbolic shape of every value, and the static value of small tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt import errors
from tenonrt._graph.expansion import FunctionBody, build_body, flatten_expansions, inline_call, walk_nested_nodes
from tenonrt._graph.expansion_template import (
    ExpansionTemplate,
    SymbolRenaming,
    has_renamable_symbols,
    list_input_symbols,
    make_template_key,
)
from tenonrt._graph.node import Node
from tenonrt._graph.partition import Partition
from tenonrt._graph.scope import ScopedNode
from tenonrt._graph.subgraph import Body, ValueTypes
from tenonrt._memory.weights import get_weight
from tenonrt._ops.namespace import Namespace
from tenonrt._ops.numpy_namespace import NUMPY
from tenonrt._ops.shape_namespace import SHAPE_NAMESPACE
from tenonrt._ops.type_constraints import TypeMismatch
from tenonrt._shapes.containers import ContainerType, ValueType
from tenonrt._shapes.guards import (
    get_derived_symbols,
    handle_size_checks,
    has_shape_env,
    is_unknown,
    track_undecided_conditions,
    unknown_dim,
)
from tenonrt._shapes.ir_types import from_ir
from tenonrt._shapes.limits import exceeds_complexity_limit, exceeds_static_value_limits
from tenonrt._shapes.symbolic import Dim, Expr, Symbol, UnbackedSymbol, get_symbols
from tenonrt._shapes.types import MAX_STATIC_ELEMENTS, TensorType
from tenonrt.errors import Unknown

_SHAPE_ARITHMETIC_DTYPES = frozenset(map(np.dtype, ("int64", "int32", "bool")))


class _TypedExpansion(NamedTuple):
    body: FunctionBody
    nodes: list[Node]
    """Those of the first call, which later calls copy."""


@dataclass
class InferenceCache:
    """Results by `Node.cache_key`, since the layers of a model repeat. They hold under one `ShapeEnv`."""

    result_types: dict[Hashable, ValueTypes] = field(default_factory=dict)
    expansions: dict[Hashable, _TypedExpansion] = field(default_factory=dict)
    templates: dict[Hashable, ExpansionTemplate] = field(default_factory=dict)
    """By `make_template_key`."""


@dataclass
class TypedGraph:
    """A graph's nodes and the types of its values. A value that is neither an input nor a node output is a constant."""

    lenient: bool = False
    """Whether a node whose shape rule fails is left untyped, to fail only if it runs."""
    allow_graph_breaks: bool = False
    """Whether a node with a `data_dependent` input is left untyped, to be planned once that input is computed."""
    nodes: list[Node] = field(default_factory=list)
    types: dict[ir.Value, TensorType | None] = field(default_factory=dict)
    containers: dict[ir.Value, ContainerType] = field(default_factory=dict)
    data_dependent: set[ir.Value | None] = field(default_factory=set)
    """The values whose rank or dims depend on data, other than `unbacked_values`."""
    claim_unbacked: Callable[[Node], bool] | None = None
    """Whether a provider claims a node with unbacked symbols in its types, which then needs no graph break."""
    unbacked_nodes: set[Node] = field(default_factory=set)
    """The nodes that `claim_unbacked` has accepted."""
    unbacked_values: set[ir.Value | None] = field(default_factory=set)
    """Their outputs that have unbacked symbols."""
    has_errors: bool = False
    """Whether `lenient` suppressed an error."""
    inference_cache: InferenceCache = field(default_factory=InferenceCache)
    function_bodies: dict[Node, FunctionBody] = field(default_factory=dict)
    """The body from which each node was expanded."""

    def get_type(self, value: ir.Value) -> ValueType | None:
        if value not in self.types:
            self.types[value] = get_constant_type(value)
        return self.types[value] or self.containers.get(value)

    def set_type(self, value: ir.Value, value_type: ValueType | None) -> None:
        self.types[value] = value_type if isinstance(value_type, TensorType) else None
        if isinstance(value_type, ContainerType):
            self.containers[value] = value_type

    def is_deferred(self, node: Node) -> bool:
        """Whether `node` comes after a graph break."""
        if not self.allow_graph_breaks:
            return False
        if not self.data_dependent.isdisjoint(node.inputs):
            return True
        return node.expansion is None and node not in self.unbacked_nodes and self.has_unbacked_input(node)

    def has_unbacked_input(self, node: Node) -> bool:
        return bool(self.unbacked_values) and not self.unbacked_values.isdisjoint(node.inputs)

    def add_nodes(self, scoped_nodes: Iterable[ScopedNode]) -> list[Node]:
        """Infers the types of `scoped_nodes`, which are in topological order. The caller updates `nodes`."""
        return [self._infer_node(Node(source, scope)) for source, scope in scoped_nodes]

    def _infer_node(self, node: Node) -> Node:
        for body in node.bodies.values():
            body.infer = _infer_body
            body.apply = _apply_body
            body.inline = _inline_body
        if not self.allow_graph_breaks or self.data_dependent.isdisjoint(node.inputs):
            node.set_operand_types([None if value is None else self.get_type(value) for value in node.inputs])
            if node.operator and self.claim_unbacked:
                self._infer_and_claim(node, self.claim_unbacked)
            elif node.operator:
                self._infer_by_rule(node)
            else:
                self._infer_by_expansion(node)
        for value, result_type in zip(node.outputs, node.result_types):
            self.set_type(value, result_type)
            if result_type is None:
                self.data_dependent.add(value)
        if self.allow_graph_breaks and self.data_dependent:
            # A provider must not see unbacked symbols, which only the stage after the graph break binds.
            node.output_types = tuple(
                None if value in self.data_dependent else self.types[value] for value in node.outputs
            )
        return node

    def _infer_and_claim(self, node: Node, claim: Callable[[Node], bool]) -> None:
        """A node that has unbacked symbols and is not claimed causes a graph break: before it, if it reads one."""
        with track_undecided_conditions() as undecided_conditions:
            self._infer_by_rule(node)
        if undecided_conditions:
            self.inference_cache.result_types.pop(node.cache_key, None)
        has_unbacked_input = self.has_unbacked_input(node)
        if not has_unbacked_input and self.data_dependent.isdisjoint(node.outputs):
            return
        if not undecided_conditions and node.untyped_reason is None and claim(node):
            self.unbacked_nodes.add(node)
            self.data_dependent.difference_update(node.outputs)
            output_types = zip(node.outputs, node.output_types)
            self.unbacked_values.update(value for value, tensor in output_types if tensor and tensor.unbacked_symbols)
        elif has_unbacked_input:
            node.set_result_types([None] * len(node.outputs))

    def _infer_by_rule(self, node: Node) -> None:
        if cached_types := self.inference_cache.result_types.get(node.cache_key):
            node.set_result_types(cached_types)
            return
        if not node.has_operand_types:
            return
        with handle_size_checks(node.add_size_check):
            rule_types = self._try_inference(node, lambda: node.infer_types(node.operand_types))
        if not rule_types:
            return
        result_types = self._create_unbacked_symbols(node, rule_types)
        if not all(isinstance(result_type, TensorType) for result_type in result_types):
            node.set_result_types(result_types)
            return
        with track_undecided_conditions():  # They only leave the results without static values.
            node.set_result_types(_propagate_static_values(node, result_types))
        if node.cache_key and not node.size_checks and self.data_dependent.isdisjoint(node.outputs):
            self.inference_cache.result_types[node.cache_key] = node.result_types

    def _infer_by_expansion(self, node: Node) -> None:
        can_rename = not (has_shape_env() or self.allow_graph_breaks or self.claim_unbacked)
        node.expansion = self._expand_by_template(node) if can_rename else self._expand_and_infer(node)
        if node.expansion is not None:
            self._set_expansion_result_types(node)

    def _set_expansion_result_types(self, node: Node) -> None:
        node.set_result_types([self.get_type(value) if value in self.types else None for value in node.outputs])

    def _expand_by_template(self, node: Node) -> list[Node] | None:
        """Of nodes that are equal but for the names of their symbols, only the first is expanded and inferred."""
        if _make_expansion_key(node) in self.inference_cache.expansions:
            return self._expand_and_infer(node)
        input_symbols = list_input_symbols(node)
        key = make_template_key(node, input_symbols)
        template = self.inference_cache.templates.get(key)
        if template:
            renaming = SymbolRenaming(zip(template.input_symbols, input_symbols))
            return self._copy_renamed_expansion(template, template.node, node, renaming)
        nodes = self._expand_and_infer(node)
        if key and nodes and all(map(_is_stateless, nodes)) and has_renamable_symbols(nodes, input_symbols):
            callers = [node, *(nested for nested in walk_nested_nodes(nodes) if nested.expansion is not None)]
            bodies = {caller: self.function_bodies[caller] for caller in callers}
            self.inference_cache.templates[key] = ExpansionTemplate(node, input_symbols, bodies)
        return nodes

    def _copy_renamed_expansion(
        self, template: ExpansionTemplate, original_caller: Node, caller: Node, renaming: SymbolRenaming
    ) -> list[Node] | None:
        body = template.bodies[original_caller]
        self.function_bodies[caller] = body
        scoped_nodes = self._try_inference(caller, lambda: inline_call(caller, body))
        if scoped_nodes is None:
            return None
        nodes = []
        for original, scoped_node in zip(original_caller.expansion or (), scoped_nodes):
            node = original.copy_to_scope(*scoped_node)
            vars(node).pop("cache_key", None)
            node.set_operand_types([None if value is None else self.get_type(value) for value in node.inputs])
            if original.expansion is None:
                self._copy_renamed_results(original, node, renaming)
            else:
                node.expansion = self._copy_renamed_expansion(template, original, node, renaming)
                self._set_expansion_result_types(node)
            nodes.append(node)
        return nodes

    def _copy_renamed_results(self, original: Node, node: Node, renaming: SymbolRenaming) -> None:
        """Each unbacked symbol that `original` introduces becomes a new one."""
        result_types = []
        for value, tensor in zip(node.outputs, cast(Sequence[TensorType], original.output_types)):
            for axis, dim in enumerate(tensor.shape):
                if isinstance(dim, UnbackedSymbol) and dim not in renaming.symbols:
                    renaming.symbols[dim] = UnbackedSymbol(make_axis_symbol(value, axis).name)
                    self.data_dependent.add(value)
            result_types.append(renaming.rename_type(tensor))
        node.set_result_types(result_types)
        self.types.update(zip(node.outputs, result_types))

    def _expand_and_infer(self, node: Node) -> list[Node] | None:
        """Of equal nodes, only the first is expanded and inferred. The others copy its expansion."""
        key = _make_expansion_key(node)
        cached = self.inference_cache.expansions.get(key)
        body = cached.body if cached else self._try_inference(node, lambda: build_body(node))
        if body is None:
            return None
        self.function_bodies[node] = body
        scoped_nodes = self._try_inference(node, lambda: inline_call(node, body))
        if scoped_nodes is None:
            return None
        if cached:
            return list(map(self._copy_typed_node, cached.nodes, scoped_nodes))
        nodes = self.add_nodes(scoped_nodes)
        if key and not node.has_unbacked_symbols and all(map(self._is_copyable, nodes)):
            self.inference_cache.expansions[key] = _TypedExpansion(body, nodes)
        return nodes

    def _is_copyable(self, node: Node) -> bool:
        """Whether a copy of `node` can keep its types."""
        if not _is_stateless(node):
            return False
        nested_nodes = walk_nested_nodes([node])
        return all(not x.has_unbacked_symbols and self.data_dependent.isdisjoint(x.outputs) for x in nested_nodes)

    def _copy_typed_node(self, template: Node, scoped_node: ScopedNode) -> Node:
        node = template.copy_to_scope(*scoped_node)
        if template.expansion is not None:
            node.expansion = self._expand_and_infer(node)
        self.types.update(zip(node.outputs, node.output_types))
        return node

    def _try_inference[Result](self, node: Node, infer: Callable[[], Result]) -> Result | None:
        """Returns `infer()`. If that raises `Unknown`, or anything when `lenient`, it records the error on `node`."""
        try:
            return infer()
        except Exception as error:
            if isinstance(error, MemoryError) and self.lenient and self.allow_graph_breaks:
                raise  # It may be transient, and an untyped node would last as long as the plan.
            if not isinstance(error, Unknown):
                if not self.lenient:
                    with node.blamed():
                        raise
                self.has_errors = True
            node.inference_error = error.with_traceback(None)
            return None

    def _create_unbacked_symbols(self, node: Node, rule_types: Sequence[Any]) -> list[Any]:
        """Replaces each data-dependent dim with an unbacked symbol that is named after its value.

        The rule of a standard operator uses one placeholder twice only for dims that are equal.
        """
        shares_symbols = node.schema is not None and not node.bodies
        symbols: dict[Dim, Symbol] = {}
        result_types = list(rule_types)
        for index, (value, rule_type) in enumerate(zip(node.outputs, rule_types)):
            if not isinstance(rule_type, TensorType) or not any(map(_is_data_dependent, rule_type.shape)):
                continue
            self.data_dependent.add(value)
            shape = list(rule_type.shape)
            for axis, dim in enumerate(rule_type.shape):
                if _is_data_dependent(dim):
                    symbol = UnbackedSymbol(make_axis_symbol(value, axis).name)
                    shape[axis] = symbols.setdefault(dim, symbol) if shares_symbols else symbol
            result_types[index] = TensorType(rule_type.dtype, shape)
        return result_types


def _make_expansion_key(node: Node) -> Hashable:
    return node.cache_key and (node.cache_key, *node.scope.opsets.items())


def _is_stateless(node: Node) -> bool:
    """Whether the inference of `node` has recorded only the tensor types of its outputs, and it has no state."""
    if node.function or node.size_checks or node.inference_error or node.bodies:
        return False
    return None not in node.output_types and node.pure and all(map(_is_stateless, node.expansion or ()))


def _is_data_dependent(dim: Dim) -> bool:
    return isinstance(dim, Expr) and (is_unknown(dim) or exceeds_complexity_limit(dim))


def infer_graph(
    scoped_nodes: Iterable[ScopedNode],
    input_types: Mapping[ir.Value, ValueType | None],
    *,
    lenient: bool = False,
    allow_graph_breaks: bool = False,
    inference_cache: InferenceCache | None = None,
    claim_unbacked: Callable[[Node], bool] | None = None,
) -> TypedGraph:
    """Calls under the same `ShapeEnv` may share an `inference_cache`."""
    graph = TypedGraph(lenient, allow_graph_breaks, inference_cache=inference_cache or InferenceCache())
    graph.claim_unbacked = claim_unbacked
    for value, input_type in input_types.items():
        graph.set_type(value, input_type)
    with handle_size_checks(None):  # That of an enclosing node would run before the symbols of this graph are bound.
        graph.nodes = graph.add_nodes(scoped_nodes)
    return graph


def make_axis_symbol(value: ir.Value, axis: int) -> Symbol:
    return Symbol(f"{value.name}[{axis}]")


def get_declared_type(value: ir.Value) -> ValueType | None:
    """Returns a graph input's type, with a distinct symbol for each dynamic dim, whatever its name in the file."""
    declared = from_ir(value.type)
    if not isinstance(declared, np.dtype):
        return declared
    if value.shape is None:
        return None
    shape = [
        dim if isinstance(dim, int) and dim >= 0 else make_axis_symbol(value, axis)
        for axis, dim in enumerate(value.shape)
    ]
    return TensorType(declared, shape)


def get_named_type(value: ir.Value) -> ValueType | None:
    """Like `get_declared_type`, but dims that have the same name in the file are one symbol."""
    declared = get_declared_type(value)
    if not isinstance(declared, TensorType) or value.shape is None:
        return declared
    names = [dim.value if isinstance(dim, ir.SymbolicDim) and dim.value != "?" else None for dim in value.shape]
    return TensorType(declared.dtype, [Symbol(name) if name else dim for name, dim in zip(names, declared.shape)])


def get_constant_type(value: ir.Value) -> TensorType | None:
    tensor = value.const_value
    if tensor is None:
        return None
    shape = tensor.shape.numpy()
    static_value = tensor.numpy() if math.prod(shape) <= MAX_STATIC_ELEMENTS else None
    return TensorType(tensor.dtype.numpy(), shape, static_value)


def with_contents(tensor: TensorType, static_value: NDArray[Any]) -> TensorType:
    """Returns `tensor` with `static_value`, which keeps dtype object only if an element is symbolic."""
    is_symbolic = static_value.dtype == object and any(isinstance(element, Expr) for element in static_value.flat)
    return TensorType(tensor.dtype, tensor.shape, static_value if is_symbolic else static_value.astype(tensor.dtype))


def _propagate_static_values(node: Node, result_types: Sequence[TensorType]) -> Sequence[TensorType]:
    """Evaluates `node` on the static values of its inputs, if its results are small. An error is left to the run."""
    input_types = [tensor for tensor in node.input_types if tensor is not None]
    for tensor in input_types:
        if tensor.static_value is None:
            return result_types
    if not (node.pure and node.typed) or all(result.static_value is not None for result in result_types):
        return result_types
    if not all(map(_is_small, result_types)):
        return result_types
    is_symbolic = any(tensor.constant is None for tensor in input_types)
    if is_symbolic and not _SHAPE_ARITHMETIC_DTYPES.issuperset([x.dtype for x in [*input_types, *result_types]]):
        return result_types
    xp = SHAPE_NAMESPACE if is_symbolic else NUMPY
    inputs = [None if tensor is None else xp.cast(tensor.static_value, tensor.dtype) for tensor in node.input_types]
    try:
        with np.errstate(all="ignore"):
            outputs = node.apply(xp, inputs, result_types)
        for output, result in zip(outputs, result_types):
            if output.shape != result.shape or exceeds_static_value_limits(output):
                return result_types
        return list(map(with_contents, result_types, outputs))
    except Exception:
        return result_types


def _is_small(tensor: TensorType) -> bool:
    size = tensor.size
    return isinstance(size, int) and size <= MAX_STATIC_ELEMENTS


def _infer_body(body: Body, input_types: ValueTypes) -> ValueTypes:
    """Implements `Subgraph.infer`. A symbol that is bound inside `body` becomes an unknown dim outside it."""
    graph = infer_graph(body.scope.bind_nodes(body.graph), dict(zip(body.inputs, input_types)), lenient=True)
    for node in graph.nodes:
        if isinstance(node.inference_error, TypeMismatch):
            raise TypeMismatch(f"{node}: {node.inference_error}")
    input_tensors = [input_type for input_type in input_types if isinstance(input_type, TensorType)]
    outer_symbols = get_symbols(*(dim for tensor in input_tensors for dim in tensor.shape), *get_derived_symbols())
    output_types = []
    for output_type in map(graph.get_type, body.graph.outputs):
        if isinstance(output_type, TensorType) and output_type.constant is None:
            shape = [dim if get_symbols(dim) <= outer_symbols else unknown_dim() for dim in output_type.shape]
            output_type = TensorType(output_type.dtype, shape)
        output_types.append(output_type)
    return output_types


def _inline_body(body: Body, xp: Namespace, inputs: Sequence[Any]) -> list[Any]:
    """Implements a call of a `Subgraph` during tracing, by passing `body` to `xp` as a partition."""
    input_types = [TensorType(x.dtype, x.shape, x.static_value) for x in inputs]
    graph = infer_graph(body.scope.bind_nodes(body.graph), dict(zip(body.inputs, input_types)))
    nodes = list(flatten_expansions(graph.nodes))
    defined = {*body.inputs, *(value for node in nodes for value in node.outputs)}
    used = dict.fromkeys([*(value for node in nodes for value in node.inputs), *body.graph.outputs])
    weights = {value: get_weight(value) for value in used if value and value not in defined and graph.get_type(value)}
    return xp.inline_subgraph(Partition(nodes, body.inputs, list(body.graph.outputs), weights, graph.types), inputs)


def _apply_body(body: Body, xp: Namespace, inputs: Sequence[Any]) -> list[Any]:
    """Implements `Subgraph.apply`. Each node is inferred from the concrete values of its inputs, and then applied."""
    arrays: dict[ir.Value | None, Any] = {None: None, **dict(zip(body.inputs, inputs))}

    def get_array(value: ir.Value | None) -> Any:
        if value is not None and value not in arrays:
            assert value.const_value is not None
            arrays[value] = xp.constant(value.const_value.numpy(), value.const_value.dtype.numpy())
        return arrays[value]

    def get_concrete_type(value: ir.Value | None) -> TensorType | None:
        array = get_array(value)
        return None if array is None else TensorType.from_array(array.static_value)

    for scoped_node in body.scope.bind_nodes(body.graph):
        input_types = {value: get_concrete_type(value) for value in Node(*scoped_node).inputs if value is not None}
        for node in flatten_expansions(infer_graph([scoped_node], input_types).nodes):
            with node.blamed():
                if node.operator is None or node.bodies:
                    raise errors.NotImplemented("it can only be run, and not applied to another kind of array")
                result_types = node.infer_types(list(map(get_concrete_type, node.inputs)))
                outputs = node.apply(xp, list(map(get_array, node.inputs)), result_types)
            arrays.update(zip(node.outputs, outputs))
    return [get_array(value) for value in body.graph.outputs]
