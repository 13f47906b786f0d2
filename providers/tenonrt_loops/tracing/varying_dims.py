"""Finds the dims of a loop's state that change, by a fixed point over traces of its body.

The first trace assumes that none does. Each later one has the assumptions that the last trace did not contradict.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tenonrt.dims import Dim, is_nonnegative
from tenonrt.plugin import Shape


class StateAxis(NamedTuple):
    state_index: int
    axis: int

    def get_dim(self, shapes: Sequence[Shape]) -> Dim:
        return shapes[self.state_index][self.axis]


class DimGroup(NamedTuple):
    """Dims that change together, like the lengths of cached keys and values. One carried integer gives them all."""

    members: tuple[StateAxis, ...]
    is_relative: bool
    """Whether no member falls below its initial value, so that the integer is the growth. Otherwise it is the dim.

    That proves, for example, that `tokens[-1:]` has one element.
    """

    def compute_carried_value(self, shapes: Sequence[Shape], initial_shapes: Sequence[Shape]) -> Dim:
        member = self.members[0]
        return member.get_dim(shapes) - (member.get_dim(initial_shapes) if self.is_relative else 0)


def compute_state_shapes(
    initial_shapes: Sequence[Shape], groups: Sequence[DimGroup], carried_values: Sequence[Dim]
) -> list[Shape]:
    shapes = list(map(list, initial_shapes))
    for group, value in zip(groups, carried_values, strict=True):
        for state_index, axis in group.members:
            shapes[state_index][axis] = shapes[state_index][axis] + value if group.is_relative else value
    return list(map(tuple, shapes))


def refine_dim_groups(
    groups: Sequence[DimGroup], initial_shapes: Sequence[Shape], next_shapes: Sequence[Shape]
) -> list[DimGroup]:
    """The groups after a body that assumed `groups` gave `next_shapes`. They are equal if the assumption holds."""
    old_groups = {member: group for group in groups for member in group.members}
    partition: dict[tuple[bool, Hashable], list[StateAxis]] = defaultdict(list)
    for state_index, (initial_shape, next_shape) in enumerate(zip(initial_shapes, next_shapes, strict=True)):
        for axis, (initial_dim, next_dim) in enumerate(zip(initial_shape, next_shape, strict=True)):
            member = StateAxis(state_index, axis)
            old_group = old_groups.get(member)
            if old_group is None and next_dim == initial_dim:
                continue
            growth = next_dim - initial_dim
            is_relative = (old_group is None or old_group.is_relative) and is_nonnegative(growth)
            carried_values = growth if is_relative else (initial_dim, next_dim)
            partition[is_relative, (old_group, carried_values)].append(member)
    return [DimGroup(tuple(members), is_relative) for (is_relative, _), members in partition.items()]
