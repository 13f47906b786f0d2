"""Scatter kernels, which store at a data-dependent index.

The loop IR has no such store. A scatter is a kernel whose offset has one symbol in addition to its loops, and whose
value pairs that symbol's value with the element. Every loop or buffer transformation therefore applies to it unchanged.
"""

from __future__ import annotations

from dataclasses import dataclass

from tenonrt.dims import Dim, Symbol
from tenonrt_cuda.ir.kernel_list import AnyKernel
from tenonrt_loops.ir.indexing import find_loop_indices
from tenonrt_loops.ir.loop_ir import Kernel, Value

_INDEX_NAME = "scatter index"


@dataclass(eq=False, repr=False)
class _IndexedElement(Value):
    """The value of a scatter kernel. Its operands are the index and the element to store there."""


def create_index_symbol(extent: Dim) -> Symbol:
    """Returns the symbol that represents the data-dependent index in a scatter's offset."""
    return Symbol(_INDEX_NAME, extent)


def create_scatter_value(index: Value, element: Value) -> Value:
    return _IndexedElement(element.dtype, (index, element))


def is_scatter(kernel: AnyKernel) -> bool:
    return isinstance(kernel, Kernel) and isinstance(kernel.value, _IndexedElement)


def split_scatter(kernel: Kernel) -> tuple[Value, Symbol | None, Value | None]:
    """Returns the stored element, the index symbol and the index value. The last two are None unless it scatters."""
    if not is_scatter(kernel):
        return kernel.value, None, None
    index, element = kernel.value.operands
    index_symbol = next((symbol for symbol in find_loop_indices(kernel.offset) if symbol.name == _INDEX_NAME), None)
    return element, index_symbol, index
