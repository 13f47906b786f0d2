"""Computes a sample's expected outputs with onnxruntime, onnx.reference, or the sample's own function."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from tenonrt.plugin import DType
from tenonrt_testing.comparison import assert_matches
from tenonrt_testing.operands import is_float
from tenonrt_testing.variants import Variant


def create_onnxruntime_session(model: onnx.ModelProto) -> Any:
    """The session has no optimization and one thread."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)


def run_onnxruntime(model: onnx.ModelProto, feeds: Mapping[str, Any]) -> list[Any]:
    """Returns the outputs of `model`, with no optimization and on one thread."""
    return create_onnxruntime_session(model).run(None, feeds)


def run_reference(model: onnx.ModelProto, feeds: Mapping[str, Any]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    return list(ReferenceEvaluator(model).run(None, dict(feeds)))


ORACLES: dict[str, Callable[[onnx.ModelProto, Mapping[str, Any]], list[Any]]] = {
    "onnxruntime": run_onnxruntime,
    "reference": run_reference,
}


def compute_expected_outputs(variant: Variant) -> list[Any]:
    """Raises `AssertionError` if the oracles disagree, or if neither runs `variant`."""
    dtypes = _infer_output_dtypes(variant)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        if variant.sample.expected_function is None:
            return _query_oracles(variant, dtypes)
        outputs = variant.sample.expected_function(*variant.inputs)
        return list(map(_to_output, outputs if isinstance(outputs, tuple) else [outputs], dtypes))


def _query_oracles(variant: Variant, dtypes: Sequence[DType | None]) -> list[Any]:
    # The oracles round 16-bit floats after every step, so float32 is tried first for those.
    has_16_bit_float = any(dtype is not None and is_float(dtype) and dtype.itemsize == 2 for dtype in variant.dtypes)
    if has_16_bit_float and variant.sample.domain == "com.microsoft":
        # onnx has no schema, so only onnxruntime knows which outputs to narrow again.
        with suppress(Exception):
            dtypes = [output.dtype for output in run_onnxruntime(variant.build_model(), variant.build_feeds())]
    widened = _widen_variant(variant)
    failures = []
    for attempt in [widened, variant] if has_16_bit_float else [variant, widened]:
        results = []
        for name in [variant.sample.oracle] if variant.sample.oracle else ORACLES:
            try:
                results.append(_run_oracle(name, attempt, dtypes))
            except Exception as error:
                failures.append(f"{name}: {str(error)[:200]}")
        if len(results) > 1:
            description = (
                "the oracles differ, so cite the specification: onnxruntime's result, against the reference's,"
            )
            assert_matches(results[0], results[1], variant.sample.tolerance, description)
        if results:
            return results[-1]
    raise AssertionError(f"no oracle runs it, so give the answer by the specification: {failures[:2]}")


def _run_oracle(oracle: str, variant: Variant, dtypes: Sequence[DType | None]) -> list[Any]:
    outputs = ORACLES[oracle](
        variant.build_model(), {name: _copy_value(value) for name, value in variant.build_feeds().items()}
    )
    if oracle == "onnxruntime" and any(
        getattr(dtype, "name", "").startswith("float8") for dtype in _infer_output_dtypes(variant)
    ):
        raise TypeError("it returns an 8-bit float as an integer")
    return list(map(_to_output, outputs, dtypes))


def _copy_value(value: Any) -> Any:
    return [item.copy() for item in value] if isinstance(value, list) else value.copy()


def _widen_variant(variant: Variant) -> Variant:
    """Replaces low-precision floats with float32 or, if there are none, integers with int64."""
    low_precision = [dtype for dtype in variant.dtypes if dtype is not None and is_float(dtype) and dtype.itemsize < 4]
    integers = [dtype for dtype in variant.dtypes if dtype is not None and "int" in dtype.name]
    wider: dict[DType | None, DType] = dict.fromkeys(
        low_precision or integers, np.dtype(np.float32 if low_precision else np.int64)
    )
    inputs = [_cast_value(value, wider.get(dtype)) for value, dtype in zip(variant.inputs, variant.dtypes)]
    return replace(variant, inputs=inputs, dtypes=[wider.get(dtype, dtype) for dtype in variant.dtypes])


def _infer_output_dtypes(variant: Variant) -> list[DType | None]:
    """Uses onnx's inference. An operator with no schema gives None, and its outputs keep their own dtypes."""
    graph = onnx.shape_inference.infer_shapes(variant.build_model()).graph
    value_types = {value.name: value.type for value in [*graph.output, *graph.value_info]}
    codes = [
        value_type.tensor_type.elem_type or value_type.sequence_type.elem_type.tensor_type.elem_type
        for value_type in (value_types[value.name] for value in graph.output)
    ]
    return [np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) if code else None for code in codes]


def _to_output(value: Any, dtype: DType | None) -> Any:
    """A list is a tensor's elements unless it holds arrays or dicts, or nothing."""
    is_tensor = isinstance(value, list) and value and not isinstance(value[0], np.ndarray | dict)
    return _cast_value(np.array(value, dtype) if is_tensor else value, dtype)


def _cast_value(value: Any, dtype: DType | None) -> Any:
    if isinstance(value, list):
        return [_cast_value(item, dtype) for item in value]
    return value if value is None or isinstance(value, dict) else np.asarray(np.asarray(value), dtype)
