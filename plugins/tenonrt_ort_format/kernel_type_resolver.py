"""The kernel type resolver of a `.ort` file, which lets an onnxruntime build without schemas select kernels.

A kernel is registered for types of its operator's type variables, so the file lists where each variable occurs.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import onnx

# The type variables of operators that onnx has no schema for, as "inputs > outputs". A dash is an argument that adds
# no variable. Any other such operator has T as its first input, and its kernels depend on nothing else.
_OPERATORS_BY_TYPE_VARIABLES = {
    "T1 > T2": "GridSample MurmurHash3 QuantizeLinear",
    "T1 T2": "DequantizeLinear DynamicQuantizeMatMul MatMulBnb4",
    "T1 T2 > T3": "MatMulInteger16 MatMulIntegerToFloat",
    "T1 T2 T3": "MatMulFpQ4",
    "T1 T2 T3 - - T4": "QAttention",
    "T1 T2 - T3 T4": "MatMulNBits",
    "T1 - T2": "CropAndResize",
    "T1 - - T2 - - - - T4 > T3": "QLinearConv",
    "T1 Tind > T2": "GatherBlockQuantized GatherPacked",
    "TA T - TB - - TC - TYZ > TY": "QGemm",
    "T M": "BranchwiseRMSNorm HyperConnectionPreMix MRotaryEmbedding RotaryEmbedding ScaledSiLU",
    "T - M": "HyperConnectionPostMix VarlenCausalConvWithState",
    "T TF": "LinearAttentionGate MoEGroupRouter",
    "T - - TI TG - TS": "GatedDeltaNet",
    "F > I": "DynamicTimeWarping",
    "M": "NGramHashMapping",
    "M - - S": "VarlenNGramHashMapping",
    "T T1": "SparseToDenseMatMul WordConvEmbedding",
    "T T2 - - T1": "DynamicQuantizeLSTM",
    "T Tind": "DynamicSlice GatherND",
    "T V > - U": "LayerNormalization SimplifiedLayerNormalization",
    "T axis": "ExpandDims",
    "T - T1 T2 - - - - - - - - - - - T4": "QMoE",
    "T - - - - M": "SparseAttention",
    "T - - - - M - - - - - - T_KV_SCALE > - T_CACHE": "GroupQueryAttention",
    "- - - T": "GreedySearch Sampling",
    "- - - - - T": "BeamSearch WhisperBeamSearch",
    "Tid T": "NGramRepeatBlock",
    "> T": "EmbedLayerNormalization QEmbedLayerNormalization QLinearWhere",
}


class Argument(NamedTuple):
    is_output: int
    formal_index: int


class OperatorSignature(NamedTuple):
    id: str
    since_version: int
    formal_input_count: int | None
    """None if each of a node's inputs has its own formal parameter."""
    default_attributes: list[onnx.AttributeProto]
    variables: dict[str, list[Argument]]
    """The formal parameters in which each type variable occurs."""

    def get_input_counts(self, input_count: int) -> list[int]:
        """How many of a node's inputs each formal parameter takes. The last takes all that remain."""
        if self.formal_input_count is None:
            return [1] * input_count
        if self.formal_input_count == 0:
            return []
        leading_count = self.formal_input_count - 1
        counts = [1 if index < input_count else 0 for index in range(leading_count)]
        return [*counts, max(input_count - leading_count, 0)]


@cache
def get_operator_signature(domain: str, op_type: str, opset: int) -> OperatorSignature:
    if not onnx.defs.has(op_type, opset, domain):
        return OperatorSignature(f"{domain}:{op_type}:1", 1, None, [], _get_listed_variables(op_type))
    schema = onnx.defs.get_schema(op_type, opset, domain)
    defaults = [attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.name]
    since = schema.since_version
    return OperatorSignature(
        f"{domain}:{op_type}:{since}", since, len(schema.inputs), defaults, _get_schema_variables(schema)
    )


def build_resolver(signatures: Iterable[OperatorSignature]) -> dict[str, Any]:
    """Operators and variables are sorted, since onnxruntime finds both by binary search."""
    variables = {signature.id: signature.variables for signature in signatures}
    return {"operators": [{"id": name, "variables": _convert_variables(variables[name])} for name in sorted(variables)]}


def _get_listed_variables(op_type: str) -> dict[str, list[Argument]]:
    spec = next((spec for spec, op_types in _OPERATORS_BY_TYPE_VARIABLES.items() if op_type in op_types.split()), "T")
    variables: dict[str, list[Argument]] = {}
    for is_output, names in enumerate(spec.split(">")):
        for index, name in enumerate(names.split()):
            if name != "-":
                variables.setdefault(name, []).append(Argument(is_output, index))
    return variables


def _get_schema_variables(schema: onnx.defs.OpSchema) -> dict[str, list[Argument]]:
    """A kernel may constrain a formal parameter by its name or by its type variable, so both are listed."""
    type_variables = {constraint.type_param_str for constraint in schema.type_constraints}
    variables: dict[str, list[Argument]] = {}
    for is_output, formals in enumerate((schema.inputs, schema.outputs)):
        for index, formal in enumerate(formals):
            names = [formal.name]
            if formal.type_str in type_variables and formal.type_str != formal.name:
                names.append(formal.type_str)
            for name in names:
                variables.setdefault(name, []).append(Argument(is_output, index))
    return variables


def _convert_variables(variables: dict[str, list[Argument]]) -> list[dict[str, Any]]:
    records = []
    for name in sorted(variables):
        arguments = [{"is_output": is_output, "index": index} for is_output, index in variables[name]]
        records.append({"name": name, "arguments": arguments})
    return records
