"""tenonrt under onnxruntime's name, with what packages expect of onnxruntime besides its API."""

from __future__ import annotations

import os
from functools import wraps
from typing import TYPE_CHECKING, Any

import tenonrt
from tenonrt_compat import extension_classes as _extension_classes
from tenonrt_compat.unsupported_api import create_module_getattr, install_unsupported_module_finder
from tenonrt_compat.wheel import find_wheel_directory

from . import capi as capi

_LAZY_NAMES = (
    "apply_passes backend check_model compile_model get_available_passes load_model optimize_model save_model to_proto"
).split()
"""These import onnx. The other names are globals, so that star imports of this module get them."""

if TYPE_CHECKING:
    from tenonrt import *
else:
    globals().update({name: getattr(tenonrt, name) for name in tenonrt.__all__ if name not in _LAZY_NAMES})

__version__ = version = "1.32.0"
package_name = "onnxruntime"
cuda_version = ""
_raise_attribute_error = create_module_getattr(__name__)


def __getattr__(name: str) -> Any:
    return getattr(tenonrt, name) if name in tenonrt.__all__ else _raise_attribute_error(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *tenonrt.__all__})


# The stand-in's own `capi` comes first, so the wheel's tools import that, and never the native extension module.
_wheel_directory = find_wheel_directory()
if _wheel_directory:
    __path__.append(_wheel_directory)  # noqa: F405
install_unsupported_module_finder(has_wheel=_wheel_directory is not None)

Fail = tenonrt.errors.OrtFail  # type: ignore[misc, assignment]
InvalidArgument = tenonrt.errors.OrtInvalidArgument  # type: ignore[misc, assignment]
InvalidGraph = tenonrt.errors.OrtInvalidGraph  # type: ignore[misc, assignment]
IOBinding = _extension_classes.IOBinding  # type: ignore[misc]
SessionIOBinding = _extension_classes.SessionIOBinding


class InferenceSession(tenonrt.InferenceSession):  # type: ignore[no-redef]
    _model_path: str | None = None

    @wraps(tenonrt.InferenceSession.__init__)  # type: ignore[misc]
    def __init__(self, path_or_bytes: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(path_or_bytes, *arguments, **keywords)
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)

    @property
    def _sess(self) -> Any:
        """It is not cached, since a reference cycle would delay freeing the session."""
        return vars(self).get("_sess", _extension_classes.SessionHandle(self))

    @_sess.setter
    def _sess(self, value: Any) -> None:
        vars(self)["_sess"] = value

    @_sess.deleter
    def _sess(self) -> None:
        vars(self).pop("_sess", None)

    def io_binding(self) -> tenonrt.IOBinding:
        return _extension_classes.IOBinding(self)


def get_build_info() -> str:  # type: ignore[no-redef]
    return f"ORT Build Info: {tenonrt.get_build_info()}"


def get_version_string() -> str:  # type: ignore[no-redef]
    return __version__


def disable_telemetry_events() -> None:
    """tenonrt has no telemetry."""


def enable_telemetry_events() -> None:
    """tenonrt has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """CuPy finds the CUDA libraries itself."""


def has_collective_ops() -> bool:
    return False
