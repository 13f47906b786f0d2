import numpy as np

from tests.plugins.passes.harness import (
    assert_rewrites_to,
    assert_unchanged,
    build_model,
    generate_floats,
    parametrize_cases,
)

X = "float[n,4] x"
LARGE_WEIGHT = generate_floats(300, 300)


def format_if(body):
    return f"If<then_branch=t () => (float[n,4] a) {{ {body} }}, else_branch=e () => (float[n,4] b) {{ b=Abs(x) }}>(c)"


@parametrize_cases(
    chain=(build_model(X, "a=Add(x,w) b=Neg(a) y=Abs(x)", w=generate_floats(4), unused=generate_floats(2)), "Abs"),
    in_a_branch=(
        build_model(f"{X}, bool c", f"k=Exp(x) y={format_if('d=Add(k,w) a=Neg(x)')}", w=generate_floats(4)),
        "If[Neg][Abs]",
    ),
    with_a_branch=(
        build_model(f"{X}, bool c", f"k=Exp(x) z={format_if('a=Add(k,w)')} y=Neg(x)", w=generate_floats(4)),
        "Neg",
    ),
)
def test_dead_code_is_removed(case):
    assert not assert_rewrites_to(*case, "DeadCodeElimination").graph.initializer


def test_unused_indices_output_is_removed():
    before = build_model("float[1,2,6] x", "y,i=MaxPool<kernel_shape=[2]>(x)")
    assert assert_rewrites_to(before, "MaxPool", "DeadCodeElimination").graph.node[0].output == ["y"]


STATISTICS = {name: generate_floats(4, low=0.1) for name in "gsuv"}


@parametrize_cases(
    overridable=build_model(f"{X}, float[4] w", "y=Abs(x)", w=generate_floats(4)),
    returned=build_model(X, "y=Abs(x)", "y, float[4] w", w=generate_floats(4)),
    captured_by_a_branch=build_model(f"{X}, bool c", f"k=Exp(x) y={format_if('a=Add(k,w)')}", w=generate_floats(4)),
    part_of_a_split=build_model(X, "y,z=Split<axis=1,num_outputs=2>(x)"),
    indices=build_model("float[1,2,6] x", "z,y=MaxPool<kernel_shape=[2]>(x)"),
    training=build_model(X, "y,p,q=BatchNormalization<training_mode=1>(x,g,s,u,v)", **STATISTICS),
    cache=build_model("float[1,2,3,4] x", 'y,k,v=Attention(x,x,x,"",x,x)', opset=23),
)
def test_live_code_is_kept(case):
    assert_unchanged(case, "DeadCodeElimination")


@parametrize_cases(
    chain=(build_model(X, "a=Abs(x) b=Abs(x) c=Neg(a) d=Neg(b) y=Add(c,d)"), "Abs Neg Add"),
    second_is_output=(build_model(X, "a=Abs(x) z=Neg(a) y=Abs(x)", "y, z"), "Abs Neg"),
    both_are_outputs=(build_model(X, "y=Abs(x) z=Abs(x)", "y, z"), "Abs Identity"),
    beside_random=(
        build_model(X, "r=Bernoulli(x) s=Shape(r) a=Abs(x) b=Abs(x) y=Add(a,b)", "y, s"),
        "Bernoulli Shape Abs Add",
    ),
    in_a_branch=(build_model(f"{X}, bool c", f"y={format_if('p=Neg(x) q=Neg(x) a=Add(p,q)')}"), "If[Neg Add][Abs]"),
)
def test_common_subexpressions_are_merged(case):
    assert_rewrites_to(*case, "CommonSubexpressionElimination")


@parametrize_cases(
    attribute=build_model(X, "a=Softmax<axis=0>(x) b=Softmax<axis=1>(x) y=Add(a,b)"),
    signed_zero=build_model(X, "a=LeakyRelu<alpha=0.0>(x) b=LeakyRelu<alpha=-0.0>(x) y=Add(a,b)"),
    order=build_model(f"{X}, float[n,4] z", "a=Sub(x,z) b=Sub(z,x) y=Add(a,b)"),
    random=build_model(X, "a=RandomNormalLike(x) b=RandomNormalLike(x) y=Add(a,b)"),
    random_by_function=build_model(X, "a=Bernoulli(x) b=Bernoulli(x) y=Add(a,b)"),
    undefined=build_model(X, "a=local.Draw(x) b=local.Draw(x) y=Add(a,b)", "float[n,4] y"),
    other_outputs=build_model(
        X, 'a,y,""=LayerNormalization(x,g) b,"",z=LayerNormalization(x,g)', "y, z", g=generate_floats(4)
    ),
    copies_for_outputs=build_model(X, "y=Identity(x) z=Identity(x)", "y, z"),
)
def test_distinct_or_impure_nodes_are_kept(case):
    assert_unchanged(case, "CommonSubexpressionElimination")


def test_ifs_with_random_branches_are_not_merged():
    before = build_model(f"{X}, bool c", "p={0} q={0} y=Add(p,q)".format(format_if("a=RandomNormalLike(x)")))
    assert_rewrites_to(before, "If[RandomNormalLike][Abs] " * 2 + "Add", dim_sizes=[])


def build_initializer_pair(a, b, inputs="", outputs="y, z"):
    return build_model(inputs, "y=Identity(a) z=Identity(b)", outputs, a=a, b=b)


def increment_element(array, index):
    array = array.copy()
    array.flat[index] += 1
    return array


@parametrize_cases(
    small=build_initializer_pair(generate_floats(3), generate_floats(3)),
    large=build_initializer_pair(LARGE_WEIGHT, LARGE_WEIGHT),
    empty=build_initializer_pair(generate_floats(0), generate_floats(0)),
    nan=build_initializer_pair(np.float32("nan"), np.float32("nan")),
)
def test_equal_initializers_are_merged(case):
    assert len(assert_rewrites_to(case, "Identity Identity", "ConstantSharing").graph.initializer) == 1


@parametrize_cases(
    beyond_the_sample=build_initializer_pair(LARGE_WEIGHT, increment_element(LARGE_WEIGHT, -2)),
    shape=build_initializer_pair(generate_floats(4), generate_floats(4).reshape(2, 2)),
    dtype=build_initializer_pair(np.zeros(2, np.float32), np.zeros(2, np.int32)),
    signed_zero=build_initializer_pair(np.float32(0.0), np.float32(-0.0)),
    overridable=build_initializer_pair(generate_floats(3), generate_floats(3), "float[3] a"),
    returned=build_initializer_pair(generate_floats(3), generate_floats(3), outputs="y, z, float[3] b"),
)
def test_unmergeable_initializers_are_kept(case):
    assert_unchanged(case, "ConstantSharing")
