"""Tokenizer: splits strings into characters, at separators, or into the matches of a pattern."""

from collections.abc import Sequence
from typing import Annotated

from tenonrt.plugin import Array, InvalidArgument, Namespace, TensorType, assume_at_least, unknown_dim
from tenonrt_contrib.schema import Formal, expansion
from tenonrt_contrib.text.splitters import Splitter, build_splitter

_START_MARK = "\x02"
_END_MARK = "\x03"


def infer_tokenizer_shape(
    x: Annotated[TensorType, Formal("object")],
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
    prepared: Splitter,
) -> TensorType:
    if x.ndim not in (1, 2):
        raise InvalidArgument(f"its input has shape {list(x.shape)}, but must have rank 1 or 2")
    return TensorType(object, [*x.shape, unknown_dim()] if assume_at_least(x.size, 1) else [*x.shape[:-1], 0])


@expansion("Tokenizer", shape=infer_tokenizer_shape, prepare=build_splitter)
def tokenizer(xp: Namespace, x: Array, *, mark: int, pad_value: str, prepared: Splitter) -> Array:
    """An empty input gains no axis, and if no string has a token there are no marks either."""
    np = xp.library
    rows = list(map(prepared, x.flat))
    if not rows:
        return np.empty([*x.shape[:-1], 0], object)
    if mark and any(rows):
        rows = [[_START_MARK, *row, _END_MARK] for row in rows]
    width = max(map(len, rows))
    tokens = []
    for row in rows:
        tokens += row + [pad_value] * (width - len(row))
    return np.fromiter(tokens, object, len(tokens)).reshape(*x.shape, width)
