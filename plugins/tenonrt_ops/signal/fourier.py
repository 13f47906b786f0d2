"""The discrete Fourier transform and the short-time Fourier transform."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tenonrt import dims
from tenonrt.dims import product
from tenonrt.plugin import (
    Array,
    Dim,
    InvalidArgument,
    Namespace,
    TensorType,
    axis_index,
    elements,
    integers,
    operator,
    require_at_least,
    require_equal,
    unknown_dim,
)
from tenonrt_loops.ir.extern import FourierParams
from tenonrt_ops.nn.overlap_add import pad_or_crop
from tenonrt_ops.operands import read_dim, require_rank, require_scalar
from tenonrt_ops.specialized_functions import invert_complex_spectrum

_BRANCH_CUT_OFFSET = 2.0**-60


def _validate_signal(x: TensorType, component_counts: Sequence[int]) -> None:
    description = "the last axis (1 for a real signal, 2 for a complex one)"
    require_at_least(x.shape[-1], min(component_counts), description)
    require_at_least(max(component_counts), x.shape[-1], f"to hold {description}, this transform's limit")


def _transform(
    xp: Namespace, x: Array, *, is_onesided: bool, is_inverse: bool = False, is_eager: bool = False
) -> Array:
    """Maps `[..., point, component]` to `[..., bin, 2]`. As in onnxruntime, a one-sided one accepts complex `x`."""
    *leading_dims, length, component_count = x.shape
    row_count = product(leading_dims)
    bin_count = length // 2 + 1 if is_onesided else length
    params = FourierParams(length, component_count, is_onesided, is_inverse)
    rows = xp.reshape(x, [row_count, length, component_count])
    if is_eager:
        y = _transform_eagerly(xp, params, rows)
    else:
        y = xp.call_extern_kernel(params, _transform_eagerly, TensorType(x.dtype, [row_count, bin_count, 2]), rows)
    return xp.reshape(y, [*leading_dims, bin_count, 2])


def _transform_eagerly(xp: Namespace, params: FourierParams, rows: Array) -> Array:
    library = xp.library
    complex_dtype = f"c{2 * rows.itemsize}"
    is_real = params.component_count == 1
    signal = (rows if is_real else library.ascontiguousarray(rows).view(complex_dtype))[..., 0]
    if params.is_inverse:
        spectrum = library.fft.ifft(signal)
    elif params.is_onesided and is_real:
        spectrum = library.fft.rfft(signal)
    else:
        spectrum = library.fft.fft(signal)
    if params.is_onesided:
        spectrum = spectrum[:, : params.length // 2 + 1]
    return library.ascontiguousarray(spectrum[..., None], complex_dtype).view(rows.dtype)


def _resolve_signal_axis(axis: Any, ndim: int) -> int:
    (axis_value,) = [axis] if isinstance(axis, int) else integers(axis)
    if axis_index(axis_value, ndim) == ndim - 1:
        raise InvalidArgument(f"axis {axis_value} is the last, which holds the real and imaginary parts")
    return axis_value % ndim


def infer_dft_shape(
    x: TensorType, dft_length: TensorType | None = None, axis: Any = None, *, inverse: int, onesided: int
) -> TensorType:
    require_at_least(x.ndim, 2, "the input's rank")
    _validate_signal(x, [2] if inverse and onesided else [1, 2])
    require_scalar(axis if isinstance(axis, TensorType) else None, "axis")
    component_count = 1 if inverse and onesided else 2
    if isinstance(axis, TensorType) and axis.constant is None:
        return TensorType(x.dtype, [*(unknown_dim() for _ in x.shape[:-1]), component_count])
    axis = _resolve_signal_axis(-2 if axis is None else axis, x.ndim)
    default_length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    size = default_length if dft_length is None else read_dim(dft_length, "dft_length")
    require_at_least(size, 1, "the transform's length")
    size = size // 2 + 1 if onesided and not inverse else size
    return TensorType(x.dtype, [*x.shape[:axis], size, *x.shape[axis + 1 : -1], component_count])


def specialize_dft(
    x: TensorType, dft_length: TensorType | None = None, axis: Any = None, *, inverse: int, onesided: int
) -> Callable[..., Array] | None:
    """Only for the two-sided inverse, which is never compiled."""
    if not inverse or onesided or dft_length or x.shape[-1] != 2 or x.dtype not in (np.float32, np.float64):
        return None
    if isinstance(axis, TensorType) and axis.constant is None:
        return None
    return partial(invert_complex_spectrum, _resolve_signal_axis(-2 if axis is None else axis, x.ndim))


@operator("DFT", since=17, shape=infer_dft_shape, specialize=specialize_dft)
def dft(
    xp: Namespace,
    x: Array,
    dft_length: Array = None,
    axis: Any = None,
    *,
    inverse: int,
    onesided: int,
    results: Sequence[TensorType],
) -> Array:
    axis = _resolve_signal_axis(-2 if axis is None else axis, x.ndim)
    point_axis = x.ndim - 2
    order = list(range(x.ndim))
    order[axis], order[point_axis] = point_axis, axis
    x = xp.transpose(x, order)
    if inverse:
        length = results[0].shape[axis]
        spectrum = _fold_negative_frequencies(xp, x, length) if onesided else x
        spectrum = pad_or_crop(xp, spectrum, point_axis, 0, length)
        # ONNX's node case for a two-sided inverse expects NumPy's own rounding error in bins that are exactly 0.
        y = _transform(xp, spectrum, is_onesided=False, is_inverse=True, is_eager=not onesided)
        y = xp.slice(y, point_axis + 1, 0, results[0].shape[-1])
    else:
        length = x.shape[point_axis] if dft_length is None else elements(dft_length)[0]
        y = _transform(xp, pad_or_crop(xp, x, point_axis, 0, length), is_onesided=bool(onesided))
    return xp.transpose(y, order)


def _fold_negative_frequencies(xp: Namespace, spectrum: Array, length: Dim) -> Array:
    """Doubles each bin that has a conjugate, so that the real part of the inverse transform is the real signal.

    Bin 0 and the Nyquist bin have none, and their imaginary parts are ignored.
    """
    bin_count = dims.minimum(spectrum.shape[-2], length // 2 + 1)
    spectrum = xp.slice(spectrum, spectrum.ndim - 2, 0, bin_count)
    bins = xp.reshape(xp.arange(bin_count), [bin_count, 1])
    has_conjugate = (bins > 0) & (2 * bins < xp.constant(length, np.int64))
    return xp.where(has_conjugate, 2 * spectrum, xp.where(xp.arange(2) == 0, spectrum, 0))


def infer_stft_shape(
    signal: TensorType,
    frame_step: TensorType,
    window: TensorType | None = None,
    frame_length: TensorType | None = None,
    *,
    onesided: int,
) -> TensorType:
    if signal.ndim == 2:  # torch.stft exports a real signal without its last axis, and onnxruntime accepts that.
        signal = TensorType(signal.dtype, [*signal.shape, 1])
    require_rank(signal, 3, "signal")
    _validate_signal(signal, [1, 2])
    frame_size = signal.shape[1] if frame_length is None else read_dim(frame_length, "frame_length")
    if window is not None:
        require_rank(window, 1, "window")
        if frame_length is not None:
            require_equal(window.shape[0], frame_size, "the window's length and frame_length")
        frame_size = window.shape[0]
    require_at_least(frame_size, 1, "a frame's length")
    require_at_least(signal.shape[1], frame_size, "to hold a frame, the signal's length")
    frame_count = (signal.shape[1] - frame_size) // read_dim(frame_step, "frame_step", 1) + 1
    return TensorType(signal.dtype, [signal.shape[0], frame_count, frame_size // 2 + 1 if onesided else frame_size, 2])


@operator("STFT", since=17, shape=infer_stft_shape)
def stft(
    xp: Namespace,
    signal: Array,
    frame_step: Array,
    window: Array = None,
    frame_length: Array = None,
    *,
    onesided: int,
    results: Sequence[TensorType],
) -> Array:
    """Applies the window and the transform in float64, where the product of two float32 values is exact.

    In float32 the terms of a low-energy bin can cancel to exactly 0, which makes a phase `Atan(imag / real)` NaN.
    """
    frame_count = results[0].shape[1]
    if window is not None:
        frame_size = window.shape[0]
    elif frame_length is not None:
        frame_size = elements(frame_length)[0]
    else:
        frame_size = signal.shape[1]
    samples = signal if signal.ndim == 3 else xp.reshape(signal, [*signal.shape, 1])
    stride = 1 if frame_count == 1 else integers(frame_step)[0]  # An unused step may overflow a stride in bytes.
    frames = xp.cast(xp.transpose(xp.windows(samples, 1, frame_count, frame_size, stride, 1), [0, 1, 3, 2]), np.float64)
    if window is not None:
        frames = frames * xp.reshape(xp.cast(window, np.float64), [frame_size, 1])
    spectrum = _transform(xp, frames, is_onesided=bool(onesided))
    real, imag = (xp.slice(spectrum, 3, component, 1) for component in (0, 1))
    parts = [real, _move_above_branch_cut(xp, real, imag)]
    return xp.concatenate([xp.cast(part, signal.dtype) for part in parts], 3)


def _move_above_branch_cut(xp: Namespace, real: Array, imag: Array) -> Array:
    """Returns `imag`, but positive and far below one ulp for each negative real bin such as bin 0 of a real signal.

    Its phase is +pi in the framework that trained the model. An exported atan2 gives that only if `imag > 0`, else -pi.
    """
    is_on_cut = (imag == 0) & (real < 0) & (real > -np.inf)
    return xp.where(is_on_cut, -_BRANCH_CUT_OFFSET * real, imag)
