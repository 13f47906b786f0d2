"""LoRA adapters: named tensors that a run feeds to a model's overridable initializers."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tenonrt._api.ort_value import OrtValue
from tenonrt._formats.adapter_file import FORMAT_VERSION, AdapterFile, read_adapter_file, write_adapter_file
from tenonrt.errors import BindingError, Error, to_runtime_error

_VERSION_RANGE = range(-(1 << 31), 1 << 31)


class LoraAdapter:
    """The parameters of an adapter file, for `RunOptions.add_active_adapter`."""

    def __init__(self) -> None:
        self.parameters: Mapping[str, NDArray[Any]] = {}

    def Load(self, file_path: str | os.PathLike[str]) -> None:
        """Reads the whole file, which may then change."""
        self.parameters = AdapterFormat.read_adapter(file_path)._contents.parameters


LoraAdapter.__module__ = "tenonrt"  # Pickles store this name, so it must not follow the private layout.


class AdapterFormat:
    """The contents of an adapter file. As in onnxruntime, each of its errors is also a `RuntimeError`."""

    def __init__(self, adapter: AdapterFormat | None = None) -> None:
        self._contents: AdapterFile = AdapterFile(0, 0, {}) if adapter is None else adapter._contents

    @staticmethod
    def read_adapter(file_path: str | os.PathLike[str]) -> AdapterFormat:
        adapter = AdapterFormat()
        with _convert_errors():
            adapter._contents = read_adapter_file(Path(file_path))
        return adapter

    def export_adapter(self, file_path: str | os.PathLike[str]) -> None:
        with _convert_errors():
            write_adapter_file(Path(file_path), self._contents)

    def get_format_version(self) -> int:
        return FORMAT_VERSION

    def get_adapter_version(self) -> int:
        return self._contents.adapter_version

    def set_adapter_version(self, adapter_version: int) -> None:
        self._contents = self._contents._replace(adapter_version=_validate_version("adapter_version", adapter_version))

    def get_model_version(self) -> int:
        return self._contents.model_version

    def set_model_version(self, model_version: int) -> None:
        self._contents = self._contents._replace(model_version=_validate_version("model_version", model_version))

    def get_parameters(self) -> dict[str, OrtValue]:
        return {name: OrtValue(array) for name, array in self._contents.parameters.items()}

    def set_parameters(self, params: Mapping[str, OrtValue]) -> None:
        """Tensors in main memory are not copied."""
        for name, value in params.items():
            if not isinstance(name, str) or not isinstance(value, OrtValue):
                raise BindingError(f"params must map names to OrtValues, not {name!r} to {type(value).__name__}.")
        self._contents = self._contents._replace(parameters={name: value.numpy() for name, value in params.items()})


def _validate_version(name: str, version: int) -> int:
    version = operator.index(version)
    if version not in _VERSION_RANGE:
        raise BindingError(f"{name} must be a 32-bit integer, not {version}.")
    return version


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise to_runtime_error(error) from None
