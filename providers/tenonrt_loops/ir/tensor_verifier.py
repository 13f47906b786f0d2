"""Checks the invariants of the tensor IR that passes and lowering rely on."""

from __future__ import annotations

from collections.abc import Sequence

from tenonrt.dims import (
    Dim,
    is_nonnegative,
    product,
)
from tenonrt.plugin import Shape
from tenonrt_loops.ir import tensor_ir
from tenonrt_loops.ir.dtypes import INT64, SUPPORTED_DTYPES
from tenonrt_loops.ir.indexing import find_loop_indices
from tenonrt_loops.ir.tensor_ir import Region, Tensor, sort_topologically
from tenonrt_loops.ir.verification import (
    VerificationError,
    Violation,
    describe_node,
    require_dtype,
    require_invariant,
    require_operand_count,
    verify_dot_types,
    verify_elementwise_types,
    verify_reduction_types,
)


def verify_tensor_ir(outputs: Sequence[Tensor], stage: str) -> None:
    for index, tensor in enumerate(sort_topologically(outputs)):
        try:
            _verify_tensor(tensor)
        except Violation as violation:
            node = describe_node(f"%{index} ({type(tensor).__name__})", [tensor.source_node])
            raise VerificationError(f"Invalid tensor IR after stage {stage!r}: {node}: {violation}") from None


def _require_shape(subject: str, actual: Shape, expected: Sequence[Dim]) -> None:
    require_invariant(
        actual == tuple(expected), "{} has shape {}, but must have {}", subject, list(actual), list(expected)
    )


def _may_be_equal(a: Dim, b: Dim) -> bool:
    return a == b or not (isinstance(a, int) and isinstance(b, int))


def _verify_tensor(tensor: Tensor) -> None:
    require_invariant(tensor.dtype in SUPPORTED_DTYPES, "the dtype {} is not supported", tensor.dtype)
    require_invariant(not find_loop_indices(*tensor.shape), "its shape {} depends on a loop index", list(tensor.shape))
    match tensor:
        case tensor_ir.Elementwise():
            verify_elementwise_types(tensor, has_check=tensor.error_message is not None)
            for index, operand in enumerate(tensor.operands):
                _require_shape(f"operand {index}", operand.shape, tensor.shape)
        case tensor_ir.View():
            _verify_view(tensor)
        case tensor_ir.Gather():
            _verify_gather(tensor)
        case tensor_ir.Reduce():
            _verify_reduce(tensor)
        case tensor_ir.Contraction():
            _verify_contraction(tensor)
        case tensor_ir.Concat():
            _verify_concat(tensor)
        case tensor_ir.StateLoad():
            _verify_state_access(tensor)
            for operand in tensor.operands:
                is_valid = isinstance(operand, tensor_ir.StateStore) or tensor_ir.is_size_binding(operand)
                require_invariant(is_valid, "its operands must be StateStores or size bindings")
            return  # It is the only way for a value to leave a region.
        case tensor_ir.ExternCall():
            require_operand_count(tensor, len(tensor.input_shapes))
            for operand, shape in zip(tensor.operands, tensor.input_shapes):
                _require_same_element_count(operand.shape, shape)
        case _:
            _verify_leaf(tensor)
    for index, operand in enumerate(tensor.operands):
        # A tensor without operands has the same value in every region.
        is_visible = not operand.operands or _is_enclosing_region(operand.region, tensor.region)
        require_invariant(is_visible, "operand {} is defined in a region that does not enclose it", index)


def _is_enclosing_region(outer: Region | None, inner: Region | None) -> bool:
    while inner is not None and inner is not outer:
        inner = inner.parent
    return inner is outer


def _verify_leaf(tensor: Tensor) -> None:
    require_operand_count(tensor, 0)
    if isinstance(tensor, tensor_ir.Iota | tensor_ir.DimVector):
        require_dtype("the result", tensor.dtype, INT64)
        require_invariant(len(tensor.shape) == 1, "it has rank {}, but must be a vector", len(tensor.shape))
    if isinstance(tensor, tensor_ir.DimVector):
        _require_shape("the result", tensor.shape, [len(tensor.values)])


def _require_same_element_count(old_shape: Shape, new_shape: Shape) -> None:
    may_match = _may_be_equal(product(old_shape), product(new_shape))
    require_invariant(may_match, "shape {} cannot be reshaped to {}", list(old_shape), list(new_shape))


def _verify_view(view: tensor_ir.View) -> None:
    require_operand_count(view, 1)
    (operand,) = view.operands
    require_dtype("the operand", operand.dtype, view.dtype)
    if view.is_reshape:
        _require_same_element_count(operand.shape, view.shape)
        return
    origin = view.map_index((0,) * len(view.shape))
    rank = len(operand.shape)
    require_invariant(
        len(origin) == rank, "it maps to an index of rank {}, but its operand has rank {}", len(origin), rank
    )
    if view.permutation is not None:
        require_invariant(sorted(view.permutation) == list(range(rank)), "{} is not a permutation", view.permutation)
        _require_shape("the result", view.shape, [operand.shape[axis] for axis in view.permutation])


def _verify_gather(gather: tensor_ir.Gather) -> None:
    require_operand_count(gather, 2)
    data, indices = gather.operands
    axis = gather.axis
    require_invariant(0 <= axis < len(data.shape), "axis {} is outside rank {}", axis, len(data.shape))
    require_dtype("the data", data.dtype, gather.dtype)
    require_dtype("the index operand", indices.dtype, INT64)
    _require_shape("the result", gather.shape, [*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]])


def _verify_reduce(reduction: tensor_ir.Reduce) -> None:
    verify_reduction_types(reduction)
    operand_shape = reduction.operands[0].shape
    for axis in reduction.axes:
        require_invariant(0 <= axis < len(operand_shape), "axis {} is outside rank {}", axis, len(operand_shape))
    expected_shape = [1 if axis in reduction.axes else size for axis, size in enumerate(operand_shape)]
    _require_shape("the result", reduction.shape, expected_shape)


def _verify_contraction(contraction: tensor_ir.Contraction) -> None:
    verify_dot_types(contraction, contraction.has_softmax)
    left, right, *zero_points = contraction.operands
    rank = len(contraction.shape)
    for operand in (left, right):
        has_rank = len(operand.shape) == rank + contraction.contracted_rank
        sizes = zip(operand.shape, contraction.shape)
        broadcasts = all(size == 1 or _may_be_equal(size, result_size) for size, result_size in sizes)
        message = "an operand of shape {} cannot give shape {}"
        require_invariant(has_rank and broadcasts, message, list(operand.shape), list(contraction.shape))
    left_sizes = list(left.shape[rank:])
    right_sizes = list(right.shape[rank:])
    may_match = all(map(_may_be_equal, left_sizes, right_sizes))
    require_invariant(may_match, "the contracted sizes {} and {} differ", left_sizes, right_sizes)
    for zero_point in zero_points:
        _require_shape("the zero point", zero_point.shape, ())


def _verify_concat(concat: tensor_ir.Concat) -> None:
    require_operand_count(concat, len(concat.offsets))
    for index, (operand, offsets) in enumerate(zip(concat.operands, concat.offsets)):
        require_dtype(f"operand {index}", operand.dtype, concat.dtype)
        has_rank = len(operand.shape) == len(offsets) == len(concat.shape)
        require_invariant(has_rank, "operand {} or its offsets have another rank than the result", index)
        for start, size, limit in zip(offsets, operand.shape, concat.shape):
            is_outside = is_nonnegative(-1 - start) or is_nonnegative(start + size - limit - 1)
            require_invariant(
                not is_outside, "operand {} at {} is outside shape {}", index, list(offsets), list(concat.shape)
            )
    if isinstance(concat, tensor_ir.StateStore):
        _verify_state_access(concat)
    else:
        covered_count = sum(product(operand.shape) for operand in concat.operands)
        is_tiled = _may_be_equal(covered_count, product(concat.shape))
        require_invariant(
            is_tiled, "its operands have {} elements, but its shape is {}", covered_count, list(concat.shape)
        )


def _verify_state_access(access: tensor_ir.StateLoad | tensor_ir.StateStore) -> None:
    require_dtype("its storage", access.storage.dtype, access.dtype)
    if not isinstance(access.storage, tensor_ir.ResizableStorage):
        _require_shape("its storage", access.storage.shape, access.shape)
