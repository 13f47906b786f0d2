"""The parts of onnxruntime's API that tenonrt omits. Errors, the migration guide and the API coverage test use this."""

from __future__ import annotations

import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from typing import NoReturn

from tenonrt_compat.wheel import TOOL_PACKAGES

_REASONS = {
    "quantize_qdq_matmul_2bits": "onnxruntime's writes 4-bit codes. Use `quantize_qdq_matmul_4bits`.",
    "pack_fp4_weights_*": "It writes the weight layout of onnxruntime's own CUDA kernels.",
    """ModelCompiler ModelPackage* OrtCompile* OrtEpContextData* OrtExternalInitializerInfo get_compatibility_info_*
    get_model_compatibility_* SessionOptions.*_ep_context_data_read_func""": (
        "They hold models that a vendor's provider compiled ahead of time. tenonrt keeps machine code in its cache."
    ),
    """*register_execution_provider_library OrtEpDevice OrtHardwareDevice* OrtDeviceEp* OrtExecutionProvider*
    OrtSyncStream get_ep_devices get_hardware_device* InferenceSession.get_input_epdevices
    InferenceSession.set_ep_dynamic_options SessionOptions.add_provider* SessionOptions.has_providers
    SessionOptions.set_provider_selection_*""": (
        "They serve native provider libraries and their devices. Here a provider is a plugin, named in `providers`."
    ),
    "opkernel get_all_opkernel_def get_registered_ep_kernel_defs InferenceSession.?et_tuning_results": (
        "Kernels are generated for each model, so there is no list of them to read or to tune."
    ),
    "InferenceSession.create_ortvalue_*": (
        "They allocate where only a session can, as on WebGPU. Use `OrtValue.ortvalue_from_shape_and_type`."
    ),
    "Sparse*View SparseTensor.*blocksparse*": (
        "No operator takes a block-sparse tensor. `as_coo_view` and `as_csrc_view` give the other views."
    ),
    "set_default_logger_callback": "Add a handler to the logger named `tenonrt`.",
    "SessionOptions.set_load_cancellation_flag": "A load runs in Python, so Ctrl-C stops it.",
    """SessionObjectInitializer get_default_session_options get_session_initializer
    import_capi_exception OrtValue(* SparseTensor(* OrtDevice(c_ort_device=) onnxruntime.capi.build_and_package_info
    onnxruntime.capi.onnxruntime_collect_build_info onnxruntime.capi.onnxruntime_validation""": (
        "They join onnxruntime's Python classes to its extension module. Use the public classes and their factories."
    ),
}
UNSUPPORTED = {tuple(patterns.split()): reason for patterns, reason in _REASONS.items()}
"""Maps glob patterns of modules, names, members and constructor parameters to the reason for omitting them."""


def find_reason(name: str) -> str | None:
    for patterns, reason in UNSUPPORTED.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            return reason
    return None


def format_table() -> str:
    lines = ["| left out | why, and what to use |", "| --- | --- |"]
    for patterns, reason in UNSUPPORTED.items():
        names = ", ".join(f"`{pattern}`" for pattern in patterns)
        lines.append(f"| {names} | {reason} |")
    return "\n".join(lines)


def _format_error(name: str, reason: str | None) -> str:
    return f"tenonrt replaces onnxruntime here, and does not support {name}. {reason}"


def create_module_getattr(module_name: str) -> Callable[[str], NoReturn]:
    """A module `__getattr__` that explains why an unsupported name is missing."""

    def raise_attribute_error(name: str) -> NoReturn:
        reason = find_reason(name) or find_reason(f"{module_name}.{name}")
        if reason:
            raise AttributeError(_format_error(name, reason))
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")

    return raise_attribute_error


class UnsupportedModuleFinder(Loader):
    """The last `sys.meta_path` finder. It fails only on load, so that `importlib.util.find_spec` never raises."""

    def __init__(self, has_wheel: bool) -> None:
        self._has_wheel = has_wheel

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if self._find_error_message(name) else None

    def create_module(self, spec: ModuleSpec) -> NoReturn:
        raise ImportError(self._find_error_message(spec.name), name=spec.name)

    def _find_error_message(self, name: str) -> str | None:
        package, _, submodule = name.partition(".")
        if package != "onnxruntime":
            return None
        if not self._has_wheel and submodule.partition(".")[0] in TOOL_PACKAGES:
            return (
                f"tenonrt replaces onnxruntime here, and imports {name} from onnxruntime's wheel, which is not "
                "installed. Run `pip install onnxruntime`, without tenonrt_compat.SITE on PYTHONPATH."
            )
        reason = find_reason(name)
        return _format_error(name, reason) if reason else None

    def exec_module(self, module: object) -> None:
        """Never reached."""


def install_unsupported_module_finder(has_wheel: bool) -> None:
    sys.meta_path.append(UnsupportedModuleFinder(has_wheel))
