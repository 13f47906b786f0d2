"""UnfoldTensor: sliding windows along one axis, like `torch.Tensor.unfold`."""

from collections.abc import Sequence

from tenonrt.plugin import Array, Namespace, TensorType, axis_index, require_at_least
from tenonrt_contrib.schema import expansion


def _infer_unfold_shape(x: TensorType, *, size: int, dim: int = -1, step: int = 1) -> TensorType:
    axis = axis_index(dim, x.ndim)
    require_at_least(min(size, step), 1, "each of size and step")
    require_at_least(x.shape[axis], size, f"for this size, the length of axis {axis}")
    window_count = (x.shape[axis] - size) // step + 1
    return TensorType(x.dtype, [*x.shape[:axis], window_count, *x.shape[axis + 1 :], size])


@expansion("UnfoldTensor", shape=_infer_unfold_shape, arithmetic=False)
def unfold_tensor(xp: Namespace, x: Array, *, size: int, dim: int, step: int, results: Sequence[TensorType]) -> Array:
    axis = axis_index(dim, x.ndim)
    return xp.windows(x, axis, results[0].shape[axis], size, step, 1)
