"""The If operator."""

from typing import Any

from tenonrt.plugin import Array, Namespace, Subgraph, TensorType, ValueType, operator, require_equal
from tenonrt_ops.control_flow.subgraph_types import join_types, validate_output_count


def infer_if_shape(
    condition: TensorType, *, then_branch: Subgraph, else_branch: Subgraph, output_count: int
) -> list[ValueType | None]:
    require_equal(condition.size, 1, "the condition's element count and 1")
    for branch in (then_branch, else_branch):
        validate_output_count(branch, output_count)
    static_condition = None if condition.constant is None else bool(condition.constant.item())
    then_types = then_branch.infer(always_runs=static_condition is True)
    else_types = else_branch.infer(always_runs=static_condition is False)
    joined_types = list(map(join_types, then_types, else_types))  # Also checks that the dtypes agree.
    if static_condition is None:
        return joined_types
    return then_types if static_condition else else_types


@operator("If", shape=infer_if_shape, pure=False)
def if_(xp: Namespace, condition: Array, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple(xp.branch(condition, then_branch, else_branch))
