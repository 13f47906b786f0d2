"""Builds a random graph while tracking each tensor's shape in each of the runs."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

type DimValues = tuple[int, ...]
"""A dim's value in each run."""
DYNAMIC_DIMS: dict[str, DimValues] = {"batch": (3, 1, 0, 2), "length": (5, 1, 2, 19), "side": (7, 4, 9, 18)}
RUN_COUNT = 4


def make_static_dim(size: int) -> DimValues:
    return (size,) * RUN_COUNT


def is_static(size: DimValues) -> bool:
    return len(set(size)) == 1


def count_elements(shape: Sequence[DimValues]) -> DimValues:
    return tuple(math.prod(size[run] for size in shape) for run in range(RUN_COUNT))


class Tensor(NamedTuple):
    """A float32 value. `bound` estimates the largest magnitude of its elements."""

    name: str
    shape: tuple[DimValues, ...]
    bound: float

    def replace_axis(self, axis: int, *sizes: DimValues) -> tuple[DimValues, ...]:
        axis %= len(self.shape)
        return (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])


class GraphBuilder:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.element_rng = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: list[Tensor] = []
        self.tensors: list[Tensor] = []

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], f"/{name}", **attributes))
        return name

    def add_constant(self, elements: Any, dtype: Any = np.int64) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(elements, dtype), name))
        return name

    def add_weights(self, *shape: int, scale: float = 1.0) -> str:
        return self.add_constant(self.element_rng.uniform(-scale, scale, shape), np.float32)

    def add_input(self, shape: Sequence[DimValues]) -> Tensor:
        self.inputs.append(Tensor(f"input{len(self.inputs)}", tuple(shape), 1))
        return self.inputs[-1]

    def choose_operand(self, shape: Sequence[DimValues]) -> Tensor:
        """Returns a tensor of `shape`: an existing one, new weights or a new input."""
        existing = [tensor for tensor in self.tensors if tensor.shape == tuple(shape)]
        if existing and self.random.random() < 0.7:
            return self.random.choice(existing)
        if all(map(is_static, shape)) and self.random.random() < 0.7:
            return Tensor(self.add_weights(*(size[0] for size in shape)), tuple(shape), 1)
        return self.add_input(shape)

    def choose_axis(self, x: Tensor) -> int:
        return self.random.randrange(-len(x.shape), len(x.shape))

    def add_dim_tensor(self, x: Tensor, axis: int) -> str:
        """Returns the dim of `x` at `axis` as a one-element tensor. A dynamic dim goes through Shape, as in exports."""
        if is_static(x.shape[axis]):
            return self.add_constant([x.shape[axis][0]])
        size = self.add_node("Gather", self.add_node("Shape", x.name), self.add_constant(axis))
        return self.add_node("Unsqueeze", size, self.add_constant([0]))
