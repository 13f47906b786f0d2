"""The tensor IR: a data-flow graph of whole-tensor operations, which tracing builds from a partition.

A graph is given by its output tensors. Nodes are compared by identity, and passes edit them in place.

A *size binding* is the extern call that computes an unbacked symbol. The tensors that use the symbol do not list it as
an operand. Instead, a graph's bindings come before its outputs, and those of a region before its stores, both in the
order of tracing. `sort_topologically` then puts each binding before every use of its symbol.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tenonrt.dims import Dim, Symbol
from tenonrt.plugin import DType, Shape, Weight
from tenonrt_loops.ir.extern import BindSizeParams, ExternParams
from tenonrt_loops.ir.indexing import Index
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp


@dataclass(eq=False, repr=False)
class Region:
    """The body of a loop or a branch. It runs at most `trip_count` times, while `condition[counter % 2]` is true."""

    counter: Symbol
    trip_count: Dim
    parent: Region | None
    condition: Tensor | None = None


@dataclass(eq=False, repr=False)
class Tensor:
    shape: Shape
    dtype: DType
    operands: tuple[Tensor, ...] = ()
    _: KW_ONLY
    source_node: str = ""
    """The model's node that it was traced from."""
    region: Region | None = None
    float16_dtype: DType | None = None
    """The 16-bit float type that the model declares for this float32 result."""


@dataclass(eq=False, repr=False, kw_only=True)
class Input(Tensor):
    input_index: int


@dataclass(eq=False, repr=False, kw_only=True)
class Constant(Tensor):
    weight: Weight


@dataclass(eq=False, repr=False, kw_only=True)
class Fill(Tensor):
    """A tensor whose elements all equal `value`."""

    value: Any


@dataclass(eq=False, repr=False, kw_only=True)
class DimVector(Tensor):
    """An int64 vector whose elements are symbolic dims."""

    values: tuple[Dim, ...]


@dataclass(eq=False, repr=False)
class Iota(Tensor):
    """The int64 vector `0, 1, 2, ...`."""


@dataclass(eq=False, repr=False, kw_only=True)
class Elementwise(Tensor):
    """`op` applied to corresponding elements. Every operand has the result's shape: broadcasts are explicit views."""

    op: ElementwiseOp
    error_message: str | None = None
    """For an op with a runtime check, the message of a failure. It is formatted with the two operands' elements."""
    is_optional_rounding: bool = False
    """Whether it is a cast to 16 bits that may be skipped: no Cast node or discontinuous consumer requires it."""


@dataclass(eq=False, repr=False, kw_only=True)
class View(Tensor):
    """A reshape, transpose, broadcast, slice or sliding window of the operand."""

    map_index: Callable[[Index], Index]
    """Maps an index of the result to the index of the same element in the operand."""
    repeats_elements: bool = False
    """Whether an element of the operand may appear more than once."""
    omits_elements: bool = False
    """Whether an element of the operand may not appear."""
    permutation: tuple[int, ...] | None = None
    """The order of the axes, if it is a transpose."""
    is_reshape: bool = False

    @property
    def is_bijective(self) -> bool:
        return not (self.repeats_elements or self.omits_elements)


@dataclass(eq=False, repr=False, kw_only=True)
class Gather(Tensor):
    """For the operands `(data, indices)`, the slices of `data` at `indices` along `axis`. Indices are checked."""

    axis: int


@dataclass(eq=False, repr=False, kw_only=True)
class Reduce(Tensor):
    """A reduction over `axes`, which remain with size 1."""

    op: ReductionOp
    axes: tuple[int, ...]


@dataclass(eq=False, repr=False, kw_only=True)
class Contraction(Tensor):
    """The product of two operands, summed over their last `contracted_rank` axes. Other axes of size 1 broadcast.

    The operands may have a narrower dtype than the result. A third is a scalar zero point, to subtract from the first.
    """

    contracted_rank: int
    has_softmax: bool = False
    """Whether the first operand first goes through a softmax along the contracted axis, which makes it attention."""
    zero_nans: bool = False
    """Whether a softmax weight that is NaN, as in a row with every score masked, counts as 0."""
    softmax_nodes: tuple[str, ...] = ()
    """The source nodes of that softmax."""


@dataclass(eq=False, repr=False, kw_only=True)
class Concat(Tensor):
    """Concatenation or padding. The operands tile the result, each starting at its index in `offsets`."""

    offsets: tuple[Index, ...]


@dataclass(eq=False, repr=False)
class ResizableStorage(Tensor):
    """A storage without a shape: each store and load views its first elements as a row-major tensor of its own."""


@dataclass(eq=False, repr=False, kw_only=True)
class StateStore(Concat):
    """Writes its operands into `storage` each time that its region runs."""

    storage: Tensor


@dataclass(eq=False, repr=False, kw_only=True)
class StateLoad(Tensor):
    """The contents of `storage`. After a loop, its operands are the loop's size bindings and `StateStore`s."""

    storage: Tensor


@dataclass(eq=False, repr=False, kw_only=True)
class ExternCall(Tensor):
    """The result of the provider's extern kernel for `params`."""

    params: ExternParams
    input_shapes: tuple[Shape, ...]
    """The shapes in which the kernel reads the operands, which are row-major and may be reshapes of these."""


IN_MEMORY_TYPES = (Input, Constant, StateLoad)
"""The tensors that are in memory, row-major, without a kernel that computes them."""


def is_size_binding(tensor: Tensor) -> bool:
    return isinstance(tensor, ExternCall) and isinstance(tensor.params, BindSizeParams)


def strip_views(tensor: Tensor) -> Tensor:
    while isinstance(tensor, View):
        tensor = tensor.operands[0]
    return tensor


def strip_reshapes(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a reshape of. In row-major order the two have the same bytes."""
    while isinstance(tensor, View) and tensor.is_reshape:
        tensor = tensor.operands[0]
    return tensor


def sort_topologically(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Every tensor that `outputs` depend on, with operands before their consumers."""
    visited: dict[Tensor, None] = {}
    for output in outputs:
        stack = [(output, iter(output.operands))]
        while stack:
            tensor, remaining_operands = stack[-1]
            for operand in remaining_operands:
                if operand not in visited:
                    stack.append((operand, iter(operand.operands)))
                    break
            else:
                visited[tensor] = None
                stack.pop()
    return list(visited)
