from tests.plugins.passes.harness import assert_rewrites_to, assert_unchanged, build_model, parametrize_cases

BODY = "p=ReduceMax(x,a) s=Sub(x,p) e=Exp(s) t=ReduceSum(e,b) l=Log(t) y=Sub(s,l)"


def build_decomposed_model(old="", new="", outputs="y", a=(-1,), b=(1,), opset=21):
    return build_model("float[4,4] x, float[4,4] z", BODY.replace(old, new), outputs, opset, a=a, b=b)


@parametrize_cases(
    axes_as_inputs=build_decomposed_model(),
    axes_as_an_attribute=build_decomposed_model("Max(x,a)", "Max<axes=[1]>(x)", opset=13),
)
def test_decomposed_log_softmax_is_fused(case):
    assert_rewrites_to(case, "LogSoftmax", "LogSoftmaxFusion", "DeadCodeElimination")


@parametrize_cases(
    other_axis=build_decomposed_model(a=[0]),
    two_axes=build_decomposed_model(a=[0, 1], b=[0, 1]),
    every_axis=build_decomposed_model("Sum(e,b)", "Sum(e)"),
    dropped_axis=build_decomposed_model("Sum(", "Sum<keepdims=0>("),
    max_of_other_input=build_decomposed_model("Max(x", "Max(z"),
    exp_of_other_input=build_decomposed_model("Exp(s)", "Exp(z)"),
    swapped=build_decomposed_model("Sub(s,l)", "Sub(l,s)"),
    sum_is_an_output=build_decomposed_model(outputs="y, t"),
    old_opset=build_decomposed_model(
        BODY, BODY.replace("(x,a)", "<axes=[0]>(x)").replace("(e,b)", "<axes=[0]>(e)"), opset=12
    ),
)
def test_similar_patterns_are_unchanged(case):
    assert_unchanged(case, "LogSoftmaxFusion")
