"""The loop IR. A program is a list of kernels, and a kernel stores one scalar expression at each point of its loops.

A loop index is a `Symbol` with an extent, and an offset into a buffer is a `Dim` over such symbols. Expressions form a
DAG and are compared by identity, so a shared expression is computed once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeGuard

from tenonrt.dims import Dim, Symbol
from tenonrt.plugin import DType, Shape
from tenonrt_loops.ir.extern import ExternParams
from tenonrt_loops.ir.indexing import find_loop_indices
from tenonrt_loops.ir.ops import ElementwiseOp, ReductionOp

if TYPE_CHECKING:
    from tenonrt.plugin import Weight


@dataclass(eq=False, repr=False)
class Buffer:
    """Memory for `size` elements: a partition's input or output, a weight, or a temporary."""

    dtype: DType
    size: Dim
    weight: Weight | None = None
    float16_dtype: DType | None = field(default=None, kw_only=True)
    """The 16-bit float type that the model declares for these float32 elements. A provider may store them in it."""
    tail_padding: int | None = field(default=0, kw_only=True)
    """How many elements past `size` a kernel may read and ignore. None if the caller allocates the buffer."""


@dataclass(eq=False, repr=False)
class RuntimeCheck:
    """The error for a failed check. `message_template` is formatted with the values of the two operands."""

    source_node: str
    message_template: str


@dataclass(eq=False, repr=False)
class Value:
    """A scalar expression."""

    dtype: DType
    operands: tuple[Value, ...] = ()

    @property
    def index_expression(self) -> Dim:
        """The `offset` of a `Load`, the `dim` of an `IndexExpr`, and 0 for any other value."""
        return 0

    @property
    def bound_indices(self) -> tuple[Symbol, ...]:
        """The indices that this value itself binds: a `Reduction`'s loops, or a `Load`'s indirect indices."""
        return ()

    @cached_property
    def free_indices(self) -> frozenset[Symbol]:
        """The loop indices that the value depends on."""
        # Operands are cached first, as recursion through a descriptor takes kilobytes of C stack per level.
        pending = list(self.operands)
        while pending:
            uncached = [operand for operand in pending[-1].operands if "free_indices" not in vars(operand)]
            if uncached:
                pending += uncached
            else:
                _ = pending.pop().free_indices
        indices = find_loop_indices(self.index_expression).union(*(operand.free_indices for operand in self.operands))
        return indices.difference(self.bound_indices)

    def walk(self) -> Iterator[Value]:
        """This value and then each of its subexpressions, once each."""
        return chain([self], self._subexpressions)

    @cached_property
    def _subexpressions(self) -> list[Value]:
        """In preorder. It leaves out the value itself, which would be a reference cycle."""
        preorder = []
        seen = {self}
        stack = [self]
        while stack:
            value = stack.pop()
            preorder.append(value)
            stack_top = len(stack)
            for operand in value.operands:
                if operand not in seen:
                    seen.add(operand)
                    stack.insert(stack_top, operand)
        return preorder[1:]


@dataclass(eq=False, repr=False, kw_only=True)
class Literal(Value):
    value: Any


@dataclass(eq=False, repr=False, kw_only=True)
class IndexExpr(Value):
    """The value of `dim`, as an int64."""

    dim: Dim

    @property
    def index_expression(self) -> Dim:
        return self.dim


@dataclass(eq=False, repr=False, kw_only=True)
class Load(Value):
    """`buffer[offset]`. In `offset`, each of `indirect_indices` stands for one operand, which is a checked index."""

    buffer: Buffer
    offset: Dim
    indirect_indices: tuple[Symbol, ...] = ()

    @property
    def index_expression(self) -> Dim:
        return self.offset

    @property
    def bound_indices(self) -> tuple[Symbol, ...]:
        return self.indirect_indices


@dataclass(eq=False, repr=False, kw_only=True)
class Apply(Value):
    """An elementwise operation on the operands. `check` reports operands that it rejects."""

    op: ElementwiseOp
    check: RuntimeCheck | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class Reduction(Value):
    """A reduction of its one operand over `loops`, outermost first."""

    op: ReductionOp
    loops: tuple[Symbol, ...]

    @property
    def bound_indices(self) -> tuple[Symbol, ...]:
        return self.loops


@dataclass(eq=False, repr=False, kw_only=True)
class Dot(Reduction):
    """The sum of the products of two operands. A third is a scalar zero point, to subtract from the first."""

    op: ReductionOp = ReductionOp.SUM


@dataclass(eq=False, repr=False, kw_only=True)
class SoftmaxDot(Reduction):
    """Attention: the sum of `softmax(scores) * values`, for the operands `(scores, values)`. It is not a `Dot`."""

    op: ReductionOp = ReductionOp.SUM
    zero_nans: bool = False
    """Whether a softmax weight that is NaN counts as 0."""


@dataclass(eq=False, repr=False)
class SequentialLoop:
    """A loop or a branch around kernels. To them `counter` is a symbolic dim, which counts up to `trip_count - 1`.

    The loop exits early if `condition[counter % 2]` is false. Afterwards `counter` is the number of iterations run.
    """

    counter: Symbol
    trip_count: Dim
    parent: SequentialLoop | None = None
    condition: Buffer | None = None


@dataclass(eq=False, repr=False)
class ExternKernel:
    """A call of the provider's kernel for `params`, which reads `inputs` and fills `buffer`. All are row-major."""

    params: ExternParams
    inputs: tuple[Buffer, ...]
    input_shapes: tuple[Shape, ...]
    buffer: Buffer
    source_nodes: tuple[str, ...]
    enclosing_loop: SequentialLoop | None = None

    def get_read_buffers(self) -> list[Buffer]:
        return list(self.inputs)

    def get_params[P: ExternParams](self, params_type: type[P]) -> P:
        assert isinstance(self.params, params_type), f"{type(self.params).__name__} is not {params_type.__name__}"
        return self.params


@dataclass(eq=False, repr=False)
class Kernel:
    """`buffer[offset] = value` over `loops`, outermost first. No iteration depends on another."""

    loops: tuple[Symbol, ...]
    buffer: Buffer
    offset: Dim
    value: Value
    source_nodes: tuple[str, ...] = ()
    """The model's nodes that it computes."""
    enclosing_loop: SequentialLoop | None = None

    def get_read_buffers(self) -> list[Buffer]:
        return [load.buffer for load in self.find_loads()]

    def get_index_expressions(self) -> list[Dim]:
        """The offset of the store, and the index expression of each `Load` and `IndexExpr`."""
        indexed = (value for value in self.value.walk() if isinstance(value, (IndexExpr, Load)))
        return [self.offset, *(value.index_expression for value in indexed)]

    def find_reductions(self) -> list[Reduction]:
        return [value for value in self.value.walk() if isinstance(value, Reduction)]

    def find_loads(self) -> list[Load]:
        return [value for value in self.value.walk() if isinstance(value, Load)]


@dataclass(eq=False, repr=False)
class Program:
    """Kernels to run in order. `inputs` is keyed by index in the partition. Inputs and outputs are row-major."""

    inputs: dict[int, Buffer]
    outputs: list[Buffer]
    kernels: list[Kernel | ExternKernel]


def is_extern_kernel(kernel: Kernel | ExternKernel, params_type: type[ExternParams]) -> TypeGuard[ExternKernel]:
    return isinstance(kernel, ExternKernel) and isinstance(kernel.params, params_type)
