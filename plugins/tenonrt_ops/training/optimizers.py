"""One optimizer step. After R and T, the inputs are all the tensors, then their gradients, then each state in turn."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from tenonrt.plugin import Array, InvalidArgument, Namespace, TensorType, like_broadcast, operator, require_choice
from tenonrt_ops.operands import require_scalar

_DOMAIN = "ai.onnx.preview.training"


def _infer_output_types(
    inputs_per_tensor: int,
    learning_rate: TensorType,
    update_count: TensorType,
    tensors: Sequence[TensorType],
    output_count: int,
) -> list[TensorType]:
    require_scalar(learning_rate, "R")
    require_scalar(update_count, "T")
    outputs_per_tensor = inputs_per_tensor - 1  # The gradient is not an output.
    tensor_count, remainder = divmod(len(tensors), inputs_per_tensor)
    if remainder or output_count != tensor_count * outputs_per_tensor:
        raise InvalidArgument(
            f"each tensor needs {inputs_per_tensor} inputs and {outputs_per_tensor} outputs, "
            f"but there are {len(tensors)} and {output_count}"
        )
    return [like_broadcast(*tensors[index::tensor_count]) for index in range(tensor_count)] * outputs_per_tensor


def _update_tensors(
    xp: Namespace,
    update_tensor: Callable[..., Sequence[Array]],
    learning_rate: Array,
    tensors: Sequence[Array],
    results: Sequence[TensorType],
) -> list[Array]:
    """Calls `update_tensor(learning_rate, x, gradient, *states)` for each optimized tensor, in that tensor's dtype."""
    tensor_count = len(tensors) - len(results)
    outputs_by_tensor = []
    for index, result in enumerate(results[:tensor_count]):
        rate = xp.cast(learning_rate, result.dtype)
        inputs = [xp.broadcast_to(xp.cast(x, result.dtype), result.shape) for x in tensors[index::tensor_count]]
        outputs_by_tensor.append(update_tensor(rate, *inputs))
    return list(chain.from_iterable(zip(*outputs_by_tensor)))


def _to_float64_scalars(xp: Namespace, *operands: Array) -> list[Array]:
    return [xp.cast(xp.reshape(operand, []), np.float64) for operand in operands]


def infer_adagrad_shape(
    learning_rate: TensorType, update_count: TensorType, *tensors: TensorType, output_count: int
) -> list[TensorType]:
    return _infer_output_types(3, learning_rate, update_count, tensors, output_count)


@operator("Adagrad", domain=_DOMAIN, shape=infer_adagrad_shape)
def adagrad(
    xp: Namespace,
    learning_rate: Array,
    update_count: Array,
    *tensors: Array,
    norm_coefficient: float,
    decay_factor: float,
    epsilon: float,
    results: Sequence[TensorType],
) -> list[Array]:
    def update_tensor(learning_rate: Array, x: Array, gradient: Array, squared_gradient: Array) -> list[Array]:
        gradient = norm_coefficient * x + gradient
        squared_gradient = squared_gradient + gradient * gradient
        return [x - learning_rate * gradient / (xp.sqrt(squared_gradient) + epsilon), squared_gradient]

    learning_rate, update_count = _to_float64_scalars(xp, learning_rate, update_count)
    return _update_tensors(xp, update_tensor, learning_rate / (1 + update_count * decay_factor), tensors, results)


def infer_adam_shape(
    learning_rate: TensorType, update_count: TensorType, *tensors: TensorType, output_count: int
) -> list[TensorType]:
    return _infer_output_types(4, learning_rate, update_count, tensors, output_count)


@operator("Adam", domain=_DOMAIN, shape=infer_adam_shape)
def adam(
    xp: Namespace,
    learning_rate: Array,
    update_count: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
    results: Sequence[TensorType],
) -> list[Array]:
    def update_tensor(
        learning_rate: Array, x: Array, gradient: Array, velocity: Array, squared_gradient: Array
    ) -> list[Array]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + (1 - alpha) * gradient
        squared_gradient = beta * squared_gradient + (1 - beta) * gradient * gradient
        x = x - learning_rate * velocity / (xp.sqrt(squared_gradient) + epsilon)
        return [(1 - norm_coefficient_post) * x, velocity, squared_gradient]

    learning_rate, update_count = _to_float64_scalars(xp, learning_rate, update_count)
    alpha_correction = 1 - xp.power(xp.constant(alpha, np.float64), update_count)
    beta_correction = 1 - xp.power(xp.constant(beta, np.float64), update_count)
    adjusted_rate = xp.where(
        update_count > 0, learning_rate * xp.sqrt(beta_correction) / alpha_correction, learning_rate
    )
    return _update_tensors(xp, update_tensor, adjusted_rate, tensors, results)


def infer_momentum_shape(
    learning_rate: TensorType, update_count: TensorType, *tensors: TensorType, mode: str, output_count: int
) -> list[TensorType]:
    require_choice("mode", mode, ("standard", "nesterov"))
    return _infer_output_types(3, learning_rate, update_count, tensors, output_count)


@operator("Momentum", domain=_DOMAIN, shape=infer_momentum_shape)
def momentum(
    xp: Namespace,
    learning_rate: Array,
    update_count: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
    results: Sequence[TensorType],
) -> list[Array]:
    def update_tensor(learning_rate: Array, x: Array, gradient: Array, velocity: Array) -> list[Array]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + xp.where(update_count > 0, beta * gradient, gradient)
        return [x - learning_rate * (gradient + alpha * velocity if mode == "nesterov" else velocity), velocity]

    learning_rate, update_count = _to_float64_scalars(xp, learning_rate, update_count)
    return _update_tensors(xp, update_tensor, learning_rate, tensors, results)
