"""Transformations of a kernel's loop nest: substitution, flattening, splitting, reordering and coalescing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, pairwise

from tenonrt.dims import Dim, Symbol, get_coefficient, get_terms, substitute
from tenonrt_loops.ir.indexing import find_loop_indices, get_extent, get_size_hint, get_trip_count, unravel_index
from tenonrt_loops.ir.loop_ir import Buffer, IndexExpr, Kernel, Load, Reduction, SoftmaxDot, Value


def rewrite_values(root: Value, rewrite: Callable[[Value], Value]) -> Value:
    """Applies `rewrite` to each expression in `root`, operands first. Shared expressions stay shared."""
    rewritten: dict[Value, Value] = {}

    def visit(value: Value) -> Value:
        if value not in rewritten:
            operands = value.operands and tuple(map(visit, value.operands))
            updated = value if operands == value.operands else dataclasses.replace(value, operands=operands)
            rewritten[value] = rewrite(updated)
        return rewritten[value]

    return visit(root)


def replace_value(kernel: Kernel, old: Value, new: Value) -> Kernel:
    return dataclasses.replace(kernel, value=rewrite_values(kernel.value, lambda value: new if value is old else value))


def substitute_buffers(kernel: Kernel, replacements: Mapping[Buffer, Buffer]) -> Kernel:
    def replace_load(value: Value) -> Value:
        if isinstance(value, Load) and value.buffer in replacements:
            return dataclasses.replace(value, buffer=replacements[value.buffer])
        return value

    buffer = replacements.get(kernel.buffer, kernel.buffer)
    return dataclasses.replace(kernel, buffer=buffer, value=rewrite_values(kernel.value, replace_load))


def substitute_loops(
    kernel: Kernel, substitutions: Mapping[Symbol, Dim], new_loops: Mapping[Symbol, Sequence[Symbol]]
) -> Kernel:
    """Applies `substitutions` to every index expression.

    In each nest, a substituted loop is replaced by its `new_loops`, or removed if it has none.
    """

    def update_nest(loops: Iterable[Symbol]) -> tuple[Symbol, ...]:
        nest: list[Symbol] = []
        for loop in loops:
            nest += new_loops.get(loop, ()) if loop in substitutions else [loop]
        return tuple(nest)

    def update_value(value: Value) -> Value:
        if isinstance(value, Load):
            offset = substitute(value.offset, substitutions)
            return value if offset is value.offset else dataclasses.replace(value, offset=offset)
        if isinstance(value, IndexExpr):
            dim = substitute(value.dim, substitutions)
            return value if dim is value.dim else dataclasses.replace(value, dim=dim)
        if isinstance(value, Reduction):
            loops = update_nest(value.loops)
            return value if loops == value.loops else dataclasses.replace(value, loops=loops)
        return value

    return dataclasses.replace(
        kernel,
        loops=update_nest(kernel.loops),
        offset=substitute(kernel.offset, substitutions),
        value=rewrite_values(kernel.value, update_value),
    )


def flatten_loops(kernel: Kernel, loops: Sequence[Symbol], name: str) -> tuple[Kernel, Symbol]:
    """Merges `loops` into one, even if offsets then need divisions. For no loops it returns an index of extent 1."""
    if len(loops) == 1:
        return kernel, loops[0]
    flat_loop = Symbol(name, get_trip_count(loops))
    if not loops:
        return kernel, flat_loop
    coordinates = unravel_index(flat_loop, [get_extent(loop) for loop in loops])
    return substitute_loops(kernel, dict(zip(loops, coordinates)), {loops[0]: [flat_loop]}), flat_loop


def split_divided_loops(kernel: Kernel) -> tuple[Kernel, dict[Symbol, Dim]]:
    """Splits each loop that an offset divides by a factor of its extent, as after a reshape, so the offset is affine.

    Also returns each split loop's index in terms of the new loops.
    """
    all_substitutions: dict[Symbol, Dim] = {}
    while division := _find_divided_loop(kernel):
        loop, divisor = division
        outer = Symbol(f"{loop.name}o", get_extent(loop) // divisor)
        inner = Symbol(f"{loop.name}i", divisor)
        substitution = {loop: outer * divisor + inner}
        kernel = substitute_loops(kernel, substitution, {loop: [outer, inner]})
        all_substitutions = {old: substitute(new, substitution) for old, new in all_substitutions.items()}
        all_substitutions |= substitution
    return kernel, all_substitutions


def _find_divided_loop(kernel: Kernel) -> tuple[Symbol, Dim] | None:
    splittable = set(kernel.loops)
    for reduction in kernel.find_reductions():
        if not isinstance(reduction, SoftmaxDot):
            splittable.update(reduction.loops)
    for expression in kernel.get_index_expressions():
        for atom in chain.from_iterable(get_terms(expression)):
            if atom.op != "floordiv":
                continue
            loop, divisor = atom.args
            if not isinstance(loop, Symbol) or loop not in splittable:
                continue
            extent = get_extent(loop)
            if divisor != extent and extent // divisor * divisor == extent:
                return loop, divisor
    return None


def sort_loops_by_stride(loops: Sequence[Symbol], offset: Dim) -> tuple[Symbol, ...]:
    """Orders `loops` by decreasing stride in `offset`. A loop with a zero or non-affine stride keeps its position."""
    if len(loops) < 2:
        return tuple(loops)
    strides = {}
    for loop in loops:
        stride = get_coefficient(offset, loop)
        if stride is not None and stride != 0:
            strides[loop] = abs(get_size_hint(stride))
    sorted_loops = iter(sorted(strides, key=lambda loop: -strides[loop]))
    return tuple(next(sorted_loops) if loop in strides else loop for loop in loops)


def find_dominant_offset(value: Value, loops: Iterable[Symbol]) -> Dim:
    """The offset of the load that should decide the order of `loops`: not a weight's, and using the most of them."""
    loop_set = set(loops)

    def get_priority(load: Load) -> tuple[bool, int]:
        return load.buffer.weight is None, len(loop_set & load.free_indices)

    loads = [load for load in value.walk() if isinstance(load, Load)]
    return max(loads, key=get_priority).offset if loads else 0


def coalesce_loops(kernel: Kernel) -> Kernel:
    """Orders every nest by stride, and then merges adjacent loops that are contiguous in every index expression."""
    kernel = _sort_nests_by_stride(kernel)
    expressions = list(dict.fromkeys(kernel.get_index_expressions()))
    substitutions: dict[Symbol, Dim] = {}
    new_loops: dict[Symbol, list[Symbol]] = {}
    for nest in [kernel.loops, *(reduction.loops for reduction in kernel.find_reductions())]:
        for run in _find_contiguous_runs(nest, expressions):
            innermost = run[-1]
            merged = Symbol(f"{innermost.name}m", get_trip_count(run))
            substitutions |= dict.fromkeys(run, 0)
            substitutions[innermost] = merged
            new_loops[innermost] = [merged]
    return substitute_loops(kernel, substitutions, new_loops) if substitutions else kernel


def _sort_nests_by_stride(kernel: Kernel) -> Kernel:
    def sort_reduction_loops(value: Value) -> Value:
        if isinstance(value, Reduction) and len(value.loops) > 1:
            offset = find_dominant_offset(value, value.loops)
            return dataclasses.replace(value, loops=sort_loops_by_stride(value.loops, offset))
        return value

    value = kernel.value
    if any(len(reduction.loops) > 1 for reduction in kernel.find_reductions()):
        value = rewrite_values(value, sort_reduction_loops)
    return dataclasses.replace(kernel, loops=sort_loops_by_stride(kernel.loops, kernel.offset), value=value)


def _find_contiguous_runs(nest: Sequence[Symbol], expressions: Sequence[Dim]) -> list[list[Symbol]]:
    runs = [list(nest[:1])]
    for outer, inner in pairwise(nest):
        if all(_is_contiguous(expression, outer, inner) for expression in expressions):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    return [run for run in runs if len(run) > 1]


def _is_contiguous(expression: Dim, outer: Symbol, inner: Symbol) -> bool:
    """Whether one step of `outer` advances `expression` as far as all the steps of `inner`."""
    inner_stride = get_coefficient(expression, inner)
    if inner_stride is None or find_loop_indices(inner_stride):
        return False
    return get_coefficient(expression, outer) == inner_stride * get_extent(inner)
