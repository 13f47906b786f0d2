"""Describes the inputs of a case. Their elements are generated only when its model is built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Operand:
    generate: Callable[[np.random.Generator], Any]
    is_feed: bool = True
    """If false, it is an initializer."""


@dataclass(frozen=True)
class SparseMatrix:
    """A feed in coordinate format, which each runtime gets as its own sparse tensor."""

    shape: tuple[int, int]
    values: np.ndarray
    coordinates: np.ndarray


def feed(value, dtype=None):
    """A feed of a fixed `value`, which is an array or a map unless `dtype` is given."""
    return Operand(lambda rng: value if dtype is None else np.asarray(value, dtype))


def as_initializer(operand):
    return Operand(operand.generate, is_feed=False)


def draw_floats(*shape, low=-1.0, high=1.0):
    return Operand(lambda rng: rng.random(shape, np.float32) * np.float32(high - low) + np.float32(low))


def draw_integers(*shape, low=0, high=100, dtype=np.int64):
    return Operand(lambda rng: rng.integers(low, high, shape, dtype))


def draw_bytes(*shape):
    return draw_integers(*shape, high=256, dtype=np.uint8)


def draw_mask(*shape, density=0.5):
    return Operand(lambda rng: rng.random(shape) < density)


def draw_choices(choices, *shape):
    return Operand(lambda rng: np.array(choices, object)[rng.integers(0, len(choices), shape)])


def draw_sequence(length, element):
    return Operand(lambda rng: [element.generate(rng) for _ in range(length)])


def draw_boxes(*shape, extent):
    """Corners `(low, low, high, high)` within [0, `extent`], on a new last axis."""

    def generate_boxes(rng):
        corners = rng.uniform(0, 0.6 * extent, (*shape, 2))
        sizes = rng.uniform(0.1 * extent, 0.4 * extent, (*shape, 2))
        return np.concatenate([corners, corners + sizes], -1).astype(np.float32)

    return Operand(generate_boxes)


def draw_sparse_matrix(*shape):
    def generate_matrix(rng):
        coordinates = np.ascontiguousarray(np.argwhere(rng.random(shape) < 0.05))
        return SparseMatrix(shape, rng.random(len(coordinates), np.float32), coordinates)

    return Operand(generate_matrix)


def draw_weights(*shape, low=-0.1, high=0.1):
    return as_initializer(draw_floats(*shape, low=low, high=high))


def draw_scales(*shape):
    return draw_weights(*shape, low=0.001, high=0.002)


def draw_packed_weights(*shape):
    return as_initializer(draw_bytes(*shape))


def draw_int8_weights(*shape):
    """They have 7 bits, since onnxruntime's sums of two full-range products saturate on AVX2."""
    return as_initializer(draw_integers(*shape, low=-64, high=64, dtype=np.int8))


def transform_operand(function, operand):
    return Operand(lambda rng: function(operand.generate(rng)), operand.is_feed)
