"""Last-use analysis of a straight-line sequence of steps."""

from collections.abc import Container, Hashable, Iterable, Sequence


def compute_last_uses[Value: Hashable](
    values_by_step: Sequence[Iterable[Value]], live_out: Container[Value] = ()
) -> list[list[Value]]:
    """Returns, for each step, the values that no later step mentions, which can be freed once it has run.

    `values_by_step` holds the inputs and outputs of each step. A value in `live_out` is never listed.
    """
    last_step = {value: index for index, values in enumerate(values_by_step) for value in values}
    last_uses: list[list[Value]] = [[] for _ in values_by_step]
    for value, index in last_step.items():
        if value not in live_out:
            last_uses[index].append(value)
    return last_uses
