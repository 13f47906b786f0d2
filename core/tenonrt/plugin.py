"""The public API for plugins. Arithmetic on symbolic dims is in `tenonrt.dims`."""

from __future__ import annotations

from functools import cached_property as lazy
from typing import TYPE_CHECKING

from tenonrt._config.locks import InterruptibleLock
from tenonrt._config.run_context import Run, current_run
from tenonrt._config.settings import SessionSettings
from tenonrt._config.shared_allocators import shared_allocators
from tenonrt._memory.arena import Arena, Lease, Unpooled
from tenonrt._memory.arena_config import ArenaExtendStrategy, OrtArenaCfg
from tenonrt._memory.device import (
    ARRAY_DATA_FIELD,
    CACHE_LINE,
    HOST,
    Allocator,
    Block,
    Device,
    DeviceKind,
    Host,
    Memory,
    address_of,
    aligned_bytes,
)
from tenonrt._plugins.executable import AllocatingCall, BaseExecutable, Call, DirectCall, Entry, Executable, WholePlan
from tenonrt._plugins.hook_marker import hookimpl
from tenonrt._shapes.containers import (
    MapType,
    OptionalType,
    SequenceType,
    ValueType,
    spell,
    type_of,
    without_shape,
)
from tenonrt._shapes.guards import (
    assume_at_least,
    assume_equal,
    is_unknown,
    require_at_least,
    require_equal,
    unknown_dim,
)
from tenonrt._shapes.symbolic import Dim, Symbol
from tenonrt._shapes.types import (
    DType,
    Shape,
    TensorType,
    axis_index,
    axis_indices,
    broadcast_shapes,
    elements,
    integers,
    like_broadcast,
    like_input,
    require_broadcastable,
    type_name,
)
from tenonrt._support.lazy_exports import add_lazy_exports
from tenonrt._support.liveness import compute_last_uses
from tenonrt.errors import Error, InvalidArgument, Unknown
from tenonrt.options import GraphOptimizationLevel

if TYPE_CHECKING:
    from tenonrt._formats.flatbuffer_schema import FlatBufferField, FlatBufferSchema
    from tenonrt._formats.format import ModelFormat, ModelSource
    from tenonrt._formats.onnx.reader import from_proto
    from tenonrt._graph.node import Node
    from tenonrt._graph.partition import Partition
    from tenonrt._graph.rewriter import Rewrite
    from tenonrt._graph.shape_inference import with_contents
    from tenonrt._graph.traversal import (
        compute_backward_slice,
        get_model_graphs,
        get_root_graphs,
        graphs_in,
        nodes_needed,
        subgraphs_of,
        values_defined,
        values_read,
    )
    from tenonrt._memory.weights import Packing, Weight
    from tenonrt._ops.builder import Builder
    from tenonrt._ops.declarations import Formal
    from tenonrt._ops.libraries import LibraryFormat
    from tenonrt._ops.namespace import (
        DIVISION_FAULT,
        FLOAT_FUNCTIONS,
        INDEX_FAULT,
        Array,
        Namespace,
        Turn,
        reduction_identity,
    )
    from tenonrt._ops.numpy_namespace import NUMPY, NumpyNamespace
    from tenonrt._ops.operator import Operator, operator, operators_in
    from tenonrt._ops.random import new_generator
    from tenonrt._ops.subgraph import Subgraph
    from tenonrt._ops.type_namespace import Outline
    from tenonrt._planning.assignments import Assignment
    from tenonrt._plugins.claim import Claim
    from tenonrt._plugins.hookspecs import CONTRACT_VERSION
    from tenonrt._plugins.partition_export import node_model, partition_model
    from tenonrt._plugins.pass_manager import EVERY_NODE, Pass
    from tenonrt._plugins.provider import Provider
    from tenonrt._plugins.provider_factory import ProviderFactory, ProviderSettings
    from tenonrt._plugins.registry import Plugin, conflicts, installed_plugins
    from tenonrt._shapes.constraints import exact_quotient, require_choice, require_shape
    from tenonrt._shapes.ir_types import from_ir
    from tenonrt._support.atomic_write import replacing
    from tenonrt._support.cache_directory import (
        CACHE_NAMES,
        evict_cache_files,
        get_cache_directory,
        get_cache_size_limit,
        list_cache_files,
        locate_cache,
    )
    from tenonrt._support.codebooks import FP4_CODEBOOK, NF4_CODEBOOK
    from tenonrt._support.deferred_sympy import defer_sympy_import

# A provider's run-time code imports this module too, and a cached plan runs without onnx.
add_lazy_exports(
    __name__,
    {
        "tenonrt._formats.flatbuffer_schema": "FlatBufferField FlatBufferSchema",
        "tenonrt._formats.format": "ModelFormat ModelSource",
        "tenonrt._formats.onnx.reader": "from_proto",
        "tenonrt._graph.node": "Node",
        "tenonrt._graph.partition": "Partition",
        "tenonrt._graph.rewriter": "Rewrite",
        "tenonrt._graph.shape_inference": "with_contents",
        "tenonrt._graph.traversal": "compute_backward_slice get_model_graphs get_root_graphs graphs_in nodes_needed "
        "subgraphs_of values_defined values_read",
        "tenonrt._memory.weights": "Packing Weight",
        "tenonrt._ops.builder": "Builder",
        "tenonrt._ops.declarations": "Formal",
        "tenonrt._ops.libraries": "LibraryFormat",
        "tenonrt._ops.namespace": "DIVISION_FAULT FLOAT_FUNCTIONS INDEX_FAULT Array Namespace Turn reduction_identity",
        "tenonrt._ops.numpy_namespace": "NUMPY NumpyNamespace",
        "tenonrt._ops.operator": "Operator operator operators_in",
        "tenonrt._ops.random": "new_generator",
        "tenonrt._ops.subgraph": "Subgraph",
        "tenonrt._ops.type_namespace": "Outline",
        "tenonrt._planning.assignments": "Assignment",
        "tenonrt._plugins.claim": "Claim",
        "tenonrt._plugins.hookspecs": "CONTRACT_VERSION",
        "tenonrt._plugins.partition_export": "node_model partition_model",
        "tenonrt._plugins.pass_manager": "EVERY_NODE Pass",
        "tenonrt._plugins.provider": "Provider",
        "tenonrt._plugins.provider_factory": "ProviderFactory ProviderSettings",
        "tenonrt._plugins.registry": "Plugin conflicts installed_plugins",
        "tenonrt._shapes.constraints": "exact_quotient require_choice require_shape",
        "tenonrt._shapes.ir_types": "from_ir",
        "tenonrt._support.atomic_write": "replacing",
        "tenonrt._support.cache_directory": "CACHE_NAMES evict_cache_files get_cache_directory get_cache_size_limit "
        "list_cache_files locate_cache",
        "tenonrt._support.codebooks": "FP4_CODEBOOK NF4_CODEBOOK",
        "tenonrt._support.deferred_sympy": "defer_sympy_import",
    },
)

__all__ = [
    "ARRAY_DATA_FIELD",
    "CACHE_LINE",
    "CACHE_NAMES",
    "CONTRACT_VERSION",
    "DIVISION_FAULT",
    "EVERY_NODE",
    "FLOAT_FUNCTIONS",
    "FP4_CODEBOOK",
    "HOST",
    "INDEX_FAULT",
    "NF4_CODEBOOK",
    "NUMPY",
    "AllocatingCall",
    "Allocator",
    "Arena",
    "ArenaExtendStrategy",
    "Array",
    "Assignment",
    "BaseExecutable",
    "Block",
    "Builder",
    "Call",
    "Claim",
    "DType",
    "Device",
    "DeviceKind",
    "Dim",
    "DirectCall",
    "Entry",
    "Error",
    "Executable",
    "FlatBufferField",
    "FlatBufferSchema",
    "Formal",
    "GraphOptimizationLevel",
    "Host",
    "InterruptibleLock",
    "InvalidArgument",
    "Lease",
    "LibraryFormat",
    "MapType",
    "Memory",
    "ModelFormat",
    "ModelSource",
    "Namespace",
    "Node",
    "NumpyNamespace",
    "Operator",
    "OptionalType",
    "OrtArenaCfg",
    "Outline",
    "Packing",
    "Partition",
    "Pass",
    "Plugin",
    "Provider",
    "ProviderFactory",
    "ProviderSettings",
    "Rewrite",
    "Run",
    "SequenceType",
    "SessionSettings",
    "Shape",
    "Subgraph",
    "Symbol",
    "TensorType",
    "Turn",
    "Unknown",
    "Unpooled",
    "ValueType",
    "Weight",
    "WholePlan",
    "add_lazy_exports",
    "address_of",
    "aligned_bytes",
    "assume_at_least",
    "assume_equal",
    "axis_index",
    "axis_indices",
    "broadcast_shapes",
    "compute_backward_slice",
    "compute_last_uses",
    "conflicts",
    "current_run",
    "defer_sympy_import",
    "elements",
    "evict_cache_files",
    "exact_quotient",
    "from_ir",
    "from_proto",
    "get_cache_directory",
    "get_cache_size_limit",
    "get_model_graphs",
    "get_root_graphs",
    "graphs_in",
    "hookimpl",
    "installed_plugins",
    "integers",
    "is_unknown",
    "lazy",
    "like_broadcast",
    "like_input",
    "list_cache_files",
    "locate_cache",
    "new_generator",
    "node_model",
    "nodes_needed",
    "operator",
    "operators_in",
    "partition_model",
    "reduction_identity",
    "replacing",
    "require_at_least",
    "require_broadcastable",
    "require_choice",
    "require_equal",
    "require_shape",
    "shared_allocators",
    "spell",
    "subgraphs_of",
    "type_name",
    "type_of",
    "unknown_dim",
    "values_defined",
    "values_read",
    "with_contents",
    "without_shape",
]
