"""A model's metadata, inputs and outputs as users see them, and the names that a run may feed and fetch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tenonrt._api.input_validation import InputDeclaration, create_feed_validator
from tenonrt._shapes.containers import ContainerType, OptionalType, ValueType, spell
from tenonrt._shapes.symbolic import Dim
from tenonrt._shapes.types import TensorType
from tenonrt.errors import InvalidArgument

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass
class ModelMetadata:
    """The result of `get_modelmeta`."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class NodeArg:
    """An input or an output of a model."""

    name: str
    type: str
    shape: list[int | str | None]

    def __str__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"

    def copy(self) -> NodeArg:
        return NodeArg(self.name, self.type, list(self.shape))

    @classmethod
    def of(cls, value: ir.Value, inferred: ValueType | None = None, dim_names: Mapping[Dim, Any] = {}) -> NodeArg:
        """Returns the declaration of `value`, completed from `inferred`. `dim_names` names the inputs' symbols."""
        import onnx_ir as ir

        from tenonrt._shapes.ir_types import from_ir

        name = value.name or ""
        declared_type = from_ir(value.type)
        declared_shape = list(map(_describe_dim, value.shape or ()))
        if isinstance(declared_type, ContainerType):
            has_shape = isinstance(declared_type, OptionalType) and isinstance(declared_type.element, np.dtype)
            return cls(name, spell(declared_type), declared_shape if has_shape else [])
        if isinstance(value.type, ir.SparseTensorType):
            return cls(name, f"sparse_{spell(declared_type)}", declared_shape)
        if not isinstance(inferred, TensorType):
            return cls(name, spell(inferred or declared_type).replace("?", "undefined"), declared_shape)
        if len(declared_shape) != inferred.ndim:
            declared_shape = [None] * inferred.ndim
        shape = [
            dim if isinstance(dim, int) else declared_dim or dim_names.get(dim)
            for dim, declared_dim in zip(inferred.shape, declared_shape)
        ]
        return cls(name, spell(inferred), shape)


def _describe_dim(dim: int | ir.SymbolicDim) -> int | str | None:
    if not isinstance(dim, int):
        return dim.value
    return dim if dim >= 0 else None


class ModelInterface(NamedTuple):
    """The plain data that a `Signature` is built from."""

    inputs: list[NodeArg]
    overridable_initializers: list[NodeArg]
    outputs: list[NodeArg]
    intermediate_names: list[str]
    declarations: list[InputDeclaration]
    """Of the inputs and the overridable initializers."""


class Signature:
    def __init__(self, interface: ModelInterface) -> None:
        self.interface = interface
        self.inputs = interface.inputs
        self.overridable_initializers = interface.overridable_initializers
        self.outputs = interface.outputs
        self.sparse_output_indices = {index for index, arg in enumerate(self.outputs) if arg.type.startswith("sparse")}

        self.fetchable_names = [*(arg.name for arg in self.outputs), *interface.intermediate_names]
        """The names of the outputs, and then of the main graph's other values."""
        self._fetch_indices = {name: index for index, name in enumerate(self.fetchable_names)}
        self._output_indices = tuple(range(len(self.outputs)))

        self._default_feeds = dict.fromkeys(arg.name for arg in self.inputs if arg.type.startswith("optional"))
        self.has_optional_inputs = bool(self._default_feeds)
        self._required_names = frozenset(arg.name for arg in self.inputs if arg.name not in self._default_feeds)
        self.validators = {declared.name: create_feed_validator(declared) for declared in interface.declarations}
        self.feed_names = self.validators.keys()

    def validate_feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `feeds` converted to their inputs' types, with None for each omitted optional."""
        if not self._required_names <= feeds.keys():
            missing = [arg.name for arg in self.inputs if arg.name in self._required_names and arg.name not in feeds]
            raise ValueError(f"Required inputs ({missing}) are missing from input feed ({list(feeds)}).")
        if not feeds.keys() <= self.feed_names:
            unknown_name = next(name for name in feeds if name not in self.feed_names)
            raise InvalidArgument(f"The model has no input {unknown_name!r}. Its inputs are {list(self.feed_names)}.")
        return self._default_feeds | {name: self.validators[name](feed) for name, feed in feeds.items()}

    def convert_sparse_outputs(self, fetches: Sequence[int], results: Sequence[Any]) -> list[Any]:
        from tenonrt._api.sparse_tensor import SparseTensor

        return [
            SparseTensor.from_dense(result) if index in self.sparse_output_indices else result
            for index, result in zip(fetches, results)
        ]

    def get_fetch_indices(self, names: Sequence[str] | None) -> tuple[int, ...]:
        """Returns the indices of `names` in `fetchable_names`, or those of all outputs if there are no names."""
        if isinstance(names, str):
            raise make_bare_name_error(names)
        try:
            return tuple([self._fetch_indices[name] for name in names]) if names else self._output_indices
        except KeyError as error:
            raise InvalidArgument(
                f"The model has no output {error}, and its main graph has no other value of that name. "
                f"Its outputs are {[arg.name for arg in self.outputs]}."
            ) from None


def make_bare_name_error(name: str) -> TypeError:
    return TypeError(f"Output names come in a list: pass [{name!r}].")
