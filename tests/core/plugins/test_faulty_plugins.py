"""The error for a provider or a pass that raises, or returns an invalid result, names it."""

import numpy as np
import onnx_ir as ir
import pytest

import tenonrt
from tenonrt.plugin import HOST, Claim, Pass, ProviderFactory
from tests.support.models import assert_same, create_session, generate_normal_floats

MODEL = "g (float[n] x) => (y) { [first] a = Neg(x)  y = Abs(a) }"
X = {"x": generate_normal_floats(5)}


class Negator:
    device = HOST

    def __init__(self, **methods):
        vars(self).update(methods)

    def claim(self, node):
        return Claim() if node.op_type == "Neg" else Claim("it only negates")

    def compile(self, part):
        return lambda inputs, call: self.run(*inputs)

    def run(self, x):
        return [-x]


@pytest.fixture
def create_negator_session(plug):
    def create_with_methods(model=MODEL, **methods):
        plug(providers=[ProviderFactory("Acme", lambda settings: Negator(**methods))])
        return create_session(model, ["Acme"])

    return create_with_methods


@pytest.mark.parametrize(
    ("methods", "error_message"),
    [
        ({"claim": lambda node: 1 / 0}, "Acme failed in its claim for Neg 'first': ZeroDivisionError"),
        ({"claim": lambda node: True}, r"Acme returned True for Neg 'first', but must return Claim\(\)"),
        ({"claim": lambda node: Claim(False)}, r"Acme returned Claim\(refusal=False\)"),
        ({"compile": lambda part: 1 / 0}, "Acme could not compile the nodes from Neg 'first' on: ZeroDivisionError"),
        ({"compile": lambda part: None}, "Acme could not compile.*must return a function, but returned None"),
    ],
)
def test_a_failed_claim_or_compile_names_the_provider(create_negator_session, methods, error_message):
    with pytest.raises(tenonrt.EPFail, match=error_message):
        create_negator_session(**methods)


@pytest.mark.parametrize(
    ("run", "error_message"),
    [
        (lambda x: -x, "returned a ndarray, but must return a list of 1"),
        (lambda x: None, "returned a NoneType, but must return a list of 1"),
        (lambda x: [x, x], "returned 2 results, but must return a list of 1"),
        (lambda x: [None], "returned a NoneType, but must return a NumPy array"),
        (lambda x: [x.tolist()], "returned a list, but must return a NumPy array"),
        (lambda x: [x[:2]], r"returned float32\[2\], but must return float32\[5\]"),
        (lambda x: [x.astype(np.float16)], r"returned float16\[5\], but must return float32\[5\]"),
    ],
)
def test_an_invalid_result_reaches_no_other_provider(create_negator_session, run, error_message):
    with pytest.raises(tenonrt.Fail, match=f"Acme, running the nodes from Neg 'first' on, {error_message}"):
        create_negator_session(run=run).run(None, X)


def test_a_factory_that_returns_no_provider_and_fails_its_availability_check(plug, caplog):
    plug(providers=[ProviderFactory("Acme", lambda settings: None, available=lambda: 1 / 0)])
    assert "Acme" not in tenonrt.get_available_providers()
    assert "The availability check of Acme failed: ZeroDivisionError" in caplog.text
    with pytest.raises(tenonrt.EPFail, match="Acme cannot start: its factory returned a NoneType, which has no device"):
        create_session(MODEL, ["Acme"])


def test_an_executable_that_raises_leaves_the_session_usable(create_negator_session):
    session = create_negator_session(run=lambda x: [-x + x[3] * 0])
    with pytest.raises(tenonrt.RuntimeException, match=r"Acme.*Neg 'first'.* failed: IndexError") as caught:
        session.run(None, {"x": generate_normal_floats(2)})
    assert isinstance(caught.value.__cause__, IndexError)
    assert_same(session.run(None, X), [abs(generate_normal_floats(5))])


def test_a_numpy_scalar_is_accepted_as_a_tensor_of_rank_zero(create_negator_session):
    (result,) = create_negator_session("g (float x) => (y) { y = Neg(x) }").run(None, {"x": np.array(2, np.float32)})
    assert isinstance(result, np.ndarray)
    assert result == -2


def remove_first_node(rewrite):
    rewrite.model.graph.remove(rewrite.model.graph[0])
    return True


def add_unknown_attribute(rewrite):
    rewrite.model.graph[0].attributes.add(ir.AttrInt64("strange", 1))
    return True


def rename_output(rewrite):
    rewrite.model.graph.outputs[0].name = "z"
    return True


@pytest.mark.parametrize(
    ("run", "error_message"),
    [
        (lambda rewrite: 1 / 0, "division by zero"),
        (lambda rewrite: None, "must return True or False"),
        (lambda rewrite: rewrite.model, "must return True or False.*returned a Model"),
        (remove_first_node, "left the model invalid: Abs that makes 'y' reads 'a'"),
        (add_unknown_attribute, "left the model invalid: Neg 'first': it has no attribute 'strange'"),
        (rename_output, r"changed the model's .*\['y'\].* to .*\['z'\]"),
    ],
)
def test_a_faulty_pass_is_named_and_can_be_disabled(plug, run, error_message):
    plug(passes=[Pass("Acme", run)])
    with pytest.raises(tenonrt.Fail, match=f"The pass 'Acme' failed: .*{error_message}.*disabled_optimizers"):
        create_session(MODEL)
    assert_same(create_session(MODEL, disabled_optimizers=["Acme"]).run(None, X), [abs(generate_normal_floats(5))])


def test_a_pass_that_keeps_types_is_validated_at_the_end(plug):
    pending_passes = iter([remove_first_node])
    plug(passes=[Pass("Acme", lambda rewrite: next(pending_passes, lambda _: False)(rewrite), keeps_types=True)])
    with pytest.raises(tenonrt.Fail, match="One of the passes 'Acme' left the model invalid"):
        create_session(MODEL)
