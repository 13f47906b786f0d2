"""Operators that generate random numbers.

A node with a `seed` has its own generator, which is seeded once per session and advances with each run.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tenonrt.plugin import (
    Array,
    InvalidArgument,
    Namespace,
    Operator,
    TensorType,
    elements,
    like_input,
    new_generator,
    operator,
    require_at_least,
    require_choice,
)
from tenonrt_ops.dtypes import get_dtype, infer_shape_with_dtype
from tenonrt_ops.operands import require_rank, require_scalar

GeneratorGetter = Callable[[], Any]
"""Returns the random number generator for one run of a node."""
_MAX_FLOAT32_SCALE = 1e37  # A larger one could overflow before the offset is added.
_MAX_SAFE_LOGIT = 1e30  # Subtracting a larger one from a masked logit could overflow.


def _prepare_generator(attributes: Mapping[str, Any]) -> GeneratorGetter:
    if attributes["seed"] is None:
        return new_generator
    # RandomState's output is stable across NumPy versions, and ONNX's node cases for Dropout depend on it.
    generator = np.random.RandomState(int(attributes["seed"]) % (1 << 32))
    return lambda: generator


def _define_random_operator(
    op_type: str, shape: Callable[..., Any], since: int = 1, specialize: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Operator]:
    return operator(op_type, shape=shape, since=since, pure=False, prepare=_prepare_generator, specialize=specialize)


def _require_float_dtype(result: TensorType) -> TensorType:
    require_choice("dtype", result.dtype.name, ("float16", "bfloat16", "float32", "float64"))
    return result


def infer_random_shape(*, shape: Sequence[int], dtype: int) -> TensorType:
    require_at_least(min(shape, default=0), 0, "a size")
    return _require_float_dtype(TensorType(get_dtype(dtype), shape))


def infer_random_like_shape(x: TensorType, *, dtype: int | None) -> TensorType:
    return _require_float_dtype(infer_shape_with_dtype(x, dtype=dtype))


def _draw_affine(xp: Namespace, generator: Any, method: str, scale: float, offset: float, result: TensorType) -> Array:
    """Returns `scale * samples + offset`, where `samples` come from the `method` of `generator`."""
    library = xp.library
    has_float32_draws = isinstance(generator, np.random.Generator)
    is_float32_enough = result.dtype.itemsize <= 4 and abs(scale) < _MAX_FLOAT32_SCALE
    arguments = (np.float32,) if has_float32_draws and is_float32_enough else ()
    samples = library.asarray(getattr(generator, method)(result.shape, *arguments))
    if scale != 1:
        samples *= scale
    if offset != 0:
        samples += offset
    return samples


def _random_normal(
    xp: Namespace, *like: Array, mean: float, scale: float, prepared: GeneratorGetter, results: Sequence[TensorType]
) -> Array:
    return _draw_affine(xp, prepared(), "standard_normal", scale, mean, results[0])


def _random_uniform(
    xp: Namespace, *like: Array, low: float, high: float, prepared: GeneratorGetter, results: Sequence[TensorType]
) -> Array:
    return _draw_affine(xp, prepared(), "random", high - low, low, results[0])


random_normal = _define_random_operator("RandomNormal", infer_random_shape)(_random_normal)
random_normal_like = _define_random_operator("RandomNormalLike", infer_random_like_shape)(_random_normal)
random_uniform = _define_random_operator("RandomUniform", infer_random_shape)(_random_uniform)
random_uniform_like = _define_random_operator("RandomUniformLike", infer_random_like_shape)(_random_uniform)


@_define_random_operator("Bernoulli", infer_shape_with_dtype, since=15)
def bernoulli(xp: Namespace, probabilities: Array, *, prepared: GeneratorGetter) -> Array:
    return xp.library.asarray(prepared().random(probabilities.shape)) < probabilities


def infer_multinomial_shape(logits: TensorType, *, dtype: int, sample_size: int) -> TensorType:
    require_rank(logits, 2, "input")
    require_at_least(logits.shape[1], 1, "the number of classes")
    require_at_least(sample_size, 1, "its sample_size")
    require_choice("dtype", get_dtype(dtype).name, ("int32", "int64"))
    return TensorType(get_dtype(dtype), [logits.shape[0], sample_size])


def specialize_multinomial(
    logits: TensorType, *, dtype: int, sample_size: int, prepared: GeneratorGetter
) -> Callable[..., Array] | None:
    """One row, as in sampling a token, needs half the NumPy calls."""
    if logits.shape[0] != 1 or logits.dtype not in (np.float32, np.float64):
        return None
    result_dtype = get_dtype(dtype)

    def sample_row(logits: Array) -> Array:
        row = logits[0]
        maximum = row[row.argmax()]
        if not abs(maximum) < _MAX_SAFE_LOGIT:
            raise OverflowError(maximum)
        cumulative = np.add.accumulate(np.exp(row - maximum).astype(np.float64))
        samples = prepared().random((1, sample_size)) * cumulative[-1]
        return cumulative.searchsorted(samples, "right").astype(result_dtype)

    return sample_row


@_define_random_operator("Multinomial", infer_multinomial_shape, since=7, specialize=specialize_multinomial)
def multinomial(xp: Namespace, logits: Array, *, prepared: GeneratorGetter, results: Sequence[TensorType]) -> Array:
    library = xp.library
    row_maxima = library.maximum.reduce(logits, 1, keepdims=True)
    if not library.isfinite(row_maxima).all():
        raise InvalidArgument("each row of log-probabilities needs a finite value, and may not hold NaN or +infinity")
    cumulative = library.exp(logits - row_maxima).cumsum(1, np.float64)
    samples = library.asarray(prepared().random(results[0].shape)) * cumulative[:, -1:]
    if samples.shape[1] == 1:
        return (cumulative > samples).argmax(1, keepdims=True).astype(results[0].dtype)
    # Complex numbers are ordered by their real parts first, so one search covers all rows.
    rows = library.arange(len(logits))[:, None]
    flat_indices = library.searchsorted((rows + 1j * cumulative).ravel(), rows + 1j * samples, side="right")
    return flat_indices - rows * logits.shape[1]


def _dropout_inference(xp: Namespace, x: Array) -> list[Array]:
    return [x, xp.broadcast_to(xp.constant(True, bool), x.shape)]


def infer_dropout_7_shape(x: TensorType) -> list[TensorType]:
    """The mask has the input's dtype before opset 10."""
    return [like_input(x)] * 2


def infer_dropout_shape(
    x: TensorType, ratio_input: TensorType | None = None, training_mode: TensorType | None = None
) -> list[TensorType]:
    require_scalar(ratio_input, "ratio")
    require_scalar(training_mode, "training_mode")
    return [like_input(x), TensorType(bool, x.shape)]


dropout_7 = operator("Dropout", since=7, shape=infer_dropout_7_shape, arithmetic=False)(_dropout_inference)
dropout_10 = operator("Dropout", since=10, shape=infer_dropout_shape, arithmetic=False)(_dropout_inference)


@_define_random_operator("Dropout", infer_dropout_shape, since=12)
def dropout_12(
    xp: Namespace, x: Array, ratio_input: Array = None, training_mode: Array = None, *, prepared: GeneratorGetter
) -> list[Array]:
    if training_mode is None or not elements(training_mode)[0]:
        return _dropout_inference(xp, x)
    ratio = 0.5 if ratio_input is None else elements(ratio_input)[0]
    if not 0 <= ratio < 1:
        raise InvalidArgument(f"its ratio must be at least 0 and below 1, but is {ratio}")
    mask = xp.library.asarray(prepared().random(x.shape) >= ratio)
    return [x * mask / (1 - ratio), mask]
