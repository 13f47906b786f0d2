import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import tenonrt
from tests.plugins.passes.harness import (
    apply_and_check,
    assert_rewrites_to,
    assert_unchanged,
    build_model,
    create_oracle,
    format_op_types,
    generate_feeds,
    generate_floats,
    parametrize_cases,
)

f32 = np.float32
u8 = np.uint8
i8 = np.int8
DIM_SIZES = [{"n": 2}, {"n": 1}]
# Scales are powers of two, so that the float operators are exact too and the results must be equal.
QUANTIZATION_PARAMS = {"xs": f32(1 / 16), "xz": u8(60), "ws": f32(1 / 64), "wz": i8(0), "ys": f32(1 / 4), "yz": u8(128)}
PER_CHANNEL_PARAMS = {"ws": f32([1 / 64, 1 / 32, 1 / 128]), "wz": np.zeros(3, i8)}


def generate_weights(*shape):
    return (generate_floats(*shape) * 100).astype(i8)


def build_qdq_group(layer, x, w, axis=0, outputs="y", last="QuantizeLinear(c,ys,yz)", bias_scale=1, **overrides):
    constants = QUANTIZATION_PARAMS | {"w": w, "b": np.int32([100, -2000, 7])} | overrides
    constants["bs"] = f32(constants["xs"] * constants["ws"] * bias_scale)
    bias = "e=DequantizeLinear<axis=0>(b,bs)" if ",e)" in layer else ""
    body = f"a=DequantizeLinear(x,xs,xz) d=DequantizeLinear<axis={axis}>(w,ws,wz) {bias} c={layer} y={last}"
    return build_model(x, body, outputs, **constants)


def build_conv_group(layer="Conv(a,d,e)", x="uint8[n,3,5,5] x", **overrides):
    return build_qdq_group(layer, x, **{"w": generate_weights(3, 3, 2, 2)} | overrides)


def build_matmul_group(layer="MatMul(a,d)", x="uint8[n,3] x", **overrides):
    return build_qdq_group(layer, x, **{"w": generate_weights(3, 3), "axis": 1} | overrides)


INTEGER_GEMM = "MatMulInteger Add Cast Mul QuantizeLinear"


@parametrize_cases(
    conv=(build_conv_group("Conv<pads=[1,0,0,1],strides=[1,2]>(a,d)"), "QLinearConv"),
    conv_per_channel=(build_conv_group(**PER_CHANNEL_PARAMS), "QLinearConv"),
    signed=(build_conv_group(x="int8[n,3,5,5] x", xz=i8(60), yz=i8(-3)), "QLinearConv"),
    matmul=(build_matmul_group(x="uint8[n,4,3] x"), "QLinearMatMul"),
    matmul_per_column=(build_matmul_group(**PER_CHANNEL_PARAMS), "QLinearMatMul"),
    gemm=(build_matmul_group("Gemm(a,d,e)"), INTEGER_GEMM),
    gemm_transposed=(
        build_matmul_group("Gemm<transB=1>(a,d,e)", axis=0, **PER_CHANNEL_PARAMS),
        f"Transpose {INTEGER_GEMM}",
    ),
)
def test_groups_become_integer_operators(case):
    assert_rewrites_to(*case, "QDQFusion", dim_sizes=DIM_SIZES)


@parametrize_cases(
    intermediate_is_output=build_conv_group(outputs="y, c"),
    per_input_channel=build_conv_group("Conv(a,d)", axis=1, **PER_CHANNEL_PARAMS),
    per_row=build_matmul_group(axis=0, **PER_CHANNEL_PARAMS),
    output_per_channel=build_conv_group(ys=f32([1, 2, 4]), yz=u8([0, 0, 0])),
    other_bias_scale=build_conv_group(bias_scale=2),
    float_bias=build_conv_group("Conv(a,d,k)", k=generate_floats(3)),
    huge_bias=build_conv_group(b=np.int32([2**31 - 9, 0, 0])),
    overridable_scale=build_conv_group(x="uint8[n,3,5,5] x, float ys"),
    other_output_type=build_conv_group(yz=i8(0)),
    sixteen_bits=build_conv_group(yz=np.uint16(0)),
    unsigned_weights=build_conv_group(
        x="int8[n,3,5,5] x", xz=i8(0), yz=i8(0), w=generate_weights(3, 3, 2, 2).view(u8), wz=u8(0)
    ),
    negative_scale=build_conv_group(ys=f32(-1)),
    accumulator_overflow=build_matmul_group(x="uint8[n,40000] x", w=generate_weights(40000, 1)),
    alpha=build_matmul_group("Gemm<alpha=2.0>(a,d,e)"),
    transposed_input=build_matmul_group("Gemm<transA=1>(a,d,e)", "uint8[3,n] x"),
    weights_only=build_matmul_group(last="Relu(c)"),
)
def test_unfusable_groups_are_unchanged(case):
    assert_unchanged(case, "QDQFusion")


def test_layout_transposes_move_out_of_a_group():
    layer = "Transpose<perm=[0,3,1,2]>(a) t=Transpose<perm=[3,2,0,1]>(d) r=Conv(c,t,e) k=Relu(r)"
    layer += " p=Transpose<perm=[0,2,3,1]>(k)"
    last = "QuantizeLinear(p,ys,yz)"
    before = build_qdq_group(
        layer, "uint8[n,5,6,4] x", generate_weights(2, 2, 4, 3), 3, last=last, yz=u8(0), **PER_CHANNEL_PARAMS
    )
    assert_rewrites_to(before, "Transpose QLinearConv Transpose", dim_sizes=DIM_SIZES)


def build_qdq_pair(body, first="xs,xz", last="xs,xz", outputs="y", x="uint8[n,3,3] x", opset=21, **constants):
    text = f"a=DequantizeLinear(x,{first}) {body} y=QuantizeLinear({'b' if body else 'a'},{last})"
    return build_model(
        x,
        text,
        outputs,
        opset,
        **QUANTIZATION_PARAMS | {"cs": PER_CHANNEL_PARAMS["ws"], "cz": u8([1, 2, 3])} | constants,
    )


@parametrize_cases(
    before_quantize=(build_qdq_pair("r=Neg(a) b=Transpose<perm=[1,2,0]>(r)", last="cs,cz"), "QuantizeLinear Transpose"),
    after_dequantize=(build_qdq_pair("r=Transpose<perm=[1,2,0]>(a) b=Neg(r)", "cs,cz"), "Neg QuantizeLinear"),
    reshape=(build_qdq_pair("r=Neg(a) b=Flatten(r)"), "QuantizeLinear Flatten"),
)
def test_views_move_to_the_integer_side(case):
    before, suffix = case
    prefix = "DequantizeLinear Neg" if suffix.startswith("Q") else "Transpose DequantizeLinear"
    assert_rewrites_to(before, f"{prefix} {suffix}", "QDQPropagation", dim_sizes=DIM_SIZES)


@parametrize_cases(
    reshape_per_channel=build_qdq_pair("r=Flatten(a) b=Neg(r)", "cs,cz"),
    view_is_output=build_qdq_pair("r=Neg(a) b=Transpose(r)", outputs="y, b"),
    dequantized_is_output=build_qdq_pair("r=Transpose(a) b=Neg(r)", outputs="y, a"),
)
def test_unmovable_views_are_unchanged(case):
    assert_unchanged(case, "QDQPropagation")


@parametrize_cases(
    direct=(build_qdq_pair(""), "Identity"),
    per_channel=(build_qdq_pair("", "cs,cz", "cs,cz"), "Identity"),
    pool=(build_qdq_pair("b=MaxPool<kernel_shape=[2],pads=[1,1]>(a)"), "MaxPool"),
    gather=(build_qdq_pair("b=Gather<axis=1>(a,i)", i=[2, 0]), "Gather"),
)
def test_matching_pairs_are_removed(case):
    assert_rewrites_to(*case, "QDQPairElimination", dim_sizes=DIM_SIZES)


@parametrize_cases(
    scale=build_qdq_pair("", last="ys,xz"),
    zero=build_qdq_pair("", last="xs,yz"),
    dtype=build_qdq_pair("", last="xs,k", k=i8(60)),
    axis=build_qdq_pair("b=Transpose<perm=[0,2,1]>(a)", "cs,cz", "cs,cz"),
    gather_per_channel=build_qdq_pair("b=Gather<axis=1>(a,i)", "cs,cz", "cs,cz", i=[2, 1, 0]),
    average=build_qdq_pair("b=AveragePool<kernel_shape=[2]>(a)"),
    old_pool=build_qdq_pair("b=MaxPool<kernel_shape=[2]>(a)", opset=11),
    negative_scale=build_qdq_pair("b=MaxPool<kernel_shape=[2]>(a)", xs=f32(-1)),
)
def test_pairs_that_do_not_cancel_are_kept(case):
    assert_unchanged(case, "QDQPairElimination")


@parametrize_cases(
    relu=build_qdq_pair("b=Relu(a)", last="ys,k", k=u8(0)),
    clip=build_qdq_pair("b=Clip(a,lo,hi)", last="s,k", s=f32(3 / 255), k=i8(-128), lo=f32(0), hi=f32(3)),
)
def test_a_clamp_implied_by_saturation_is_removed(case):
    assert_rewrites_to(case, "DequantizeLinear QuantizeLinear", "QDQClampElimination", dim_sizes=DIM_SIZES)


@parametrize_cases(
    relu=build_qdq_pair("b=Relu(a)", last="ys,k", k=u8(1)),
    signed_relu=build_qdq_pair("b=Relu(a)", last="ys,k", k=i8(0)),
    clip=build_qdq_pair("b=Clip(a,lo,hi)", last="ys,k", k=u8(0), lo=f32(0), hi=f32(3)),
    runtime_bound=build_qdq_pair("b=Clip(a,lo)", last="ys,k", x="uint8[n,3,3] x, float lo", k=u8(0)),
)
def test_effective_clamps_are_kept(case):
    assert_unchanged(case, "QDQClampElimination")


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_output_of_onnxruntimes_quantizer_is_fused(tmp_path, per_channel):
    body = "a=Conv(x,w,b) r=Relu(a) p=MaxPool<kernel_shape=[2,2]>(r) f=Reshape(p,s) y=Gemm<transB=1>(f,v,c)"
    source = build_model(
        "float[n,3,5,5] x",
        body,
        w=generate_floats(4, 3, 2, 2),
        b=generate_floats(4),
        c=generate_floats(4, seed=1),
        s=[-1, 36],
        v=generate_floats(4, 36),
    )
    feeds = generate_feeds(source, {"n": 8})

    class Reader(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(source, tmp_path / "float.onnx")
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "qdq.onnx", Reader(), per_channel=per_channel)
    before = onnx.load(tmp_path / "qdq.onnx")
    after = apply_and_check(before)
    assert format_op_types(after.graph) == f"QuantizeLinear QLinearConv MaxPool Reshape {INTEGER_GEMM} DequantizeLinear"
    (step,) = (onnx.numpy_helper.to_array(x) for x in before.graph.initializer if x.name == "y_scale")
    (actual,) = tenonrt.InferenceSession(tmp_path / "qdq.onnx").run(None, feeds)
    np.testing.assert_allclose(actual, create_oracle(before).run(None, feeds)[0], atol=step * 1.001)
