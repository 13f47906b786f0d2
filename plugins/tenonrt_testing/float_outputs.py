"""Samples for operators that the oracles get right only in float32, such as most of ai.onnx.ml."""

from dataclasses import replace
from typing import Any

import numpy as np

from tenonrt_testing.oracles import compute_expected_outputs
from tenonrt_testing.sample import Sample
from tenonrt_testing.variants import generate_variants

_REASON = "the schema gives the output's dtype, but the reference ignores that and onnxruntime lacks some kernels"


def expect_float32_result(sample: Sample, *, keeps_dtype: bool = False) -> Sample:
    """Makes `sample` expect, in every dtype, the oracles' result for the same values in float32.

    Float outputs are float32, or have the first input's dtype if `keeps_dtype` is set.
    """

    def compute_expected(*inputs: Any) -> tuple[Any, ...]:
        float32_variant = generate_variants(sample.over(np.float32))[0]
        converted = [None if x is None else x.astype(dtype) for x, dtype in zip(inputs, float32_variant.dtypes)]
        outputs = compute_expected_outputs(replace(float32_variant, inputs=converted))
        dtype = inputs[0].dtype if keeps_dtype else np.float32
        return tuple(y.astype(dtype) if y.dtype.kind == "f" else y for y in outputs)

    return sample.gives(compute_expected, because=_REASON)
