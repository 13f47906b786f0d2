"""A sample: one node, its operands and its expected outputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tenonrt.plugin import DType
from tenonrt_testing.comparison import Tolerance
from tenonrt_testing.operands import to_operand


class Sample:
    """`Sample("Gather", tensor(3, 4), [0, -1], axis=1)`. Name another domain as in `"ai.onnx.ml::Scaler"`.

    An operand is `tensor`, `extremes`, `sequence`, a number or nested list, a NumPy array, or None to leave it out.
    The sample runs at each version of the operator that takes these inputs and attributes. At the newest of them, each
    type variable of the schema in turn takes every dtype that it allows. Both oracles must agree on the answer, if both
    give one. The methods change all that, and each returns a new sample.
    """

    def __init__(self, operator: str, /, *operands: Any, **attributes: Any) -> None:
        self.domain, _, self.op_type = operator.rpartition("::")
        self.operands = [None if item is None else to_operand(item) for item in operands]
        self.attributes = attributes
        self.output_count = 1
        self.opset_range = (1, 1 << 30)
        self.dtypes: dict[str, list[DType]] = {}
        self.tolerance: Tolerance | None = None
        self.oracle: str | None = None
        self.expected_function: Callable[..., Any] | None = None
        self.error_pattern: str | None = None
        self.reason = ""

    def __repr__(self) -> str:
        operands = [operand.label if operand else "None" for operand in self.operands]
        attributes = [f"{name}={' '.join(repr(value).split())[:40]}" for name, value in self.attributes.items()]
        return f"{self.op_type}({', '.join(operands + attributes)})"

    def outputs(self, count: int) -> Sample:
        return self._replace(output_count=count)

    def opsets(self, first: int = 1, last: int = 1 << 30) -> Sample:
        """Restricts the sample to the versions in force in some opset from `first` to `last`."""
        return self._replace(opset_range=(first, last))

    def over(self, *dtypes: DTypeLike, **by_variable: Sequence[DTypeLike]) -> Sample:
        """Restricts the dtypes of the first input's type variable, and of each named one. The first is the default."""
        dtypes_by_variable = {"": list(dtypes), **by_variable}
        return self._replace(
            dtypes={name: [np.dtype(item) for item in items] for name, items in dtypes_by_variable.items() if items}
        )

    def within(self, relative: float, absolute: float = 0) -> Sample:
        """Replaces the dtype's default tolerance. `within(0)` requires equality."""
        return self._replace(tolerance=Tolerance(relative, absolute))

    def trusting(self, oracle: str, *, because: str) -> Sample:
        """Uses only `oracle`, "onnxruntime" or "reference". `because` cites the specification against the other."""
        return self._replace(oracle=oracle, reason=because)

    def gives(self, *outputs: Any, because: str) -> Sample:
        """The answer by the specification, which `because` cites: each output, or one function of the input arrays.

        The function returns an output or a tuple of them. Each is cast to the dtype that onnx infers for it.
        """
        if callable(outputs[0]):
            return self._replace(expected_function=outputs[0], reason=because)
        return self._replace(expected_function=lambda *inputs: outputs, output_count=len(outputs), reason=because)

    def refused(self, pattern: str) -> Sample:
        """Loading or running must raise an error of tenonrt's, with a message in which `pattern` is found."""
        return self._replace(error_pattern=pattern)

    def _replace(self, **fields: Any) -> Sample:
        result = copy.copy(self)
        vars(result).update(fields)
        return result
