"""Matmuls and convolutions fused with adjacent transposes, scale factors and activations."""

from collections.abc import Sequence

from onnx_ir import Value

from tenonrt.plugin import Builder, InvalidArgument, require_at_least, require_choice, require_equal
from tenonrt_contrib.primitives import add_optional, emit_float, require_input_shape, upcast
from tenonrt_contrib.schema import Float, OptionalFloat, OptionalInts, expansion

_ACTIVATION_PARAMETERS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "Celu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _apply_activation(op: Builder, x: Value, name: str, supplied: dict[str, float | None]) -> Value:
    if not name:
        return x
    require_choice("its attribute 'activation'", name, _ACTIVATION_PARAMETERS)
    required = _ACTIVATION_PARAMETERS[name]
    parameters = {}
    for key in required:
        value = supplied.get(key)
        if value is None:
            raise InvalidArgument(f"its activation {name} needs a value for {' and '.join(required)}")
        parameters[key] = value
    if name == "Clip":
        return op.Clip(x, emit_float(op, parameters["min"], like=x), emit_float(op, parameters["max"], like=x))
    if name in ("ScaledTanh", "ParametricSoftplus"):
        function = op.Tanh if name == "ScaledTanh" else op.Softplus
        alpha = emit_float(op, parameters["alpha"], like=x)
        beta = emit_float(op, parameters["beta"], like=x)
        return op.Mul(alpha, function(op.Mul(beta, x)))
    return getattr(op, name)(x, **parameters)


@expansion("FusedConv")
def fused_conv(
    op: Builder,
    x: Float,
    w: Float,
    bias: OptionalFloat,
    z: OptionalFloat,
    *,
    kernel_shape: OptionalInts = None,
    strides: OptionalInts = None,
    dilations: OptionalInts = None,
    pads: OptionalInts = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Value:
    """`z` is added before the activation."""
    window = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations, "pads": pads}
    y = op.Conv(x, w, bias, auto_pad=auto_pad, group=group, **window)
    spatial_dims = [None] * (op.type_of(x).ndim - 2)
    require_input_shape(op, z, [*op.type_of(x).shape[:1], *op.type_of(w).shape[:1], *spatial_dims], "z")
    parameter_names = _ACTIVATION_PARAMETERS.get(activation, ())
    return _apply_activation(op, add_optional(op, y, z), activation, dict(zip(parameter_names, activation_params)))


@expansion("FusedGemm")
def fused_gemm(
    op: Builder,
    a: Float,
    b: Float,
    c: OptionalFloat,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y = op.Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _apply_activation(op, y, activation, parameters)


def _transpose_operand(op: Builder, x: Value, transpose: int, transpose_batch: int) -> Value:
    """`transpose_batch` moves the first axis after the batch axes. `transpose` has no effect on a vector."""
    permutation = list(range(op.type_of(x).ndim))
    if transpose_batch:
        permutation = [*permutation[1:-1], 0, permutation[-1]]
    if transpose:
        permutation[-2:] = permutation[-2:][::-1]
    return upcast(op, x) if permutation == sorted(permutation) else op.Transpose(upcast(op, x), perm=permutation)


def _expand_fused_matmul(
    op: Builder,
    a: Float,
    b: Float,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    if transBatchA or transBatchB:
        rank = require_equal(op.type_of(a).ndim, op.type_of(b).ndim, "with transBatchA or transBatchB, the two ranks")
        require_at_least(rank, 3, "with transBatchA or transBatchB, each rank")
    y = op.MatMul(_transpose_operand(op, a, transA, transBatchA), _transpose_operand(op, b, transB, transBatchB))
    return op.CastLike(y if alpha == 1 else op.Mul(y, emit_float(op, alpha, like=y)), a)


fused_matmul = expansion("FusedMatMul")(_expand_fused_matmul)
transpose_matmul = expansion("TransposeMatMul")(_expand_fused_matmul)
