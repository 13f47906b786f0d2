"""An `OrtCustomOp`: a library's definition of an operator, for certain types and opset versions."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_size_t, c_uint32
from typing import NamedTuple

from tenonrt.plugin import DType, InvalidArgument, TensorType, spell, type_name
from tenonrt_native.ffi import call_native, dereference, read_array
from tenonrt_native.tensors import to_dtype

_METHODS_BY_VERSION = {
    1: "CreateKernel GetName GetExecutionProviderType GetInputType GetInputTypeCount GetOutputType GetOutputTypeCount "
    "KernelCompute KernelDestroy",
    8: "GetInputCharacteristic GetOutputCharacteristic",
    13: "GetInputMemoryType",
    14: "GetVariadicInputMinArity GetVariadicInputHomogeneity GetVariadicOutputMinArity GetVariadicOutputHomogeneity",
    16: "CreateKernelV2 KernelComputeV2",
    17: "InferOutputShapeFn GetStartVersion GetEndVersion",
}
"""The struct's fields after `version`, by the API version that appended them. An older library's struct is shorter."""
_REQUIRED, _OPTIONAL, _VARIADIC = range(3)


class FormalParameter(NamedTuple):
    dtype: DType | None
    """None if any dtype is allowed."""
    characteristic: int
    """`_REQUIRED`, `_OPTIONAL` or `_VARIADIC`."""


class ParameterList(NamedTuple):
    """The formal inputs or the formal outputs."""

    role: str
    """`input` or `output`."""
    formals: Sequence[FormalParameter]
    variadic_min_arity: int
    is_homogeneous: bool

    def match_formals(self, is_present: Sequence[bool]) -> list[FormalParameter]:
        """Validates the arity of a node's inputs or outputs, and returns the formal parameter of each."""
        count = len(is_present)
        formal_count = len(self.formals)
        if self.formals and self.formals[-1].characteristic == _VARIADIC:
            min_count = formal_count - 1 + self.variadic_min_arity
            if count < min_count:
                raise InvalidArgument(f"it has {count} {self.role}s, but must have at least {min_count}")
        elif count > formal_count:
            raise InvalidArgument(f"it has {count} {self.role}s, but may have at most {formal_count}")
        for index, formal in enumerate(self.formals):
            if formal.characteristic == _REQUIRED and not (index < count and is_present[index]):
                raise InvalidArgument(f"its {self.role} {index} is required")
        return [self.formals[min(index, formal_count - 1)] for index in range(count)]


class CustomOp:
    def __init__(self, address: int) -> None:
        self.address = address
        self.methods = _read_methods(address)
        self.op_type = self._query_string("GetName")
        self.provider = self._query_string("GetExecutionProviderType") or "CPUExecutionProvider"
        self.start_version = self._query_int("GetStartVersion", default=1)
        self.end_version = self._query_int("GetEndVersion", default=(1 << 31) - 1)
        self.inputs = self._query_parameters("Input")
        self.outputs = self._query_parameters("Output")

    def infer_output_dtypes(self, inputs: Sequence[TensorType | None], declared: Sequence[DType | None]) -> list[DType]:
        """Rejects `inputs` that the kernel would misread. `declared` has the output dtypes that the model declares."""
        input_formals = self.inputs.match_formals([x is not None for x in inputs])
        self._validate_input_types(inputs, input_formals)
        generic_dtypes = [x.dtype for x, formal in zip(inputs, input_formals) if x is not None and formal.dtype is None]
        generic_dtype = generic_dtypes[0] if generic_dtypes else None
        output_formals = self.outputs.match_formals([True] * len(declared))
        dtypes = []
        for index, (formal, declared_dtype) in enumerate(zip(output_formals, declared)):
            if formal.characteristic == _VARIADIC and not self.outputs.is_homogeneous:
                candidates = (formal.dtype, declared_dtype, generic_dtype)
            else:
                candidates = (formal.dtype, generic_dtype, declared_dtype)
            dtype = next((candidate for candidate in candidates if candidate is not None), None)
            if dtype is None:
                raise InvalidArgument(f"the type of its output {index} cannot be inferred. Declare it in the model.")
            dtypes.append(dtype)
        return dtypes

    def _validate_input_types(self, inputs: Sequence[TensorType | None], formals: Sequence[FormalParameter]) -> None:
        for index, (x, formal) in enumerate(zip(inputs, formals)):
            if x is None:
                continue
            if not isinstance(x, TensorType):
                raise InvalidArgument(f"its input {index} is {spell(x)}, but a library takes only tensors")
            expected = formal.dtype
            if expected is None and formal.characteristic == _VARIADIC and self.inputs.is_homogeneous:
                first_variadic = inputs[len(self.inputs.formals) - 1]
                expected = first_variadic.dtype if first_variadic else None
            if expected is not None and x.dtype != expected:
                raise InvalidArgument(f"its input {index} is {spell(x)}, but must be {type_name(expected)}")

    def _query_string(self, method: str) -> str:
        if method not in self.methods:
            return ""
        string_address = call_native(self.methods[method], self.address)
        return ctypes.string_at(string_address).decode() if string_address else ""

    def _query_int(self, method: str, *arguments: int, default: int) -> int:
        if method not in self.methods:
            return default
        return c_int(call_native(self.methods[method], self.address, *arguments)).value

    def _query_parameters(self, role: str) -> ParameterList:
        formals = []
        for index in range(self._query_int(f"Get{role}TypeCount", default=0)):
            element_type = self._query_int(f"Get{role}Type", index, default=0)
            dtype = to_dtype(element_type) if element_type else None
            formals.append(
                FormalParameter(dtype, self._query_int(f"Get{role}Characteristic", index, default=_REQUIRED))
            )
        if not formals or formals[-1].characteristic != _VARIADIC:
            return ParameterList(role.lower(), formals, variadic_min_arity=0, is_homogeneous=False)
        min_arity = self._query_int(f"GetVariadic{role}MinArity", default=1)
        is_homogeneous = bool(self._query_int(f"GetVariadic{role}Homogeneity", default=1))
        return ParameterList(role.lower(), formals, min_arity, is_homogeneous)


def _read_methods(address: int) -> dict[str, int]:
    """The non-null function pointers of the `OrtCustomOp` at `address`, by field name."""
    version = max(dereference(c_uint32, address).value, 1)
    names = []
    for since_version, appended_names in _METHODS_BY_VERSION.items():
        if since_version <= version:
            names += appended_names.split()
    pointers = read_array(c_size_t, address + 8, len(names))
    return {name: pointer for name, pointer in zip(names, pointers) if pointer}
