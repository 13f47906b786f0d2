import numpy as np
import onnx
import pytest

from tests.plugins.passes.harness import (
    assert_rewrites_to,
    assert_unchanged,
    build_model,
    generate_floats,
    parametrize_cases,
)

LARGE_WEIGHT = generate_floats(200, 200)
ONE = "Constant<value_float=1.0>()"


@parametrize_cases(
    chain=(build_model("float[n] x", f"a={ONE} b=Add(a,a) c=Mul(b,w) y=Add(x,c)", w=generate_floats(1)), "Add"),
    output=(build_model("float[n] x", "y=Neg(w) z=Abs(x)", "y, z", w=generate_floats(3)), "Abs"),
    static_shape=(build_model("float[2,3] x", "y=Shape(x)"), ""),
    static_dim=(build_model("float[n,3] x", "s=Shape(x) y=Gather(s,i)", i=1), ""),
    large_weight=(build_model("float[n,200] x", "t=Transpose(w) y=MatMul(x,t)", w=LARGE_WEIGHT), "MatMul"),
    several_outputs=(
        build_model("float[n,200] x", "a,b=Split<num_outputs=2>(w) y=Concat<axis=0>(x,b)", w=LARGE_WEIGHT),
        "Concat",
    ),
)
def test_constants_are_folded(case):
    after = assert_rewrites_to(*case, "ConstantFolding")
    assert len(after.graph.initializer) == 1


@parametrize_cases(
    overridable=build_model("float[3] w", "y=Neg(w)", w=generate_floats(3)),
    dynamic_shape=build_model("float[n,3] x", "y=Shape(x)"),
    random=build_model("", "y=RandomUniform<shape=[2]>()"),
    random_by_function=build_model("", "y=Bernoulli(p)", p=generate_floats(3, low=0)),
    undefined=build_model("", "y=local.Draw(w)", "float[3] y", w=generate_floats(3)),
    exceeds_max_growth=build_model("", "y=Expand(w,s)", w=generate_floats(1), s=[200, 200]),
    shared_weight=build_model("float[n,200] x", "t=Transpose(w) a=MatMul(x,t) y=MatMul(a,w)", w=LARGE_WEIGHT),
    quantized=build_model("", "y=DequantizeLinear(w,s)", w=np.int8([1, 2]), s=np.float32(2)),
    quantized_view=build_model("", "d=DequantizeLinear(w,s) y=Transpose(d)", w=np.int8([[1, 2]]), s=np.float32(2)),
    fails=build_model("", "y=Gather(w,i)", w=generate_floats(3), i=[7]),
)
def test_unfoldable_nodes_are_unchanged(case):
    assert_unchanged(case, "ConstantFolding")


def test_max_growth_is_a_parameter():
    before = build_model("", "y=Expand(w,s)", w=generate_floats(1), s=[200, 200])
    assert_rewrites_to(before, "", ("ConstantFolding", {"max_growth": 1 << 20}))


def build_reshape_model(dims, attribute="", x="float[n,m,6] x", rank=4):
    body = f"s=Shape(x) n=Gather(s,i0) m=Gather(s,i1) nm=Mul(n,m) t=Concat<axis=0>({dims}) y=Reshape{attribute}(x,t)"
    constants = {"i0": [0], "i1": [1], "i2": [2], "i3": [3], "i6": [6], "rest": [-1]}
    return build_model(x, body, f"float[{','.join('?' * rank)}] y", **constants)


@parametrize_cases(
    copied_dims=(build_reshape_model("n,m,i2,i3"), [0, 0, 2, 3]),
    allowzero=(build_reshape_model("n,m,i2,i3", "<allowzero=1>"), [0, 0, 2, 3]),
    inferred_dim=(build_reshape_model("nm,i6", "<allowzero=1>", rank=2), [-1, 6]),
)
def test_shapes_become_constant(case):
    before, expected_shape = case
    after = assert_rewrites_to(before, "Reshape", "ShapeFolding", "DeadCodeElimination")
    assert [onnx.numpy_helper.to_array(x).tolist() for x in after.graph.initializer] == [expected_shape]


@parametrize_cases(
    swapped=build_reshape_model("m,n,i2,i3"),
    literal_zero=build_reshape_model("n,i0", "<allowzero=1>", x="float[n,m,0] x", rank=2),
    same_dim_name=build_model("float[n,6] x, float[n,6] z", "s=Shape(z) y=Reshape(x,s)", "float[?,?] y"),
    runtime_input=build_model("float[n,6] x, int64[2] s", "y=Reshape(x,s)", "float[?,?] y"),
)
def test_unfoldable_shapes_are_unchanged(case):
    assert_unchanged(case, "ShapeFolding")


def build_batch_norm_model(
    layer, x, weights, channels=4, attributes="", outputs="y", results="y", opset=21, **overrides
):
    dtype = weights.dtype
    statistics = {name: generate_floats(channels, seed=seed, low=0.1, dtype=dtype) for seed, name in enumerate("bgsuv")}
    body = f"c={layer} {results}=BatchNormalization{attributes}(c,g,s,u,v)"
    return build_model(x, body, outputs, opset, w=weights, **statistics | overrides)


IMAGE = "float[n,4,5,5] x"
FILTERS = generate_floats(4, 4, 3, 3)


@parametrize_cases(
    conv=(build_batch_norm_model("Conv(x,w)", IMAGE, FILTERS), "Conv"),
    bias=(build_batch_norm_model("Conv<pads=[1,0,1,0]>(x,w,b)", IMAGE, FILTERS, attributes="<epsilon=0.5>"), "Conv"),
    groups=(
        build_batch_norm_model("Conv<group=2>(x,w,b)", "float[n,4,5] x", generate_floats(4, 2, 3), opset=9),
        "Conv",
    ),
    transposed=(
        build_batch_norm_model("ConvTranspose<group=2>(x,w,b)", IMAGE, generate_floats(4, 3, 2, 2), 6),
        "ConvTranspose",
    ),
    gemm=(build_batch_norm_model("Gemm<alpha=2.0,beta=3.0>(x,w,b)", "float[n,4] x", generate_floats(4, 4)), "Gemm"),
    gemm_transposed=(build_batch_norm_model("Gemm<transB=1>(x,w)", "float[n,4] x", generate_floats(4, 4)), "Gemm"),
    small_shared=(build_batch_norm_model("Conv(x,w) z=Conv(x,w)", IMAGE, FILTERS, outputs="y, z"), "Conv Conv"),
)
def test_batch_norm_is_folded(case):
    assert_rewrites_to(*case, "ConvBNFusion", dim_sizes=[{"n": 2}])


@parametrize_cases(
    training=build_batch_norm_model("Conv(x,w)", IMAGE, FILTERS, attributes="<training_mode=1>", results="y,p,q"),
    old_training=build_batch_norm_model("Conv(x,w)", IMAGE, FILTERS, results="y,p,q,r,t", opset=9),
    intermediate_is_output=build_batch_norm_model("Conv(x,w)", IMAGE, FILTERS, outputs="y, c"),
    intermediate_has_two_uses=build_batch_norm_model("Conv(x,w) z=Relu(c)", IMAGE, FILTERS, outputs="y, z"),
    overridable_filters=build_batch_norm_model("Conv(x,w)", f"{IMAGE}, float[4,4,3,3] w", FILTERS),
    overridable_bias=build_batch_norm_model("Conv(x,w,b)", f"{IMAGE}, float[4] b", FILTERS),
    overridable_mean=build_batch_norm_model("Conv(x,w)", f"{IMAGE}, float[4] u", FILTERS),
    float16=build_batch_norm_model("Conv(x,w)", "float16[n,4,5,5] x", FILTERS.astype(np.float16)),
    infinite=build_batch_norm_model("Conv(x,w)", IMAGE, FILTERS, attributes="<epsilon=0.0>", v=np.zeros(4, np.float32)),
    large_shared=build_batch_norm_model("Gemm(x,w) z=Gemm(x,w)", "float[n,200] x", LARGE_WEIGHT, 200, outputs="y, z"),
)
def test_unfoldable_batch_norm_is_unchanged(case):
    assert_unchanged(case, "ConvBNFusion")


def build_if_model(then, otherwise="b=Abs(x)", inputs="float[n] x", before="", **constants):
    branches = f"then_branch=t () => (float[n] a) {{ {then} }}, else_branch=e () => (float[n] b) {{ {otherwise} }}"
    return build_model(inputs, f"{before} y=If<{branches}>(c)", "float[n] y", **constants)


INNER_IF = "a=If<then_branch=t () => (float[n] p) { p=Neg(x) }, else_branch=e () => (float[n] q) { q=Exp(x) }>"


@pytest.mark.parametrize(("condition", "expected"), [(True, "Neg"), (False, "Abs"), ([True], "Neg")])
def test_the_branch_taken_replaces_its_if(condition, expected):
    assert_rewrites_to(build_if_model("a=Neg(x)", c=condition), expected, "ConstantBranchElimination")


@parametrize_cases(
    local_constant=(build_if_model(f"k={ONE} a=Add(x,k)", c=True), "Add"),
    nested=(build_if_model(f"d=Not(c) {INNER_IF}(d)", c=True), "Exp"),
    outer_value=(build_if_model("a=Identity(x)", c=True), "Identity"),
    from_a_shape=(build_if_model("a=Neg(x)", before="s=Shape(x) r=Size(s) c=Equal(r,one)", one=1), "Neg"),
    dead_branch_fails=(
        build_if_model("a=Neg(x)", "g=Gather(w,i) b=Add(x,g)", c=True, w=generate_floats(2), i=9),
        "Neg",
    ),
    used_only_by_dead_branch=(build_if_model("a=Neg(x)", "b=Abs(k)", before="k=Exp(x)", c=True), "Neg"),
    same_names=(build_if_model("k=Neg(x) a=Exp(k)", "k=Abs(x) b=Exp(k)", c=False), "Abs Exp"),
    inside_branches=(
        build_if_model(f"k={ONE} j=Add(k,k) i=Identity(x) a=Mul(i,j)", f"k={ONE} b=Div(x,k)", "float[n] x, bool c"),
        "If[Mul][Identity]",
    ),
)
def test_branches_are_optimized(case):
    assert_rewrites_to(*case)


@parametrize_cases(
    runtime_input=build_if_model("a=Neg(x)", inputs="float[n] x, bool c"),
    overridable=build_if_model("a=Neg(x)", inputs="float[n] x, bool c", c=True),
    two_elements=build_if_model("a=Neg(x)", c=[True, True]),
)
def test_non_constant_branches_are_unchanged(case):
    assert_unchanged(case, "ConstantBranchElimination")


def test_a_folded_value_may_share_its_name_with_one_in_an_earlier_subgraph():
    branches = "then_branch=t () => (float[n] k) { k=Neg(x) }, else_branch=e () => (float[n] b) { b=Abs(x) }"
    before = build_model(
        "float[n] x, bool c", f"i=If<{branches}>(c) k=Neg(w) y=Add(i,k)", "float[n] y", w=generate_floats(1)
    )
    assert_rewrites_to(before, "If[Neg][Abs] Add", dim_sizes=[])


def test_a_loop_invariant_size_is_folded_in_the_body():
    body = "body=b (int64 i, bool c, float[?] v) => (bool d, float[?] u, int64 s) { d=Identity(c) u=Neg(v) s=Size(v) }"
    before = build_model("float[2] x", f'z,y=Loop<{body}>(trips,"",x)', "int64[?] y", trips=3)
    assert_rewrites_to(before, "Loop[Identity Neg]")


def test_a_loop_varying_size_is_not_folded_from_its_declaration():
    body = """body=b (int64 i, bool c, float[1] v) => (bool d, float[?] u, int64 s) {
        d=Identity(c) u=Concat<axis=0>(v,v) s=Size(v) }"""
    before = build_model("float[1] x", f'z,y=Loop<{body}>(trips,"",x)', "int64[?] y", trips=3)
    assert_unchanged(before, "ConstantFolding")
