"""MelWeightMatrix: a bank of triangular filters on the mel scale."""

from collections.abc import Sequence

import numpy as np

from tenonrt.dims import is_nonnegative
from tenonrt.plugin import Array, Namespace, TensorType, operator
from tenonrt_ops.dtypes import get_dtype
from tenonrt_ops.operands import read_dim, require_scalar

_MAX_FLOAT32_INTEGER = 1 << 24


def infer_mel_shape(
    num_mel_bins: TensorType, dft_length: TensorType, sample_rate: TensorType, *edges: TensorType, output_datatype: int
) -> TensorType:
    read_dim(sample_rate, "sample_rate", 1)
    for edge, name in zip(edges, ("lower_edge_hertz", "upper_edge_hertz")):
        require_scalar(edge, name)
    return TensorType(
        get_dtype(output_datatype),
        [read_dim(dft_length, "dft_length", 1) // 2 + 1, read_dim(num_mel_bins, "num_mel_bins")],
    )


@operator("MelWeightMatrix", since=17, shape=infer_mel_shape)
def mel_weight_matrix(xp: Namespace, *operands: Array, results: Sequence[TensorType]) -> Array:
    """As in ONNX's node case, band edges lie on integer bins, and the last is one step below `upper_edge_hertz`."""
    bin_count, band_count = results[0].shape
    _, dft_length, sample_rate, lower_hertz, upper_hertz = (xp.cast(xp.reshape(x, [1]), np.float64) for x in operands)

    def to_bin(hertz: Array) -> Array:
        return xp.floor((dft_length + 1) * hertz / sample_rate)

    is_ordered = (lower_hertz >= 0) & (lower_hertz <= upper_hertz)
    is_valid = is_ordered & (sample_rate >= 1) & (to_bin(upper_hertz) <= xp.constant(bin_count, np.float64))
    error_message = "the edges must be in ascending order, between 0 and half the sample rate, and sample_rate positive"
    zero = xp.check_range(xp.cast(~is_valid, np.int64), 0, error_message)

    lower_mel, upper_mel = (xp.map("log1p", hertz / 700) for hertz in (lower_hertz, upper_hertz))
    mel_step = (upper_mel - lower_mel) / xp.constant(band_count + 2, np.float64)
    mels = xp.cast(xp.arange(band_count + 2) + zero, np.float64) * mel_step + lower_mel
    edge_bins = to_bin(xp.maximum(700 * xp.map("expm1", mels), lower_hertz))
    # The bins are integers, so a float32 quotient of their differences is the float64 one, rounded.
    is_exact_in_float32 = results[0].dtype == np.float32 and is_nonnegative(_MAX_FLOAT32_INTEGER - bin_count)
    dtype = np.float32 if is_exact_in_float32 else np.float64
    edge_bins = xp.cast(edge_bins, dtype)
    left, center, right = (xp.slice(edge_bins, 0, start, band_count) for start in range(3))
    bins = xp.reshape(xp.cast(xp.arange(bin_count), dtype), [bin_count, 1])
    zero_bins = xp.where(bins < center, left, right)
    is_inside = (left < bins) & (bins < right)
    return xp.where(bins == center, 1, xp.where(is_inside, (bins - zero_bins) / (center - zero_bins), 0))
