"""Translates between the names that ONNX, NumPy and torch have for element types."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from tenonrt._api.signature import NodeArg
from tenonrt.session import InferenceSession

_TYPES = {
    f"tensor({data_type.name.lower()})": data_type for data_type in ir.DataType if data_type != ir.DataType.UNDEFINED
}


class TypeHelper:
    """An `ort_type` is text such as `tensor(float)`. A type with no counterpart is a `ValueError`."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _find_type(ort_session.get_inputs(), name, "input")

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _find_type(ort_session.get_outputs(), name, "output")

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        if ort_type not in _TYPES:
            raise ValueError(f"{ort_type} is not the type of a tensor.")
        return int(_TYPES[ort_type])

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _to_scalar_type(ir.DataType(TypeHelper.ort_type_to_onnx_type(ort_type)).numpy())

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        import torch

        name = np.dtype(numpy_type).name
        torch_type = getattr(torch, name, None)
        if not isinstance(torch_type, torch.dtype):
            raise ValueError(f"torch has no type for NumPy's {name}.")
        return torch_type

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        name = str(torch_type).removeprefix("torch.")
        try:
            return _to_scalar_type(np.dtype(getattr(ml_dtypes, name, name)))
        except TypeError:
            raise ValueError(f"NumPy has no type for {torch_type}.") from None

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return _map_io_types(ort_session, TypeHelper.ort_type_to_onnx_type)

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _map_io_types(ort_session, TypeHelper.ort_type_to_numpy_type)

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _map_io_types(ort_session, TypeHelper.ort_type_to_torch_type)


def _find_type(arguments: Iterable[NodeArg], name: str, role: str) -> str:
    types = {argument.name: argument.type for argument in arguments}
    if name not in types:
        raise ValueError(f"The model has no {role} {name!r}. Its {role}s are {list(types)}.")
    return types[name]


def _to_scalar_type(dtype: np.dtype[Any]) -> type:
    return bool if dtype.kind == "b" else dtype.type


def _map_io_types(session: InferenceSession, convert: Callable[[str], Any]) -> dict[str, Any]:
    return {argument.name: convert(argument.type) for argument in (*session.get_inputs(), *session.get_outputs())}
