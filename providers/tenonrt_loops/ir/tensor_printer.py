"""Formats the tensor IR as text.

    %2 = broadcast %1[i1] : float32[n, 24]  // Add 'bias'

A view shows the operand's index for the result's index `(i0, i1, ...)`. A comment names the source nodes.
"""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt.dims import Symbol
from tenonrt_loops.ir import tensor_ir
from tenonrt_loops.ir.printing import NameTable, Printer, format_comment, format_flags, join_lines
from tenonrt_loops.ir.tensor_ir import Region, Tensor, sort_topologically
from tenonrt_loops.ir.undefined import UndefinedFill


def format_tensor_ir(outputs: Sequence[Tensor]) -> str:
    return join_lines(_TensorPrinter(outputs).format_graph())


class _TensorPrinter(Printer):
    """Numbers the tensors that `outputs` depend on in topological order."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs
        self._graph = sort_topologically(outputs)
        self._tensors = NameTable()
        self._regions = NameTable()
        for tensor in self._graph:
            self._get_tensor_name(tensor)
            self._declare_region(tensor.region)

    def _get_tensor_name(self, tensor: Tensor) -> str:
        return self._tensors.get_name(tensor, "%")

    def format_graph(self) -> list[str]:
        regions = [self._format_region(region) for region in self._regions.names]
        tensors = [self._format_tensor(tensor) for tensor in self._graph]
        outputs = ", ".join(map(self._get_tensor_name, self._outputs))
        return [*self._format_symbol_legend(), *regions, *tensors, f"return {outputs}"]

    def _declare_region(self, region: Region | None) -> None:
        if region and region not in self._regions.names:
            self._declare_region(region.parent)
            self._regions.get_name(region, "region")
            self._symbols.get_name(region.counter, "t")

    def _get_state_name(self, storage: Tensor) -> str:
        return self._tensors.get_name(storage, "state")

    def _format_region(self, region: Region) -> str:
        counter = self._format_dim(region.counter)
        text = f"{self._regions.names[region]} = repeat {counter} < {self._format_dim(region.trip_count)}"
        if region.condition:
            text += f" while {self._get_state_name(region.condition)}[{counter} % 2]"
        return text + self._format_region_suffix(region.parent)

    def _format_region_suffix(self, region: Region | None) -> str:
        return f" in {self._regions.names[region]}" if region else ""

    def _format_tensor(self, tensor: Tensor) -> str:
        text = f"{self._get_tensor_name(tensor)} = {self._format_operation(tensor)}"
        text += f" : {tensor.dtype}{self._format_dims(tensor.shape)}"
        if tensor.float16_dtype:
            text += f" as {tensor.float16_dtype}"
        return text + self._format_region_suffix(tensor.region) + format_comment([tensor.source_node])

    def _format_operation(self, tensor: Tensor) -> str:
        operands = ", ".join(map(self._get_tensor_name, tensor.operands))
        match tensor:
            case tensor_ir.Input():
                return f"input {tensor.input_index}"
            case UndefinedFill():
                return "undefined"
            case tensor_ir.Fill():
                return f"fill {tensor.value!s}"
            case tensor_ir.DimVector():
                return f"dims {self._format_dims(tensor.values)}"
            case tensor_ir.Elementwise():
                flags = format_flags(checked=tensor.error_message, optional=tensor.is_optional_rounding)
                return f"{tensor.op.value} {operands}{flags}"
            case tensor_ir.View():
                return f"{_get_view_mnemonic(tensor)} {operands}{self._format_view_index(tensor)}"
            case tensor_ir.Gather():
                return f"gather {operands} axis={tensor.axis}"
            case tensor_ir.Reduce():
                return f"reduce_{tensor.op.value} {operands} axes={list(tensor.axes)}"
            case tensor_ir.Contraction():
                flags = format_flags(softmax=tensor.has_softmax, zero_nans=tensor.zero_nans)
                return f"contract {operands} rank={tensor.contracted_rank}{flags}"
            case tensor_ir.StateStore():
                return f"store {self._get_state_name(tensor.storage)}, {self._format_pieces(tensor)}"
            case tensor_ir.Concat():
                return f"concat {self._format_pieces(tensor)}"
            case tensor_ir.StateLoad():
                return f"load {self._get_state_name(tensor.storage)}" + (operands and f" after {operands}")
            case tensor_ir.ExternCall():
                return f"extern {self._format_attribute(tensor.params)} {operands}"
        return f"{type(tensor).__name__.lower()} {operands}".rstrip()

    def _format_view_index(self, view: tensor_ir.View) -> str:
        """Empty for a reshape, whose index follows from the shapes."""
        if view.is_reshape:
            return ""
        index = [Symbol(f"i{axis}", size) for axis, size in enumerate(view.shape)]
        self._indices = {loop: loop.name for loop in index}
        return self._format_dims(view.map_index(tuple(index)))

    def _format_pieces(self, concat: tensor_ir.Concat) -> str:
        pieces = zip(concat.operands, concat.offsets)
        return ", ".join(f"{self._get_tensor_name(piece)} at {self._format_dims(offsets)}" for piece, offsets in pieces)


def _get_view_mnemonic(view: tensor_ir.View) -> str:
    if view.is_reshape:
        return "reshape"
    if view.permutation is not None:
        return "transpose"
    if view.omits_elements:
        return "windows" if view.repeats_elements else "slice"
    return "broadcast" if view.repeats_elements else "view"
