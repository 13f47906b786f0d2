import numpy as np
import pytest
from onnx import TensorProto

from tests.plugins.passes.harness import (
    assert_rewrites_to,
    assert_unchanged,
    build_model,
    generate_floats,
    parametrize_cases,
)

X = "float[n,m,4] x"
INT64_MAX = 2**63 - 1
f32 = np.float32


def build_wrapped_model(body, x=X, opset=21, **constants):
    """Places `body`, which computes b from a, between two Abs nodes that no pass removes."""
    return build_model(x, f"a=Abs(x) {body} y=Abs(b)", opset=opset, **constants)


@parametrize_cases(
    inside=(build_wrapped_model("b=Identity(a)"), "Abs Abs"),
    at_an_output=(build_model(X, "a=Abs(x) y=Identity(a) z=Neg(a)", "y, z"), "Abs Neg"),
    at_two_outputs=(build_model(X, "a=Abs(x) y=Identity(a) z=Identity(a)", "y, z"), "Abs Identity"),
)
def test_identities_are_removed(case):
    assert_rewrites_to(*case, "EliminateIdentity")


@parametrize_cases(
    input=build_model(X, "y=Identity(x)"),
    output=build_model(X, "a=Abs(x) y=Identity(a)", "y, a"),
    initializer=build_model("", "y=Identity(w)", w=generate_floats(2)),
)
def test_identities_that_rename_an_output_are_kept(case):
    assert_unchanged(case, "EliminateIdentity")


@parametrize_cases(
    cast=build_wrapped_model("b=Cast<to=1>(a)"),
    reshape=build_wrapped_model("b=Reshape(a,s)", s=[0, 0, 4]),
    flatten=build_wrapped_model("b=Flatten(a)", "float[n,4] x"),
    expand=build_wrapped_model("b=Expand(a,s)", s=[1, 4]),
    tile=build_wrapped_model("b=Tile(a,s)", s=[1, 1, 1]),
    concat=build_wrapped_model("b=Concat<axis=1>(a)"),
    split=build_wrapped_model("b=Split<num_outputs=1,axis=2>(a)"),
    transpose=build_wrapped_model("b=Transpose<perm=[0,1,2]>(a)"),
    slice=build_wrapped_model("b=Slice(a,s,e)", s=[0, 0], e=[INT64_MAX, INT64_MAX]),
    old_slice=build_wrapped_model("b=Slice<starts=[0],ends=[9],axes=[2]>(a)", opset=9),
    pad=build_wrapped_model("b=Pad(a,p)", p=[0] * 6),
    multiply_by_one=build_wrapped_model("b=Mul(k,a)", k=np.ones(4, f32)),
    divide_by_one=build_wrapped_model("b=Div(a,k)", k=f32(1)),
    subtract_zero=build_wrapped_model("b=Sub(a,k)", k=f32(0)),
    add_negative_zero=build_wrapped_model("b=Add(a,k)", k=f32(-0.0)),
    add_integer_zero=build_wrapped_model("b=Add(k,a)", "int64[n] x", k=0),
)
def test_no_ops_are_removed(case):
    assert_rewrites_to(case, "Abs Abs", "NoopElimination")


@parametrize_cases(
    cast=build_wrapped_model("b=Cast<to=11>(a)"),
    saturating_cast=build_model("float8e5m2[2] x", "y=Cast<to=19>(x)"),
    reshape=build_wrapped_model("b=Reshape(a,s)", s=[0, 4, -1]),
    expand_rank=build_wrapped_model("b=Expand(a,s)", s=[1, 1, 1, 1]),
    expand_dynamic_dim=build_wrapped_model("b=Expand(a,s)", s=[5, 4]),
    square_transpose=build_wrapped_model("b=Transpose(a)", "float[4,4] x"),
    slice_dynamic_dim=build_wrapped_model("b=Slice(a,s,e)", s=[0], e=[1000]),
    reversal=build_wrapped_model("b=Slice(a,s,e,k,s)", s=[-1], e=[-INT64_MAX], k=[2]),
    shift=build_wrapped_model("b=Pad(a,p)", p=[0, 0, 1, 0, 0, -1]),
    broadcasts=build_wrapped_model("b=Mul(a,k)", "float[n,1] x", k=np.ones(4, f32)),
    may_broadcast=build_wrapped_model("b=Mul(a,k)", "float[n] x", k=np.ones(4, f32)),
    not_all_ones=build_wrapped_model("b=Mul(a,k)", k=f32([1, 1, 1, 2])),
    reciprocal=build_wrapped_model("b=Div(k,a)", k=f32(1)),
    negation=build_wrapped_model("b=Sub(k,a)", k=f32(0)),
    add_positive_zero=build_wrapped_model("b=Add(a,k)", k=f32(0)),
    overridable=build_wrapped_model("b=Mul(a,k)", f"{X}, float k", k=f32(1)),
    two_operands=build_wrapped_model("b=Max(a,x)"),
)
def test_nodes_that_only_resemble_no_ops_are_kept(case):
    assert_unchanged(case, "NoopElimination")


@parametrize_cases(
    old=build_wrapped_model("b=Dropout<ratio=0.5>(a)", opset=10),
    plain=build_wrapped_model("b=Dropout(a)"),
    unused_mask=build_wrapped_model("b,k=Dropout(a,r,t)", r=f32(0.5), t=False),
)
def test_inference_dropout_is_removed(case):
    assert_rewrites_to(case, "Abs Abs", "EliminateDropout")


@parametrize_cases(
    training=build_wrapped_model("b=Dropout(a,r,t)", r=f32(0.5), t=True),
    runtime_input=build_wrapped_model("b=Dropout(a,r,t)", f"{X}, bool t", r=f32(0.5)),
    overridable=build_wrapped_model("b=Dropout(a,r,t)", f"{X}, bool t", r=f32(0.5), t=False),
    mask=build_model(X, "y,k=Dropout(x)", "y, k"),
)
def test_dropout_that_may_train_or_has_a_used_mask_is_kept(case):
    assert_unchanged(case, "EliminateDropout")


@parametrize_cases(
    composed=(build_wrapped_model("t=Transpose<perm=[1,2,0]>(a) b=Transpose<perm=[0,2,1]>(t)"), "Abs Transpose Abs"),
    cancelled=(build_wrapped_model("t=Transpose<perm=[1,2,0]>(a) b=Transpose<perm=[2,0,1]>(t)"), "Abs Abs"),
    reversed_twice=(build_model(X, "t=Transpose(x) y=Transpose(t)"), "Identity"),
    first_is_output=(build_model(X, "t=Transpose(x) b=Transpose(t) y=Abs(b)", "y, t"), "Transpose Abs"),
)
def test_consecutive_transposes_are_merged(case):
    assert_rewrites_to(*case, "TransposeOptimizer")


def test_non_adjacent_transposes_are_kept():
    assert_unchanged(build_wrapped_model("t=Transpose(a) s=Softmax(t) b=Transpose(s)"), "TransposeOptimizer")


def test_transposes_are_folded_into_gemm():
    before = build_model("float[4,n] x, float[4,m] z", "a=Transpose(x) b=Transpose(z) y=Gemm<transB=1,alpha=2.0>(a,b)")
    assert_rewrites_to(before, "Gemm", "GemmTransposeFusion")


@parametrize_cases(
    in_order=build_model("float[4,4] x", "a=Transpose<perm=[0,1]>(x) y=Gemm(a,x)"),
    addend=build_model("float[4,4] x", "a=Transpose(x) y=Gemm(x,x,a)"),
)
def test_other_transposes_are_not_folded_into_gemm(case):
    assert_unchanged(case, "GemmTransposeFusion")


@parametrize_cases(
    cancelled=(build_wrapped_model("t=Unsqueeze(a,k) b=Squeeze(t,k)", k=[1]), "Abs Abs"),
    merged=(build_wrapped_model("t=Flatten<axis=2>(a) b=Reshape(t,s)", s=[-1, 2, 2]), "Abs Reshape Abs"),
    copied_dim=(build_wrapped_model("t=Flatten<axis=2>(a) b=Reshape(t,s)", s=[0, 2, 2]), "Abs Reshape Abs"),
)
def test_consecutive_reshapes_are_merged(case):
    assert_rewrites_to(*case, "ReshapeChainElimination")


@parametrize_cases(
    two_dynamic_dims=build_wrapped_model("t=Unsqueeze(a,k) b=Reshape(t,s)", k=[0], s=[0, 0, 0, 2, 2]),
    empty=build_wrapped_model("t=Unsqueeze(a,k) b=Flatten<axis=3>(t)", "float[n,2,0] x", k=[0]),
    intermediate_is_output=build_model(X, "t=Flatten<axis=2>(x) y=Reshape(t,s)", "y, t", s=[-1, 2]),
)
def test_unmergeable_reshapes_are_kept(case):
    assert_unchanged(case, "ReshapeChainElimination")


def build_cast_chain(dtype_chain):
    input_type, *cast_types = dtype_chain.split()
    first, second = (TensorProto.DataType.Value(name.upper()) for name in cast_types)
    return build_model(f"{input_type}[n] x", f"a=Cast<to={first}>(x) y=Cast<to={second}>(a)")


@pytest.mark.parametrize(
    "dtype_chain", ["float double float", "int16 float int16", "bool float16 bool", "uint8 int16 uint8"]
)
def test_a_lossless_round_trip_is_removed(dtype_chain):
    assert_rewrites_to(build_cast_chain(dtype_chain), "Identity", "CastChainElimination")


@pytest.mark.parametrize(
    "dtype_chain", ["float16 float double", "int8 int64 float", "bool int64 float", "int32 int64 int8"]
)
def test_a_widening_cast_is_skipped(dtype_chain):
    assert_rewrites_to(build_cast_chain(dtype_chain), "Cast", "CastChainElimination")


@pytest.mark.parametrize(
    "dtype_chain",
    [
        "float float16 float",
        "float16 bfloat16 float16",
        "float int64 float",
        "int64 double int64",
        "int32 float int32",
        "int8 uint16 int32",
        "int32 bool int32",
        "int32 double int8",
        "float double string",
    ],
)
def test_a_cast_that_affects_the_result_is_kept(dtype_chain):
    assert_unchanged(build_cast_chain(dtype_chain), "CastChainElimination")


def build_padded_conv(
    pad="Pad(x,p)", conv="", inputs="", outputs="y", opset=21, p=(0, 0, 1, 2, 0, 0, 0, 1), **constants
):
    body = f"a={pad} y=Conv{conv}(a,w)"
    return build_model(
        f"float[n,2,5,6] x {inputs}", body, outputs, opset, w=generate_floats(3, 2, 3, 3), p=p, **constants
    )


@parametrize_cases(
    plain=build_padded_conv(),
    added=build_padded_conv(conv="<pads=[1,0,2,1],strides=[2,1],dilations=[1,2]>"),
    valid=build_padded_conv(conv='<auto_pad="VALID">'),
    axes=build_padded_conv("Pad(x,p,k,s)", p=[1, 2, 3, 0], k=f32(0), s=[-1, 2]),
    attribute=build_padded_conv("Pad<pads=[0,0,1,1,0,0,2,0]>(x)", opset=10),
)
def test_zero_padding_is_folded_into_conv(case):
    assert_rewrites_to(case, "Conv", "PadFusion")


@parametrize_cases(
    reflect=build_padded_conv('Pad<mode="reflect">(x,p)'),
    value=build_padded_conv("Pad(x,p,k)", k=f32(1)),
    value_attribute=build_padded_conv("Pad<pads=[0,0,1,1,0,0,2,0],value=1.0>(x)", opset=10),
    runtime_value=build_padded_conv("Pad(x,p,k)", inputs=", float k"),
    overridable=build_padded_conv(inputs=", int64[8] p"),
    batch=build_padded_conv(p=[1, 0, 0, 0, 0, 0, 0, 0]),
    crop=build_padded_conv(p=[0, 0, -1, 0, 0, 0, 0, 0]),
    same=build_padded_conv(conv='<auto_pad="SAME_UPPER">'),
    intermediate_is_output=build_padded_conv(outputs="y, a"),
)
def test_other_padding_is_not_folded(case):
    assert_unchanged(case, "PadFusion")


def build_linear_model(inputs="float[n,4] x", add="Add(p,b)", outputs="y", w=(4, 3), b=(3,), dtype=f32):
    constants = {
        name: generate_floats(*shape, dtype=dtype) for name, shape in (("w", w), ("b", b)) if shape is not None
    }
    return build_model(inputs, f"p=MatMul(x,w) y={add}", outputs, **constants)


@parametrize_cases(
    row=build_linear_model(),
    swapped=build_linear_model(add="Add(b,p)"),
    scalar=build_linear_model(b=()),
    double=build_linear_model("double[n,4] x", dtype=np.float64),
    matrix=build_linear_model("float[2,4] x, float[2,3] b", b=None),
)
def test_matmul_and_add_are_fused_into_gemm(case):
    assert_rewrites_to(case, "Gemm", "MatMulAddFusion")


@parametrize_cases(
    batched=build_linear_model("float[n,m,4] x"),
    vector=build_linear_model("float[4] x"),
    higher_rank=build_linear_model(b=(1, 1, 3)),
    broadcasts=build_linear_model(w=(4, 1)),
    may_broadcast=build_linear_model(b=(5, 3)),
    same_dim_name=build_linear_model("float[n,4] x, float[n,3] b", b=None),
    integer=build_linear_model("int32[n,4] x", dtype=np.int32),
    intermediate_is_output=build_linear_model(outputs="y, p"),
    matmul_used_twice=build_linear_model(add="Add(p,p)"),
)
def test_unfusable_matmul_and_add_are_unchanged(case):
    assert_unchanged(case, "MatMulAddFusion")
