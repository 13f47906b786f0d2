"""Operator definitions, and their lookup by domain, name and opset version."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from inspect import Parameter
from types import ModuleType
from typing import Any, NamedTuple

from tenonrt._ops.declarations import Declaration
from tenonrt._shapes.containers import ValueType
from tenonrt.errors import Fail

ShapeRule = Callable[..., ValueType | Sequence[ValueType | None] | None]
Specializer = Callable[..., Callable[..., Any] | None]
EXPANSION_OPSET = 24


@dataclass(frozen=True, eq=False)
class Operator:
    """The definition of an operator from opset version `since` up to its next definition. See `operator`."""

    op_type: str
    domain: str
    since: int
    shape: ShapeRule | None
    function: Callable[..., Any]
    arithmetic: bool = True
    pure: bool = True
    prepare: Callable[[Mapping[str, Any]], Any] | None = None
    opset: int = EXPANSION_OPSET
    expandable: bool = True
    outputs: int | None = None
    ignores_unknown_attributes: bool = False
    kernels: dict[str, Callable[..., Any]] = field(default_factory=dict)
    specialize: Specializer | None = None

    @cached_property
    def is_expansion(self) -> bool:
        """Whether the function takes a `Builder`: its first parameter has that annotation, or is named `op`."""
        first = next(iter(inspect.signature(self.function).parameters.values()), None)
        return not self.shape and first is not None and (first.name == "op" or "Builder" in str(first.annotation))

    @cached_property
    def declaration(self) -> Declaration:
        """The signature that the annotations declare. It is unused if onnx has a schema for the operator."""
        return Declaration(self.function, self.shape, self.outputs)

    def kernel[Kernel: Callable[..., Any]](self, provider: str) -> Callable[[Kernel], Kernel]:
        """Registers `kernel(*inputs, **attributes)`, which replaces the function on `provider` and takes its arrays."""

        def register_kernel(kernel: Kernel) -> Kernel:
            if self.is_expansion:
                raise TypeError(f"{self.op_type} is an expansion, so only the operators in it can have kernels.")
            self.kernels[provider] = kernel
            return kernel

        return register_kernel


def operator(
    op_type: str,
    *,
    shape: ShapeRule | None = None,
    domain: str = "",
    since: int = 1,
    arithmetic: bool = True,
    pure: bool = True,
    prepare: Callable[[Mapping[str, Any]], Any] | None = None,
    opset: int = EXPANSION_OPSET,
    expandable: bool = True,
    outputs: int | None = None,
    ignores_unknown_attributes: bool = False,
    specialize: Specializer | None = None,
) -> Callable[[Callable[..., Any]], Operator]:
    """Turns `function(xp, *inputs, **attributes)` into an `Operator`.

    Unless onnx has a schema for the operator, the function's signature declares its nodes. An input is optional if it
    has a default or may be None, a `Formal` constrains its dtype, and keyword-only parameters are the attributes. A
    node may have up to `outputs` outputs, or as many as the return annotation has.

    `shape` is the shape rule: it takes the input types and returns the output types. Without one they are inferred by
    tracing the function, or else found in each run. Both functions get the attributes that they name, with defaults
    filled in. The rule may also name `output_count`, and the function `results`, which is what the rule returned.

    An `arithmetic` function gets floats of fewer than 32 bits as float32; one that only moves data need not. A `pure`
    function is deterministic and has no side effects, so its node may be constant-folded or merged with an equal one.

    `prepare` precomputes data from a node's attributes, once for each node. Both functions may name its result as
    `prepared`, and the `Node` itself as `node`.

    An attribute that the operator does not declare is an error, unless `ignores_unknown_attributes` is set or its name
    starts with two underscores. It is then dropped, with a warning.

    `specialize` is called like `shape`, once for each plan. It may return a function that maps NumPy inputs of those
    types to the node's only output, which must alias nothing, with no per-call checks. If that function raises, the
    operator's function runs instead.

    A provider that refuses the node is offered the function body of its schema, unless `expandable` is false.

    A rule may also take and return a `SequenceType`, `MapType` or `OptionalType`, and return None for an output of
    data-dependent rank. Several outputs then come in a tuple, since a list is a sequence. A graph attribute is passed
    as a `Subgraph`.

    `function(op: Builder, *inputs, **attributes)` is an expansion, and has no `shape`. It returns the outputs of the
    nodes that it adds. Nodes of the default domain have the semantics of `opset`.
    """
    if not isinstance(op_type, str):
        raise TypeError('The decorator takes the name of the operator: write @operator("Name", domain="my.domain").')
    domain = "" if domain == "ai.onnx" else domain
    return lambda function: Operator(
        op_type,
        domain,
        since,
        shape,
        function,
        arithmetic,
        pure,
        prepare,
        opset,
        expandable,
        outputs,
        ignores_unknown_attributes,
        specialize=specialize,
    )


def operators_in(*modules: ModuleType) -> list[Operator]:
    """Returns the operators that are defined at the top level of `modules`."""
    return [member for module in modules for member in vars(module).values() if isinstance(member, Operator)]


class OperatorSet:
    """The definitions that a session can use. They take precedence over those of `base`."""

    def __init__(self, operators_by_plugin: Mapping[str, Iterable[Operator]], base: OperatorSet | None = None) -> None:
        self._base = base
        self._versions: dict[tuple[str, str], dict[int, list[Operator]]] = {}
        self._plugin_names: dict[Operator, str] = {}
        self._lookup_cache: dict[tuple[str, str, int], Operator] = {}
        for plugin_name, definitions in operators_by_plugin.items():
            for definition in definitions:
                if definition not in self._plugin_names:
                    self._plugin_names[definition] = plugin_name
                    versions = self._versions.setdefault((definition.domain, definition.op_type), {})
                    versions.setdefault(definition.since, []).append(definition)

    def __iter__(self) -> Iterator[Operator]:
        return iter(dict.fromkeys([*(self._base or ()), *self._plugin_names]))

    def get_plugin_name(self, definition: Operator) -> str:
        if self._base and definition not in self._plugin_names:
            return self._base.get_plugin_name(definition)
        return self._plugin_names.get(definition, "?")

    def find_operator(self, domain: str, op_type: str, version: int) -> Operator | None:
        """Returns the definition with the highest `since` that is at most `version`."""
        key = (domain, op_type, version)
        definition = self._lookup_cache.get(key) or self._search_versions(domain, op_type, version)
        if definition is not None:
            self._lookup_cache[key] = definition
        return definition

    def _search_versions(self, domain: str, op_type: str, version: int) -> Operator | None:
        versions = self._versions.get((domain, op_type), {})
        since = max((since for since in versions if since <= version), default=None)
        if since is None:
            return self._base.find_operator(domain, op_type, version) if self._base else None
        if len(versions[since]) > 1:
            plugins = " and ".join(repr(self._plugin_names[definition]) for definition in versions[since])
            raise Fail(f"The plugins {plugins} both define {op_type} of domain {domain!r}. Remove one of them.")
        return versions[since][0]


class _ParameterSummary(NamedTuple):
    names: frozenset[str]
    accepts_any_keyword: bool
    required_count: int


@lru_cache(4096)
def _summarize_parameters(function: Callable[..., Any]) -> _ParameterSummary:
    parameters = inspect.signature(function).parameters
    positional = [parameter for parameter in parameters.values() if parameter.kind < Parameter.VAR_POSITIONAL]
    required = [parameter for parameter in positional if parameter.default is Parameter.empty]
    has_var_keyword = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
    return _ParameterSummary(frozenset(parameters), has_var_keyword, len(required))


def get_parameter_names(function: Callable[..., Any]) -> frozenset[str]:
    return _summarize_parameters(function).names


def accepts_any_keyword(function: Callable[..., Any]) -> bool:
    return _summarize_parameters(function).accepts_any_keyword


def count_required_arguments(function: Callable[..., Any]) -> int:
    """Returns the number of positional parameters that have no default."""
    return _summarize_parameters(function).required_count
