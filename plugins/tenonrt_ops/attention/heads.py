"""Conversions between packed hidden vectors and attention heads."""

from collections.abc import Sequence

from tenonrt.plugin import Array, Dim, InvalidArgument, Namespace, TensorType, exact_quotient


def infer_split_heads_shape(x: TensorType, num_heads: int | None, description: str, attribute_name: str) -> TensorType:
    """Returns the type of the result of `split_heads`. The last two parameters are for error messages."""
    if x.ndim not in (3, 4):
        raise InvalidArgument(f"{description} must have rank 3 or 4, not shape {list(x.shape)}")
    if x.ndim == 4:
        return x
    head_size = exact_quotient(x.shape[2], num_heads or 0, f"the hidden size of {description}", attribute_name)
    return TensorType(x.dtype, [x.shape[0], num_heads or 0, x.shape[1], head_size])


def split_heads(xp: Namespace, x: Array, num_heads: int | None) -> Array:
    """Maps [batch, length, hidden_size] to [batch, num_heads, length, head_size]. Rank 4 is returned unchanged."""
    if x.ndim == 4 or num_heads is None:
        return x
    return xp.transpose(xp.reshape(x, [*x.shape[:2], num_heads, x.shape[2] // num_heads]), [0, 2, 1, 3])


def merge_heads(xp: Namespace, x: Array, shape: Sequence[Dim]) -> Array:
    """The inverse of `split_heads`, for an output of the given `shape`."""
    return x if len(shape) == 4 else xp.reshape(xp.transpose(x, [0, 2, 1, 3]), shape)


def repeat_heads(xp: Namespace, x: Array, num_heads: Dim) -> Array:
    """Repeats each head consecutively until there are `num_heads`, for grouped-query attention."""
    batch, source_heads, *trailing_dims = x.shape
    if source_heads == num_heads:
        return x
    copies = xp.broadcast_to(
        xp.reshape(x, [batch, source_heads, 1, *trailing_dims]),
        [batch, source_heads, num_heads // source_heads, *trailing_dims],
    )
    return xp.reshape(copies, [batch, num_heads, *trailing_dims])
