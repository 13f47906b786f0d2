"""An ONNX inference runtime with onnxruntime's API. Plugin authors start from `tenonrt.plugin`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tenonrt._api.build_info import (
    get_all_operator_schema,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    print_debug_info,
)
from tenonrt._api.signature import ModelMetadata, NodeArg
from tenonrt._config.logging import set_default_logger_severity, set_default_logger_verbosity
from tenonrt._config.thread_pools import set_global_thread_pool_sizes
from tenonrt._memory.arena_config import ArenaExtendStrategy, OrtArenaCfg
from tenonrt._support.lazy_exports import add_lazy_exports
from tenonrt.errors import (
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from tenonrt.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from tenonrt.session import InferenceSession

if TYPE_CHECKING:
    from tenonrt import backend
    from tenonrt._api.allocators import (
        create_and_register_allocator,
        create_and_register_allocator_v2,
        get_registered_allocator,
        register_allocator,
        unregister_allocator,
    )
    from tenonrt._api.graph_assignment import OrtEpAssignedNode, OrtEpAssignedSubgraph
    from tenonrt._api.io_binding import IOBinding
    from tenonrt._api.lora import AdapterFormat, LoraAdapter
    from tenonrt._api.memory_info import (
        OrtAllocatorType,
        OrtDevice,
        OrtDeviceMemoryType,
        OrtDeviceVendorId,
        OrtMemoryInfo,
        OrtMemoryInfoDeviceType,
        OrtMemType,
    )
    from tenonrt._api.model_compiler import compile_model
    from tenonrt._api.model_io import check_model, load_model, save_model
    from tenonrt._api.optimizer import apply_passes, get_available_passes, optimize_model
    from tenonrt._api.ort_value import OrtValue, OrtValueVector, copy_tensors
    from tenonrt._api.provider_arguments import check_and_normalize_provider_args
    from tenonrt._api.sparse_tensor import OrtSparseFormat, SparseTensor
    from tenonrt._formats.onnx.serializer import to_proto
    from tenonrt._ops.random import set_seed

add_lazy_exports(
    __name__,
    {
        "tenonrt": "backend",
        "tenonrt._api.allocators": "create_and_register_allocator create_and_register_allocator_v2 "
        "get_registered_allocator register_allocator unregister_allocator",
        "tenonrt._api.graph_assignment": "OrtEpAssignedNode OrtEpAssignedSubgraph",
        "tenonrt._api.io_binding": "IOBinding",
        "tenonrt._api.lora": "AdapterFormat LoraAdapter",
        "tenonrt._api.memory_info": "OrtAllocatorType OrtDevice OrtDeviceMemoryType OrtDeviceVendorId OrtMemoryInfo "
        "OrtMemoryInfoDeviceType OrtMemType",
        "tenonrt._api.model_compiler": "compile_model",
        "tenonrt._api.model_io": "check_model load_model save_model",
        "tenonrt._api.optimizer": "apply_passes get_available_passes optimize_model",
        "tenonrt._api.ort_value": "OrtValue OrtValueVector copy_tensors",
        "tenonrt._api.provider_arguments": "check_and_normalize_provider_args",
        "tenonrt._api.sparse_tensor": "OrtSparseFormat SparseTensor",
        "tenonrt._formats.onnx.serializer": "to_proto",
        "tenonrt._ops.random": "set_seed",
    },
)

__version__ = get_version_string()
__all__ = [
    "AdapterFormat",
    "ArenaExtendStrategy",
    "EPFail",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "LoraAdapter",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtSparseFormat",
    "OrtValue",
    "OrtValueVector",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "SparseTensor",
    "apply_passes",
    "backend",
    "check_and_normalize_provider_args",
    "check_model",
    "compile_model",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "get_all_operator_schema",
    "get_all_providers",
    "get_available_passes",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_registered_allocator",
    "get_version_string",
    "load_model",
    "optimize_model",
    "print_debug_info",
    "register_allocator",
    "save_model",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "to_proto",
    "unregister_allocator",
]
