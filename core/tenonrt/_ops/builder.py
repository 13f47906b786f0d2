"""The graph builder that an operator uses when it is written as an expansion."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from tenonrt._memory.weights import Weight


class Builder:
    """`op.Add(a, b)` adds a node and returns its output. Keywords are attributes, and None omits one.

    `domain=` selects another domain, and `outputs=n` returns a tuple of `n` outputs.
    """

    def __init__(self, input_types: Mapping[ir.Value, Any]) -> None:
        self.nodes: list[ir.Node] = []
        self._input_types = input_types
        self._constants: dict[object, ir.Value] = {}

    def type_of(self, operand: ir.Value) -> Any:
        """Returns the type of one of the operator's inputs, such as a `TensorType`."""
        return self._input_types[operand]

    def constant(self, value: Any, dtype: DTypeLike) -> ir.Value:
        """Equal constants share one node, since each node adds to the time of shape inference."""
        array = np.array(value, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.Constant(value=Weight(array))
        return self._constants[key]

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(
                f"{op_type!r} is not an operator. An expansion gets a Builder, whose methods are operators such as Add"
            )

        def add_node(*inputs: ir.Value | None, domain: str = "", outputs: int | None = None, **attributes: Any) -> Any:
            present_attributes = {name: value for name, value in attributes.items() if value is not None}
            node = ir.node(op_type, inputs, present_attributes, domain=domain, num_outputs=outputs or 1)
            self.nodes.append(node)
            return node.outputs[0] if outputs is None else tuple(node.outputs)

        return add_node
