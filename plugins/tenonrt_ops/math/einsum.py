"""Einsum, as a chain of contractions of two operands."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

import numpy as np

from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    Shape,
    TensorType,
    assume_equal,
    broadcast_shapes,
    operator,
    require_equal,
)

Labels = list[str]
"""One label per axis: its letter, or for an axis of the ellipsis its negative index within the ellipsis."""

_TERM_PATTERN = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_SIZE_HINT = 64
"""The size assumed for a symbolic dim when choosing the contraction order."""


class _Operand(NamedTuple):
    array: Array
    labels: Labels


def _parse_term(term: str, ndim: int) -> Labels:
    match = _TERM_PATTERN.fullmatch(term)
    if not match:
        raise InvalidArgument(f"the term {term!r} of its equation must be letters with at most one '...'")
    head, ellipsis, tail = match.groups()
    ellipsis_rank = ndim - len(head + tail)
    if ellipsis_rank < 0 or (ellipsis_rank and not ellipsis):
        raise InvalidArgument(f"the term {term!r} of its equation does not fit a tensor of rank {ndim}")
    return [*head, *map(str, range(-ellipsis_rank, 0)), *tail]


def _parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    require_equal(left.count(",") + 1, len(ranks), f"the numbers of terms in {equation!r} and of inputs")
    terms = [_parse_term(term, ndim) for term, ndim in zip(left.split(","), ranks)]
    input_labels = {label for term in terms for label in term}
    if not arrow:
        unique_letters = sorted(label for label in input_labels if label.isalpha() and left.count(label) == 1)
        right = "..." + "".join(unique_letters)
    output_rank = len([character for character in right if character.isalpha()])
    if "..." in right:
        output_rank += len([label for label in input_labels if not label.isalpha()])
    output = _parse_term(right, output_rank)
    if len(set(output)) < len(output) or not input_labels.issuperset(output):
        raise InvalidArgument(f"each letter of the output in {equation!r} must appear there once, and also in an input")
    return terms, output


def _infer_label_sizes(terms: Sequence[Labels], shapes: Sequence[Shape]) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms, shapes):
        for label, size in zip(term, shape):
            require_equal(shape[term.index(label)], size, f"the sizes of the diagonal {label!r}")
            try:
                (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])
            except InvalidArgument:
                name = label if label.isalpha() else "..."
                raise InvalidArgument(
                    f"the sizes of {name!r} must be equal or 1, but are {sizes[label]} and {size}"
                ) from None
    return sizes


def infer_einsum_shape(*operands: TensorType, equation: str) -> TensorType:
    terms, output = _parse_equation(equation, [x.ndim for x in operands])
    sizes = _infer_label_sizes(terms, [x.shape for x in operands])
    return TensorType(operands[0].dtype, [sizes[label] for label in output])


@operator("Einsum", since=12, shape=infer_einsum_shape)
def einsum(xp: Namespace, *operands: Array, equation: str, results: Sequence[TensorType]) -> Array:
    terms, output = _parse_equation(equation, [x.ndim for x in operands])
    sizes = _infer_label_sizes(terms, [x.shape for x in operands])
    pending = [_prepare_operand(xp, x, term, sizes) for x, term in zip(operands, terms)]
    pending = [
        _sum_dead_labels(xp, operand, _find_live_labels(pending, [index], output))
        for index, operand in enumerate(pending)
    ]
    while len(pending) > 1:
        pair = min(combinations(range(len(pending)), 2), key=lambda pair: _estimate_cost(pending, pair, sizes))
        contracted = _contract_pair(xp, pending[pair[0]], pending[pair[1]], _find_live_labels(pending, pair, output))
        pending = [contracted, *(operand for index, operand in enumerate(pending) if index not in pair)]
    return xp.reshape(_align_axes(xp, pending[0], output), results[0].shape)


def _prepare_operand(xp: Namespace, x: Array, term: Labels, sizes: Mapping[str, Dim]) -> _Operand:
    """Drops the axes of `x` that broadcast, and takes the diagonal for each repeated label."""
    labels = [label for label, size in zip(term, x.shape) if size != 1 and assume_equal(size, sizes[label])]
    x = xp.reshape(x, [sizes[label] for label in labels])
    while len(set(labels)) < len(labels):
        repeated = next(label for label in labels if labels.count(label) > 1)
        size = sizes[repeated]
        diagonal_axes = [axis for axis, label in enumerate(labels) if label == repeated][:2]
        other_axes = [axis for axis in range(x.ndim) if axis not in diagonal_axes]
        other_dims = [x.shape[axis] for axis in other_axes]
        matrices = xp.reshape(xp.transpose(x, other_axes + diagonal_axes), [*other_dims, size * size])
        x = xp.take(matrices, xp.arange(size) * xp.constant(size + 1, np.int64), len(other_axes))
        labels = [*(labels[axis] for axis in other_axes), repeated]
    return _Operand(x, labels)


def _find_live_labels(operands: Sequence[_Operand], consumed: Collection[int], output: Labels) -> set[str]:
    """Returns the labels used by `output`, or by an operand whose index is not in `consumed`."""
    return set(output).union(*(operand.labels for index, operand in enumerate(operands) if index not in consumed))


def _estimate_cost(operands: Sequence[_Operand], pair: Collection[int], sizes: Mapping[str, Dim]) -> int:
    labels = {label for index in pair for label in operands[index].labels}
    loop_sizes = [sizes[label] for label in labels]
    return prod(size if isinstance(size, int) else _SIZE_HINT for size in loop_sizes)


def _sum_dead_labels(xp: Namespace, operand: _Operand, live_labels: set[str]) -> _Operand:
    x, labels = operand
    dead_axes = [axis for axis, label in enumerate(labels) if label not in live_labels]
    if not dead_axes:
        return operand
    total = xp.reshape(xp.sum(x, dead_axes), [size for label, size in zip(labels, x.shape) if label in live_labels])
    return _Operand(total, [label for label in labels if label in live_labels])


def _align_axes(xp: Namespace, operand: _Operand, order: Labels) -> Array:
    """Returns `operand` with one axis per label in `order`. A label that it lacks gets an axis of size 1."""
    x, labels = operand
    transposed = xp.transpose(x, [labels.index(label) for label in order if label in labels])
    return xp.reshape(transposed, [x.shape[labels.index(label)] if label in labels else 1 for label in order])


def _contract_pair(xp: Namespace, a: _Operand, b: _Operand, live_labels: set[str]) -> _Operand:
    shared = [label for label in a.labels if label in b.labels]
    free = [label for label in dict.fromkeys(shared + a.labels + b.labels) if label in live_labels]
    summed = [label for label in shared if label not in live_labels]
    left = _align_axes(xp, a, free + summed)
    right = _align_axes(xp, b, free + summed)
    return _Operand(xp.contract(left, right, len(summed)) if summed else left * right, free)
