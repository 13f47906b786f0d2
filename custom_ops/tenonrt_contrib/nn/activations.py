"""Gelu and its approximations."""

from onnx_ir import Value

from tenonrt.plugin import Builder, require_at_least
from tenonrt_contrib.primitives import require_input_shape, upcast
from tenonrt_contrib.schema import Float, OptionalFloat, expansion


def _emit_biased_gelu(op: Builder, x: Value, bias: Value | None, approximate: str) -> Value:
    if bias is None:
        return op.Gelu(x, approximate=approximate)
    require_at_least(op.type_of(x).ndim, 1, "the input's rank")
    require_input_shape(op, bias, op.type_of(x).shape[-1:], "bias")
    return op.CastLike(op.Gelu(op.Add(upcast(op, x), upcast(op, bias)), approximate=approximate), x)


@expansion("Gelu")
def gelu(op: Builder, x: Float) -> Value:
    return op.Gelu(x)


@expansion("BiasGelu")
def bias_gelu(op: Builder, x: Float, bias: Float) -> Value:
    return _emit_biased_gelu(op, x, bias, "none")


@expansion("FastGelu")
def fast_gelu(op: Builder, x: Float, bias: OptionalFloat) -> Value:
    return _emit_biased_gelu(op, x, bias, "tanh")


@expansion("QuickGelu")
def quick_gelu(op: Builder, x: Float, *, alpha: float = 1.702) -> Value:
    return op.Swish(x, alpha=alpha)
