import pytest

from tests.plugins.tools.cli_runner import run_for_json, run_for_lines, write_model
from tests.plugins.tools.faulty_plugins import FAULTY_PASS, FAULTY_PROVIDER


def format_chain_node(index):
    """Every third node is an Add with a skip connection."""
    if index % 3:
        return f"[n{index}] v{index} = Tanh(v{index - 1})"
    return f"[n{index}] v{index} = Add(v{index - 1}, v{index - 3})"


CHAIN_MODEL = f"g (float[4] v0) => (v12) {{ {' '.join(map(format_chain_node, range(1, 13)))} }}"


@pytest.fixture
def compare_faulty(install):
    install("faulty", FAULTY_PROVIDER)
    return lambda options, exit_code=1: run_for_json(f"compare model.onnx -p faulty,{options}", exit_code)


def test_correct_providers_and_levels_agree():
    write_model()
    assert run_for_lines("compare model.onnx --every-value")[-1] == "They agree."
    report = run_for_json("compare model.onnx --against cpu")
    assert report["baseline"] == {"providers": ["CPUExecutionProvider"], "level": "none"}
    assert (report["agree"], report["first"]) == (True, None)


@pytest.mark.parametrize("name", ["n1", "n6", "n12"])
def test_a_faulty_kernel_is_located(compare_faulty, name):
    write_model(CHAIN_MODEL)
    mismatch = compare_faulty(f"always={name}")["first"]
    assert (mismatch["node"], mismatch["only_joined_with"], mismatch["passes"]) == (name, [], [])
    assert mismatch["providers"] == ["FaultyExecutionProvider"]


@pytest.mark.parametrize("index", range(2, 13))
def test_a_faulty_fusion_is_located(compare_faulty, index):
    write_model(CHAIN_MODEL)
    mismatch = compare_faulty(f"fused=n{index}")["first"]
    assert (mismatch["node"], mismatch["only_joined_with"][0]) == (f"n{index}", f"n{index - 1}")


@pytest.mark.parametrize(("options", "name"), [("always=n4+n9", "n4"), ("fused=n4,always=n9", "n4")])
def test_the_earlier_of_two_mismatches_is_reported(compare_faulty, options, name):
    write_model(CHAIN_MODEL)
    assert compare_faulty(options)["first"]["node"] == name


def test_the_search_starts_from_the_mismatching_output(compare_faulty):
    write_model("g (float[4] x) => (y, z) { a = Exp(x)  y = Neg(a)  b = Tanh(a)  [last] z = Abs(b) }")
    report = compare_faulty("fused=last")
    assert [output["agrees"] for output in report["outputs"]] == [True, False]
    assert report["first"]["node"] == "last"


def test_every_value_finds_a_mismatch_that_affects_no_output(compare_faulty):
    write_model("g (float[4] x) => (y) { [exp] a = Exp(x)  y = Sign(a) }")
    assert compare_faulty("always=exp", 0)["agree"]
    assert compare_faulty("always=exp --every-value")["first"]["node"] == "exp"


def test_a_mismatch_in_a_subgraph_is_attributed_to_its_parent_node(install):
    install("faulty", FAULTY_PASS)
    write_model("""g (bool c, float[2] x) => (y) {
        e = Exp(x)
        [choice] f = If(c) <then_branch = a () => (r) { n = Neg(e)  r = Relu(n) },
                            else_branch = b () => (s) { s = Abs(e) }>
        y = Tanh(f)
    }""")
    mismatch = run_for_json("compare model.onnx -p reference", 1)["first"]
    assert (mismatch["node"], mismatch["passes"]) == ("choice", ["NegReluFusion"])


def test_a_faulty_pass_is_reported_with_its_node(install):
    install("faulty", FAULTY_PASS)
    write_model("g (float[2] x) => (y) { a = Identity(x)  [minus] b = Neg(a)  [clip] c = Relu(b)  y = Exp(c) }")
    lines = run_for_lines("compare model.onnx -i x=[2,-1] --against cpu", 1)
    assert lines[0] == "Comparing cpu at level all against cpu at level none."
    assert lines[-5:] == [
        "The first node that disagrees is Relu 'clip'.",
        "In its output 'c', the relative error is 2.0e+00, over the limit of 0.0001; at [0] got 2.0, expected 0.0.",
        "It runs on cpu, in one kernel with 'a', 'minus', 'y'.",
        "It agrees when it is not fused with 'minus', so the cause is a fusion or a rewrite.",
        "Without the pass NegReluFusion, the outputs agree.",
    ]
    assert run_for_json("compare model.onnx -i x=[2,-1] --tolerance 3")["agree"]
