"""The parameters of extern kernels: computations that the loop IR cannot express, and that a provider implements.

An operator passes one of these to `Namespace.call_extern_kernel`. Each class documents the kernel's inputs and result.
A provider may define more subclasses of `ExternParams` for its own kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from tenonrt.dims import Dim, Symbol
from tenonrt_loops.ir.ops import ReductionOp


class ExternParams:
    """The compile-time parameters of an extern kernel. The subclass identifies the kernel."""


type ExternPredicate = Callable[[ExternParams], bool]
"""Whether a provider has a kernel for the given parameters."""


@dataclass(frozen=True)
class BindSizeParams(ExternParams):
    """Gives the unbacked `symbol` the value of its one int64 input, for all later kernels. Its result is never read."""

    symbol: Symbol
    upper_bound: Dim | None
    """A hint for allocation and threading."""
    element_count: Dim = 0
    """A sum of tensor sizes that `symbol` completes. The kernel fails if it exceeds `limits.MAX_ELEMENTS`."""

    @property
    def is_import(self) -> bool:
        """Whether an earlier partition has computed `symbol`, which is then its own input and upper bound."""
        return self.upper_bound == self.symbol


@dataclass(frozen=True)
class TrueIndicesParams(ExternParams):
    """The ascending indices of the true elements of a boolean vector, which has `count` of them."""

    count: Dim


@dataclass(frozen=True)
class ArgsortParams(ExternParams):
    """The indices that sort an int64 vector in ascending order. Ties go to the lower index."""


@dataclass(frozen=True)
class FirstOccurrencesParams(ExternParams):
    """For each element of an int64 vector, the lowest index of an equal element."""


@dataclass(frozen=True)
class WarpingPathParams(ExternParams):
    """The int32 rows and then columns of the cheapest monotonic path through a nonempty float32 cost matrix.

    Cells with a negative coordinate precede the path, up to a length of `row_count + column_count - 1`. A cell's
    predecessor is the one to its left, unless the diagonal one or the one above is strictly the cheapest.
    """


@dataclass(frozen=True)
class SuppressBoxesParams(ExternParams):
    """Greedy non-maximum suppression. The result is `[batch, class, max_box_count]` box indices, padded with -1.

    The inputs are the `[batch, box, 4]` low and then high corners, the `[batch, class, box]` int32 keys, and the
    largest IoU that suppresses nothing. Boxes are taken in ascending order of key and then of index.
    """

    EXCLUDED_KEY: ClassVar[int] = 2**31 - 1
    """The key of a box that is never selected."""

    max_box_count: Dim


@dataclass(frozen=True)
class ScanParams(ExternParams):
    """A cumulative reduction along the middle axis of a rank-3 input. Floats accumulate in float64."""

    op: ReductionOp
    exclusive: bool
    reverse: bool


@dataclass(frozen=True)
class ScatterParams(ExternParams):
    """A copy of a `[row, column]` table with some rows updated, in order.

    The inputs are the table, the row index of each update (already checked), and the `[update, column]` updates.
    """

    op: ReductionOp | None
    """How an update combines with its row. None replaces the row."""


@dataclass(frozen=True)
class ScatterIntoZerosParams(ExternParams):
    """`ScatterParams` for a table of `row_count` rows of zeros, which is not an input."""

    op: ReductionOp | None
    row_count: Dim


class CacheShape(NamedTuple):
    """A KV cache is `[sequence, head, slot, element]`."""

    batch_size: Dim
    head_count: Dim
    past_length: Dim
    length: Dim
    width: Dim
    preserves_unused_slots: bool
    """Whether the slots after the new rows keep their contents. Otherwise they are zeroed, and attention masks them."""


@dataclass(frozen=True)
class CacheAppendParams(ExternParams):
    """A KV cache with new rows. The result may share the memory of the past cache.

    The inputs are the past cache, the `[sequence, token, head, element]` new rows, and each sequence's start and stop
    slot. Rows that fall outside the cache are dropped.
    """

    cache: CacheShape
    read_length: Dim = 0
    """How many slots consumers may read. In the past's memory, the unused slots from here on need not be zeroed."""


@dataclass(frozen=True)
class KeyRangeParams(ExternParams):
    """Has no kernel. A provider that supports it skips the keys outside the ranges that `apply_key_range` records."""


@dataclass(frozen=True)
class LinearAttentionParams(ExternParams):
    """Runs `state = state * decay + key ⊗ update` and then `output = query @ state`, for each token and head.

    The update is the value, or with beta, `beta * (value - key @ (state * decay))`. The float32 inputs are the queries
    `[batch, length, head, group_size, key_size]`, the keys `[batch, length, head, key_size]`, the values
    `[batch, length, head, value_size]`, the initial state `[batch, head, key_size, value_size]`, the decay factors
    `[batch, length, head, 1 or key_size]`, and optionally beta `[batch, length, head]`. The result is a vector: the
    concatenation of the tensors that `get_result_shapes` describes.
    """

    group_size: Dim
    key_size: Dim
    records_updates: bool
    records_states: bool

    def get_result_shapes(
        self, batch_size: Dim, length: Dim, head_count: Dim, value_size: Dim
    ) -> list[tuple[Dim, ...] | None]:
        """Those of the outputs, the final state, each token's update and each token's state. None if not recorded."""
        token_dims = (batch_size, length, head_count)
        return [
            (*token_dims, self.group_size, value_size),
            (batch_size, head_count, self.key_size, value_size),
            (*token_dims, value_size) if self.records_updates else None,
            (*token_dims, self.key_size, value_size) if self.records_states else None,
        ]


@dataclass(frozen=True)
class TopKParams(ExternParams):
    """The indices of the `k` smallest integers in each row of a matrix, ascending. Ties go to the lower index."""

    k: Dim


@dataclass(frozen=True)
class RoiAlignParams(ExternParams):
    """Pools bilinear samples of each region into `[region, output_height, output_width, channel]`.

    The inputs are the nonempty `[batch, height, width, channel]` images, each region's finite `(x1, y1, x2, y2)` in
    pixels, and each region's batch index (already checked).
    """

    op: ReductionOp
    """SUM averages a bin's samples. MAX takes the largest weighted neighbor of any of them."""
    output_height: int
    output_width: int
    sampling_ratio: int
    """The samples of a bin along each axis. 0 means the bin's size, rounded up."""
    has_minimum_size: bool
    """Whether a region is at least one pixel high and wide."""


@dataclass(frozen=True)
class MaxRoiPoolParams(ExternParams):
    """The maximum of each bin of each region, as `[region, output_height, output_width, channel]`. An empty bin has 0.

    The inputs are the `[batch, height, width, channel]` images, each region's batch index, and the `[region, bin, 2]`
    starts and ends of the bins' rows and then of their columns. All are already checked.
    """

    output_height: int
    output_width: int


@dataclass(frozen=True)
class WeightedGatherParams(ExternParams):
    """The sum over taps of `table[indices] * weights`, with the columns of the `[row, column]` table on a last axis.

    The inputs are the table, each tap's int64 indices, and each tap's weights. All but the table have one shape. An
    index is in range, or -1 for a row of zeros.
    """

    tap_count: int


@dataclass(frozen=True)
class FourierParams(ExternParams):
    """The discrete Fourier transform of each row of `[row, length, component_count]`, as `[row, bin, 2]`."""

    length: Dim
    component_count: Dim
    """1 for a real signal, and 2 for a complex one."""
    is_onesided: bool
    """Whether the bins end at the Nyquist frequency."""
    is_inverse: bool
    """The inverse is scaled by `1 / length`."""


@dataclass(frozen=True)
class DeterminantParams(ExternParams):
    """The determinant of each matrix in `[matrix, size, size]`."""


@dataclass(frozen=True)
class BlockDequantizeParams(ExternParams):
    """Block-quantized weights as `[N, K]` floats.

    The inputs are the packed bytes of `[N, K]`, the `[N, block]` scales, and optionally zero points of that shape.
    """

    bits: int
    block_size: int
    k: Dim


@dataclass(frozen=True)
class BlockQuantizedGemmParams(ExternParams):
    """`[M, K]` activations times block-quantized weights. The inputs after the first are as for dequantization."""

    bits: int
    block_size: int
    allows_int8_activations: bool


@dataclass(frozen=True)
class IndexedBlockQuantizedGemmParams(BlockQuantizedGemmParams):
    """`[group, M, K]` activations times one matrix of weights for each group. One group of activations may serve all.

    Each weight operand has a leading axis of matrices. The last input is each group's int64 matrix index (already
    checked). The result is `[group * M, N]`.
    """


@dataclass(frozen=True, eq=False)
class TreeEnsembleParams(ExternParams):
    """The aggregated float64 votes of decision trees for each row of a `[row, feature]` input.

    The trees are flat tables of branches and leaves. A link is a branch's index, or `~index` for a leaf. Every index is
    in range and no path has a cycle, though paths may join. So a kernel need check only that a row has `feature_count`
    columns. A branch is taken if `accepts` has the bit of the comparison's outcome, or if the feature is in the
    branch's set.
    """

    # The outcomes of a comparison. A feature is missing if it is NaN.
    LESS: ClassVar[int] = 1
    EQUAL: ClassVar[int] = 2
    GREATER: ClassVar[int] = 4
    MISSING: ClassVar[int] = 8

    roots: NDArray[Any]  # int32 [trees]: links
    features: NDArray[Any]  # int64 [branches]
    thresholds: NDArray[Any]  # float64 [branches]: never NaN
    accepts: NDArray[Any]  # uint8 [branches]
    links: NDArray[Any]  # int32 [branches, 2]: the successor if the branch is not taken, and if it is
    set_ids: NDArray[Any]  # int32 [branches]: a row of `sets`, or -1
    sets: NDArray[Any]  # float64 [sets, max members]: padded with NaN
    targets: NDArray[Any]  # int32 [leaves, max votes]: padded with `target_count`
    weights: NDArray[Any]  # float64 [leaves, max votes]: padded with 0
    target_count: int
    aggregate: str  # "SUM", "AVERAGE", "MIN" or "MAX"; a target that no leaf votes for gets 0
    feature_count: int
    depth: int  # the most branches on any path
