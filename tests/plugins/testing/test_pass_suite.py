"""Each rule catches a pass that breaks it, and our own passes keep them all."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest

from tenonrt.editing import add_constant, add_node, bypass, replace_node
from tenonrt.matching import constant_of, producer
from tenonrt.plugin import Pass
from tenonrt_testing import pass_checks

TWICE = "g (float[n] x) => (y) { a = Neg(x)  b = Neg(a)  y = Exp(b) }"
ONCE = "g (float[n] x) => (y) { y = Neg(x) }"
HALVED = "g (float[n] x) => (y) <float two = {2.0}> { y = Div(x, two) }"
EXPANDED = "g (float[n] x, float[n] z) => (y) { s = Shape(z)  e = Expand(x, s)  y = Exp(e) }"
LEAKY = "g (float[n] x) => (y) { a = Abs(x)  y = LeakyRelu <alpha = 0.5> (a) }"


def correct_pass(rewrite, node):
    inner = producer(rewrite, node, 0, "Neg")
    return inner is not None and bypass(rewrite, node.source, inner.inputs[0])


def wrong_result(rewrite, node):
    return producer(rewrite, node, 0, "Neg") is not None and bypass(rewrite, node.source, node.inputs[0])


def ignores_domain(rewrite, node):
    inner = node.inputs[0].producer()
    return inner is not None and inner.op_type == "Neg" and bypass(rewrite, node.source, inner.inputs[0])


def ignores_other_readers(rewrite, node):
    inner = producer(rewrite, node, 0, "Neg")
    return inner is not None and all(
        replace_node(rewrite, x.source, "Identity", x.source.inputs) for x in (inner, node)
    )


def ignores_subgraphs(rewrite, node):
    graph = node.source.graph
    changed = correct_pass(rewrite, node)
    if changed:
        rewrite.model.graph.append(ir.node("Abs", graph[0].outputs, outputs=[ir.Value(name="spare")]))
    return changed


def ignores_feeds(rewrite, node):
    half = add_constant(rewrite, node.source.graph, 1 / node.inputs[1].const_value.numpy()[None], "half")
    return replace_node(rewrite, node.source, "Mul", [node.inputs[0], half])


def changes_a_weight(rewrite, node):
    divisor = constant_of(node.inputs[1])
    divisor.flags.writeable = True
    np.reciprocal(divisor, out=divisor)
    return replace_node(rewrite, node.source, "Mul", node.inputs)


def trusts_names(rewrite, node):
    return bypass(rewrite, node.source, node.inputs[0])


def renames_the_output(rewrite, node):
    rewrite.model.graph.outputs[0].name += "'"
    return True


def never_converges(rewrite, node):
    return replace_node(rewrite, node.source, "Neg", [add_node(rewrite, node.source, "Identity", node.inputs)])


def edits_in_place(rewrite, node):
    if node.source.attributes["alpha"].value == 1:
        return False
    node.source.attributes["alpha"] = ir.AttrFloat32("alpha", 1.0)
    return True


def counts_calls(rewrite, node, numbers=itertools.count()):  # noqa: B008
    changed = correct_pass(rewrite, node)
    if changed:
        rewrite.model.graph[-1].name = f"node{next(numbers)}"
    return changed


def shares_state(rewrite, node, shared={}):  # noqa: B006
    shared["node"] = node
    return correct_pass(rewrite, shared["node"])


def retains_the_model(rewrite, node, retained=[]):  # noqa: B006
    retained.append(rewrite)
    return correct_pass(rewrite, node)


@pytest.fixture
def checks(plug):
    def of(run, model=TWICE, root="Neg", **settings):
        plug(passes=[Pass("Acme", run, roots=(root,), keeps_types=True)])
        return {check.name: check for check in pass_checks("Acme", [model], [ONCE], **settings)}

    return of


def test_a_correct_pass_passes_every_check(checks):
    selected = checks(correct_pass, graphs=2)
    assert list(selected) == ["model-0", "near-miss-0", "graph-0", "graph-1", "release"]
    for check in selected.values():
        check()


@pytest.mark.parametrize(
    ("arguments", "rule"),
    [
        ([lambda rewrite, node: False], "did not change"),
        ([lambda rewrite, node: True], "honest answers: it gave True, but changed nothing"),
        ([lambda rewrite, node: correct_pass(rewrite, node) and False], "honest answers: it gave False"),
        ([lambda rewrite, node: node.source.graph.remove(node.source) or True], "a valid model"),
        ([wrong_result], "^the same results"),
        ([ignores_domain], "with a Neg of another domain: the same results"),
        ([ignores_other_readers], "with every value an output: the same results"),
        ([ignores_subgraphs], "inside a branch: a valid model"),
        ([ignores_feeds, HALVED, "Div"], "with feeds for its initializers: the same results"),
        ([changes_a_weight, HALVED, "Div"], "inputs left unchanged"),
        ([trusts_names, EXPANDED, "Expand"], r"^the same results(.|\n)*'x': \(1,\)"),
        ([renames_the_output], "the same interface"),
        ([never_converges], "settling"),
        ([edits_in_place, LEAKY, "LeakyRelu"], "keeps_types"),
        ([counts_calls], "no state between calls"),
        ([shares_state], "re-entrancy"),
    ],
)
def test_a_broken_rule_is_named(checks, arguments, rule):
    with pytest.raises(AssertionError, match=rule):
        checks(*arguments)["model-0"]()


def test_a_near_miss_that_is_changed(checks):
    with pytest.raises(AssertionError, match="turned a near miss into"):
        checks(lambda rewrite, node: bypass(rewrite, node.source, node.inputs[0]))["near-miss-0"]()


def test_a_random_graph_whose_results_change(checks):
    with pytest.raises(AssertionError, match="the same results"):
        checks(trusts_names, root="Tanh")["graph-5"]()


def test_a_model_that_is_kept(checks):
    with pytest.raises(AssertionError, match="lifetimes"):
        checks(retains_the_model)["release"]()


BUILT_IN_PASSES = {
    "MatMulAddFusion": "g (float[n,2] x) => (y) <float[2,2] w = {1,2,3,4}> { p = MatMul(x, w)  y = Add(p, x) }",
    "TransposeOptimizer": "g (float[n,m] x) => (y) { a = Transpose(x)  b = Transpose(a)  y = Exp(b) }",
    "ConstantFolding": "g (float[n] x) => (y) <float w = {2.0}> { e = Exp(w)  y = Mul(x, e) }",
    "CommonSubexpressionElimination": "g (float[n] x) => (y) { a = Exp(x)  b = Exp(x)  y = Add(a, b) }",
    "DeadCodeElimination": "g (float[n] x) => (y) { a = Exp(x)  y = Neg(x) }",
}


@pytest.mark.parametrize("name", BUILT_IN_PASSES)
def test_our_own_passes_keep_the_rules(name):
    pass_checks(name, [BUILT_IN_PASSES[name]])[0]()


def test_a_pass_on_request_gets_its_parameters():
    changes, *_ = pass_checks("InputDimFixing", [TWICE], parameters={"dims": {"n": 2}})
    with pytest.raises(AssertionError, match=r"the same results(.|\n)*'x': \(1,\)"):
        changes()
