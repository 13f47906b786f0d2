"""The Gradient operator, checked against central differences of the subgraph that it differentiates."""

import numpy as np
import onnx
import pytest

import tenonrt
from tests.support.compiler import CPU, REFERENCE, build_model, generate_floats

TRAINING_DOMAIN = "ai.onnx.preview.training"
UNARY_OPERATORS = (
    "Abs Acos Asin Atan Asinh Atanh Cos Cosh Erf Exp Floor Gelu Mish Neg Relu Sigmoid Sin Sinh Softmax Tan".split()
)
BODIES = {
    **{name: f"{{ a = {name}(x) y = Mul(a, w) }}" for name in UNARY_OPERATORS},
    "positive_domain": "{ e = Exp(x) c = Cosh(e) a = Acosh(c) l = Log(c) s = Sqrt(l) p = Pow(s, w) y = Div(p, a) }",
    "selection": "{ m = Max(x, w) n = Min(x, w) c = Less(x, m) y = Where(c, n, w) }",
    "reductions": "<int64[1] k = {3}> { m = ReduceMax(x, k) p = ReduceProd(w, k) s = Sub(m, x) y = Mul(s, p) }",
    "convolution": """{ c = Conv <pads=[1,1,1,1]> (x, w) t = Tanh(c)
        y = MaxPool <kernel_shape=[2,2], pads=[0,1,0,0]> (t) }""",
    "matmul": "{ t = Transpose <perm=[0,1,3,2]> (w) p = MatMul(x, t) n = LpNormalization(p) y = Exp(n) }",
    "data_movement": """<int64[3] ids = {2, 0, 2}, int64 k = {1}> { g = Gather <axis=2> (x, ids)
        c = Concat <axis=2> (g, w) s = CumSum(c, k) y = Mul(s, s) }""",
}


def build_gradient_model(body, xs=("x", "w"), zs=(), y="y", inputs=("x", "w"), output_count=2):
    model = onnx.load_from_string(
        build_model(f"(double[2,2,3,4] x, double[2,2,3,4] w, double[2,2,3,4] other) => (double[] y) {body}")
    )
    outputs = ["dx", "dw"][:output_count]
    attributes = {"xs": xs, "y": y} | ({"zs": zs} if zs else {})
    model.graph.node.append(
        onnx.helper.make_node("Gradient", inputs, outputs, "gradient", domain=TRAINING_DOMAIN, **attributes)
    )
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    model.opset_import.add(domain=TRAINING_DOMAIN, version=1)
    return model.SerializeToString()


FEEDS = {
    name: generate_floats(2, 2, 3, 4, seed=seed) * np.float64(0.8) for seed, name in enumerate(["x", "w", "other"])
}


@pytest.mark.parametrize("name", BODIES)
def test_gradient_matches_central_differences(name):
    session = tenonrt.InferenceSession(build_gradient_model(BODIES[name]))
    step = 1e-6
    for variable, gradient in zip("xw", session.run(["dx", "dw"], FEEDS)):
        expected = []
        for perturbation in step * np.eye(gradient.size).reshape(-1, *gradient.shape):
            (high,) = session.run(["y"], FEEDS | {variable: FEEDS[variable] + perturbation})
            (low,) = session.run(["y"], FEEDS | {variable: FEEDS[variable] - perturbation})
            expected.append((high - low).sum() / (2 * step))
        np.testing.assert_allclose(gradient.ravel(), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("provider", [CPU, REFERENCE])
@pytest.mark.parametrize("level", [0, 99])
def test_gradient_of_intermediate_value_is_evaluated_at_node_inputs(provider, level):
    body = "{ h = Exp(x) s = Mul(h, h) unused = Mul(s, w) y = Neg(x) }"
    model = build_gradient_model(body, xs=["h"], zs=["w"], y="unused", inputs=["other", "w"], output_count=1)
    session = tenonrt.InferenceSession(model, tenonrt.SessionOptions(graph_optimization_level=level), [provider])
    np.testing.assert_allclose(session.run(["dx"], FEEDS)[0], 2 * FEEDS["other"] * FEEDS["w"], rtol=1e-6)


def test_unknown_value_name_is_rejected():
    with pytest.raises(tenonrt.Fail, match="names 'missing', which the graph does not have"):
        tenonrt.InferenceSession(build_gradient_model("{ y = Mul(x, w) }", y="missing"))


def test_error_names_operator_without_gradient():
    session = tenonrt.InferenceSession(build_gradient_model("<int64[1] k = {2}> { y, indices = TopK(x, k) }"))
    with pytest.raises(tenonrt.NotImplemented, match="TopK 'n0': it has no gradient"):
        session.run(None, FEEDS)
