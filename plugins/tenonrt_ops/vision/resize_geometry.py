"""Output sizes and source coordinates for Resize. Scales are integer ratios, so that sizes are exact and symbolic."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tenonrt import dims
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    Shape,
    Unknown,
    assume_at_least,
    elements,
    require_at_least,
    require_choice,
    require_equal,
    unknown_dim,
)

_MANTISSA_BITS = 23
_MAX_DENOMINATOR = 1 << 55
"""It holds every float32 scale from 2**-32 up exactly, and fits the int64 arithmetic of generated code."""
_MAX_EXACT_NUMERATOR = 15
"""Scales such as 0.5 and 1.5 need no guard: their float32 products are exact for sizes up to 2**20."""
_LIKELY_BIT_LENGTH = 9
"""The bit length of an output size that the plan built before the first run assumes."""


@dataclass(frozen=True)
class AxisResize:
    """One axis, resized from `input_size` to `output_size` with a scale of `numerator / denominator`."""

    axis: int
    input_size: Dim
    output_size: Dim
    numerator: Dim
    denominator: Dim

    @property
    def dims(self) -> tuple[Dim, ...]:
        return self.input_size, self.output_size, self.numerator, self.denominator


def is_present(operand: Any) -> bool:
    """Before opset 13, an omitted input had to be passed as an empty tensor. May raise `Unknown`."""
    return operand is not None and all(getattr(operand, "shape", ()))


def plan_axis_resizes(shape: Shape, axes: Sequence[int], scales: Any, sizes: Any, policy: str) -> list[AxisResize]:
    require_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    if is_present(scales) == is_present(sizes):
        raise InvalidArgument("it must have either scales or sizes, and not both")
    targets = elements(scales if is_present(scales) else sizes)
    require_equal(len(targets), len(axes), "the numbers of scales or sizes and of axes")
    if is_present(scales):
        return [_plan_scaled_axis(axis, shape[axis], scale) for axis, scale in zip(axes, targets)]
    for target in targets:
        require_at_least(target, 0, "a size")
    if policy == "stretch":
        return [AxisResize(axis, shape[axis], target, target, shape[axis]) for axis, target in zip(axes, targets)]
    numerator, denominator = _select_common_scale(
        [(target, shape[axis]) for axis, target in zip(axes, targets)], policy
    )
    resizes = []
    for axis in axes:
        rounded_size = (2 * shape[axis] * numerator + denominator) // (2 * denominator)
        resizes.append(AxisResize(axis, shape[axis], rounded_size, numerator, denominator))
    return resizes


def _select_common_scale(ratios: Sequence[tuple[Dim, Dim]], policy: str) -> tuple[Dim, Dim]:
    """Returns the smallest `(numerator, denominator)` in `ratios` for "not_larger", and otherwise the largest."""
    selected = ratios[0]
    for ratio in ratios[1:]:
        larger, smaller = (ratio, selected) if policy == "not_larger" else (selected, ratio)
        if not assume_at_least(larger[0] * smaller[1], smaller[0] * larger[1]):
            selected = ratio
    return selected


def _plan_scaled_axis(axis: int, input_size: Dim, scale: float) -> AxisResize:
    if not 0 < scale < math.inf:
        raise InvalidArgument(f"a scale must be positive and finite, but is {scale}")
    exact = Fraction(scale).limit_denominator(_MAX_DENOMINATOR)
    simplified = _find_simple_ratio(scale)
    try:
        output_size = _compute_scaled_size(input_size, exact, simplified)
    except Unknown:
        output_size = unknown_dim()
    return AxisResize(axis, input_size, output_size, *simplified.as_integer_ratio())


def _find_simple_ratio(scale: float) -> Fraction:
    """A simple fraction that rounds to the float32 `scale`, such as 7/10, so that integer coordinates stay exact."""
    for bits in range(10, 18, 2):
        ratio = Fraction(scale).limit_denominator(1 << bits)
        if np.float32(float(ratio)) == np.float32(scale):
            return ratio
    return Fraction(scale).limit_denominator(1 << 31)


def _compute_scaled_size(size: Dim, scale: Fraction, simplified: Fraction) -> Dim:
    """`floor(size * scale)` with the product rounded to float32, as in onnxruntime, but in integer arithmetic.

    A product less than half an ulp below an integer rounds up to it. For a symbolic `size`, each formula adds the
    guards under which it is exact.
    """
    truncated = size * scale.numerator // scale.denominator
    if scale.denominator == 1 or 0 < scale.numerator <= _MAX_EXACT_NUMERATOR:
        return truncated
    # Half an ulp is at least 2**-25 of a product, so it makes up for a scale that is lower by no more than that.
    # Below the limit, the errors of the scale and the product are too small to reach the next integer.
    limit = 1 << _MANTISSA_BITS
    if scale >= simplified * (1 - Fraction(1, 4 * limit)) and assume_at_least(limit - 1, size * simplified.numerator):
        return size * simplified.numerator // simplified.denominator
    bit_length = _LIKELY_BIT_LENGTH
    while bit_length < _MANTISSA_BITS and not assume_at_least((1 << bit_length) - 1, truncated):
        bit_length += 1
    while bit_length > 0 and not assume_at_least(truncated, 1 << (bit_length - 1)):
        bit_length -= 1
    half_ulp = (scale.denominator << bit_length) // (4 * limit)
    return (size * scale.numerator + half_ulp) // scale.denominator


COORDINATE_TRANSFORMATION_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


def compute_source_coordinates(xp: Namespace, resize: AxisResize, transform: str, roi: tuple[float, float]) -> Array:
    """Returns each output index's input coordinate. Division is last, so integer and half coordinates are exact."""
    input_size, output_size, numerator, denominator = (xp.constant(dim, np.float64) for dim in resize.dims)
    x_resized = xp.cast(xp.arange(resize.output_size), np.float64)
    if transform in ("align_corners", "tf_crop_and_resize"):
        start, end = roi
        offsets = x_resized * (end - start) * (input_size - 1)
        offsets = offsets / xp.constant(dims.maximum(resize.output_size - 1, 1), np.float64)
        if transform == "align_corners":
            return offsets
        return xp.where(output_size > 1, start * (input_size - 1) + offsets, (start + end) / 2 * (input_size - 1))
    if transform == "asymmetric":
        return x_resized * denominator / numerator
    if transform == "half_pixel_symmetric":
        return (x_resized + 0.5 - output_size / 2) * denominator / numerator + (input_size - 1) / 2
    centers = (x_resized + 0.5) * denominator / numerator
    if transform == "pytorch_half_pixel":
        return xp.where(output_size > 1, centers - 0.5, xp.constant(0, np.float64))
    return centers - 0.5 if transform == "half_pixel" else centers


NEAREST_MODES: dict[str, Callable[[Namespace, Array], Array]] = {
    "round_prefer_floor": lambda xp, coordinates: xp.ceil(coordinates - 0.5),
    "round_prefer_ceil": lambda xp, coordinates: xp.floor(coordinates + 0.5),
    "floor": lambda xp, coordinates: xp.floor(coordinates),
    "ceil": lambda xp, coordinates: xp.ceil(coordinates),
}
