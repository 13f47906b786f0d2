import tenonrt
from tests.support.models import assert_matches_onnxruntime, generate_normal_floats, parse_model
from tests.support.plugin_installation import EXAMPLES, activate_site, run_tests

NAME = "hard-swish-pass"


def test_its_own_tests(example):
    run_tests(EXAMPLES / NAME, example(NAME))


def test_sessions_run_it_once_it_is_installed(example):
    model = parse_model("g (float[n] x) => (y) { g = HardSigmoid <alpha = 0.16666667> (x)  y = Mul(x, g) }")
    assert len(tenonrt.optimize_model(model).model.graph) == 2
    with activate_site(example(NAME)):
        assert [node.op_type for node in tenonrt.optimize_model(model).model.graph] == ["HardSwish"]
        assert_matches_onnxruntime(model, {"x": 3 * generate_normal_floats(50)})
