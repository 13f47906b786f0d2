"""A sample at one version of its operator, with one choice of dtypes, and the models that hold it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from tenonrt.plugin import DType
from tenonrt_testing.operands import Operand, UnrepresentableError
from tenonrt_testing.sample import Sample

OLDEST_OPSET = 7
_PREFERRED_DTYPES = [
    np.dtype(name) for name in ("float32", "int64", "int32", "uint8", "int8", "bool", "float64", "object")
]


@dataclass(frozen=True, eq=False)
class Variant:
    sample: Sample
    opset: int
    inputs: Sequence[Any]
    dtypes: Sequence[DType | None]

    def __repr__(self) -> str:
        return f"{self.sample} at opset {self.opset} on {', '.join(map(str, self.dtypes))}"

    def build_feeds(self, constants: Collection[int] = ()) -> dict[str, Any]:
        return {f"x{i}": value for i, value in enumerate(self.inputs) if value is not None and i not in constants}

    def build_model(self, *, symbolic: bool = False, constants: Collection[int] = ()) -> onnx.ModelProto:
        """Builds a one-node model with untyped outputs. The inputs indexed by `constants` are initializers."""
        sample = self.sample
        names = ["" if value is None else f"x{index}" for index, value in enumerate(self.inputs)]
        outputs = [f"y{index}" for index in range(sample.output_count)]
        node = helper.make_node(sample.op_type, names, outputs, "sample", domain=sample.domain)
        node.attribute.extend(_make_attribute(name, value) for name, value in sample.attributes.items())
        feeds = self.build_feeds(constants)
        graph = helper.make_graph(
            [node],
            "sample",
            [
                _make_value_info(name, feeds[name], dtype, symbolic)
                for name, dtype in zip(names, self.dtypes)
                if name in feeds
            ],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(self.inputs[index], names[index]) for index in constants],
        )
        opsets = [helper.make_opsetid(*item) for item in ({"": 21} | {sample.domain: self.opset}).items()]
        version = max(8, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        return helper.make_model(graph, opset_imports=opsets, ir_version=version)


def generate_variants(sample: Sample) -> list[Variant]:
    """Returns every dtype at the newest matching version, and the default dtypes at each older version."""
    all_variants: list[Variant] = []
    for opset, schema in _iterate_versions(sample):
        variants = list(_generate_typed_variants(sample, opset, schema))
        all_variants += variants[:1] if all_variants else variants
    if not all_variants:
        raise ValueError(f"No version of the operator takes the inputs, dtypes and attributes of {sample}.")
    return all_variants


@cache
def get_schema_history() -> dict[tuple[str, str], list[OpSchema]]:
    """The versions of each operator, by domain and name, newest first. Those replaced by opset 7 are left out."""
    history: dict[tuple[str, str], list[OpSchema]] = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: -schema.since_version):
        versions = history.setdefault((schema.domain, schema.name), [])
        if schema.domain or not versions or versions[-1].since_version > OLDEST_OPSET:
            versions.append(schema)
    return history


def get_allowed_dtypes(types: Collection[str], kind: str = "tensor") -> list[DType]:
    """Returns the element types of those `types` that are of `kind`, "tensor" or "seq", the common ones first."""
    names = [match[1] for text in types if text.startswith(kind) and (match := re.search(r"tensor\((\w+)", text))]
    codes = sorted(onnx.TensorProto.DataType.Value(name.upper()) for name in names)
    dtypes = [np.dtype(helper.tensor_dtype_to_np_dtype(code)) for code in codes]
    return [dtype for dtype in _PREFERRED_DTYPES if dtype in dtypes] + [
        dtype for dtype in dtypes if dtype not in _PREFERRED_DTYPES
    ]


def _iterate_versions(sample: Sample) -> Iterator[tuple[int, OpSchema | None]]:
    first, last = sample.opset_range
    if (sample.domain, sample.op_type) not in get_schema_history():
        yield first, None
    for schema in get_schema_history().get((sample.domain, sample.op_type), []):
        if schema.since_version <= last and not schema.deprecated and _matches_schema(sample, schema):
            yield max(schema.since_version, 1 if sample.domain else OLDEST_OPSET), schema
        if schema.since_version <= first:
            return


def _matches_schema(sample: Sample, schema: OpSchema) -> bool:
    required = {name for name, attribute in schema.attributes.items() if attribute.required}
    return (
        required <= sample.attributes.keys() <= schema.attributes.keys()
        and schema.min_input <= len(sample.operands) <= schema.max_input
        and schema.min_output <= sample.output_count <= schema.max_output
    )


def _generate_typed_variants(sample: Sample, opset: int, schema: OpSchema | None) -> Iterator[Variant]:
    variables: list[str | None] = []
    choices: dict[str | None, list[Any]] = {None: [None]}
    for index, operand in enumerate(sample.operands):
        if operand is None:
            variables.append(None)
            continue
        variable, allowed = _get_type_constraint(schema, index, operand, sample)
        variables.append(variable)
        requested = sample.dtypes.get(variable) or (index == 0 and sample.dtypes.get("")) or allowed
        supported = [dtype for dtype in requested if dtype in allowed and _supports_dtype(operand, dtype)]
        choices[variable] = [dtype for dtype in choices.get(variable, supported) if dtype in supported]
    if not all(choices.values()):
        return
    defaults = {variable: dtypes[0] for variable, dtypes in choices.items()}
    for assignment in [
        defaults,
        *(defaults | {name: dtype} for name, dtypes in choices.items() for dtype in dtypes[1:]),
    ]:
        dtypes = [assignment[variable] for variable in variables]
        rng = np.random.default_rng(0)
        inputs = [operand and operand.generate(dtype, rng) for operand, dtype in zip(sample.operands, dtypes)]
        yield Variant(sample, opset, inputs, dtypes)


def _get_type_constraint(
    schema: OpSchema | None, index: int, operand: Operand, sample: Sample
) -> tuple[str, list[DType]]:
    """An input's type variable and its dtypes. With no schema, the operands that are not NumPy arrays share "T"."""
    if schema is None:
        return (
            ("T", sample.dtypes.get("", _PREFERRED_DTYPES[:1]))
            if operand.dtype is None
            else (str(index), [operand.dtype])
        )
    formal = schema.inputs[min(index, len(schema.inputs) - 1)]
    allowed = get_allowed_dtypes(formal.types, "seq" if operand.is_sequence else "tensor")
    return formal.type_str if formal.is_homogeneous else str(index), allowed


def _supports_dtype(operand: Operand, dtype: DType) -> bool:
    if operand.dtype is not None:
        return operand.dtype == dtype
    with suppress(UnrepresentableError):
        operand.generate(dtype, np.random.default_rng(0))
        return True
    return False


def _make_attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, list) and not value:
        return helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS)
    return helper.make_attribute(name, numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value)


def _make_value_info(name: str, value: Any, dtype: Any, symbolic: bool) -> onnx.ValueInfoProto:
    code = helper.np_dtype_to_tensor_dtype(dtype)
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, code, None)
    return helper.make_tensor_value_info(name, code, [None] * value.ndim if symbolic else value.shape)
