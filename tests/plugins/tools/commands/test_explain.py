from dataclasses import astuple

import pytest

from tenonrt_tools.commands.explain.layout import compute_layout
from tenonrt_tools.commands.explain.report import NodeRecord, Outcome
from tenonrt_tools.commands.explain.timeline import build_timeline
from tests.plugins.tools.cli_runner import run_command, run_for_error, run_for_json, run_for_lines, write_model
from tests.plugins.tools.faulty_plugins import FAULTY_PROVIDER
from tests.support.generation_models import build_gpt_decoder, build_search_model, generate_weights, to_feeds
from tests.support.models import format_function

CPU = "CPUExecutionProvider"
REFERENCE = "ReferenceExecutionProvider"
IF_MODEL = """g (bool c, float[8] x) => (y) {
    [choice] y = If(c) <then_branch = a () => (r) { [yes] r = Exp(x) }, else_branch = b () => (s) { [no] s = Tanh(x) }>
}"""


def run_explain(options=""):
    """Returns the JSON report, and its nodes by name."""
    report = run_for_json(f"explain model.onnx --runs 1 {options}")
    return report, {node["name"]: node for node in report["nodes"]}


def test_merged_and_fused_nodes_share_a_kernel():
    write_model()
    report, nodes = run_explain()
    assert {name: (node["fate"], node["removed_by"]) for name, node in nodes.items()} == {
        "matmul": ("merged", "MatMulAddFusion"),
        "bias": ("merged", "MatMulAddFusion"),
        "copy": ("merged", "EliminateIdentity"),
        "relu": ("ran", None),
    }
    [kernel] = report["kernels"]
    assert (kernel["operators"], kernel["fused"], kernel["nodes"]) == ("Gemm+Relu", True, [0, 1, 2, 3])
    assert 0 < kernel["seconds"] < report["run_seconds"]
    assert "merged by MatMulAddFusion 2 1 MatMul, 1 Add" in run_for_lines("explain model.onnx")


def test_the_json_keys_are_stable():
    write_model()
    report, nodes = run_explain()
    assert " ".join(report) == "model inputs providers run_seconds nodes changes kernels timeline run_error"
    node_keys = "name op_type inputs outputs reads inside providers refusals kernels runs_as removed_by fate"
    assert " ".join(nodes["relu"]) == node_keys
    assert " ".join(report["kernels"][0]) == "kernel provider nodes calls seconds multiply_adds bytes operators fused"
    assert " ".join(report["timeline"][0]) == "kernel start seconds depth"


def test_each_higher_priority_provider_reports_its_unsupported_reason(install):
    install("faulty", FAULTY_PROVIDER.replace('== "Sin"', 'in ("Sin", "Cast")'))
    write_model(
        "g (float[2] x) => (y) { [first] a = Neg(x)  [sine] b = Sin(a)  [dead] d = Exp(b)  y = Cast<to = 8>(b) }"
    )
    _, nodes = run_explain("-p faulty")
    assert {name: node["providers"] for name, node in nodes.items()} == {
        "first": ["FaultyExecutionProvider"],
        "sine": [CPU],
        "dead": [],
        "y": [REFERENCE],
    }
    assert [rejection["provider"] for rejection in nodes["y"]["refusals"]] == ["FaultyExecutionProvider", CPU]
    assert (nodes["dead"]["fate"], nodes["dead"]["removed_by"]) == ("removed", "DeadCodeElimination")
    lines = run_for_lines("explain model.onnx -p faulty --nodes")
    assert {"faulty 2 it has no sine Sin 'sine'", "sine Sin ran on cpu 1 faulty: it has no sine"} <= set(lines)


@pytest.mark.parametrize(("option", "provider"), [("cpu", CPU), ("reference", REFERENCE)])
def test_an_untaken_branch_is_reported_as_not_run(option, provider):
    write_model(IF_MODEL)
    report, nodes = run_explain(f"-p {option} -i c=false")
    assert [(nodes[name]["fate"], nodes[name]["providers"]) for name in ("yes", "no", "choice")] == [
        ("not run", []),
        ("ran", [provider]),
        ("ran", [provider]),
    ]
    assert report["nodes"][nodes["no"]["inside"]] is nodes["choice"]


@pytest.mark.parametrize(("condition", "executed_op_type"), [("true", "Exp"), ("false", "Tanh")])
def test_duplicate_node_names_are_numbered(condition, executed_op_type):
    write_model(IF_MODEL.replace("[no] s", "[yes] r").replace("(s)", "(r)"))
    _, nodes = run_explain(f"-i c={condition}")
    assert list(nodes) == ["yes", "yes (2)", "choice"]
    assert [node["op_type"] for node in nodes.values() if node["fate"] == "ran"] == [executed_op_type, "If"]


def test_a_function_call_has_the_providers_of_its_body():
    function = format_function("ToString (x) => (y) { e = Exp(x)  y = Cast<to = 8>(e) }")
    write_model(f"g (float[2] x) => (y) {{ [call] y = local.ToString(x) }} {function}")
    _, nodes = run_explain()
    assert sorted(nodes["call"]["providers"]) == [CPU, REFERENCE]
    assert len(nodes["call"]["kernels"]) == 2
    assert [rejection["node"] for rejection in nodes["call"]["refusals"]] == ["ToString 'call', in its Cast"]


def test_a_node_name_is_not_parsed():
    write_model('g (float[2] x) => (y) { ["a, in its b"] y = Exp(x) }')
    _, nodes = run_explain("-p reference")
    assert nodes["a, in its b"]["runs_as"] == "Exp 'a, in its b'"


def make_run_event(start, duration):
    return {"cat": "Session", "name": "model_run", "ts": start, "dur": duration, "args": {}}


def make_kernel_event(name, start, duration):
    arguments = {"provider": "P", "kernel": name, "nodes": [name]}
    return {"cat": "Node", "name": name, "ts": start, "dur": duration, "args": arguments}


def test_the_timeline_has_the_fastest_run_and_self_times():
    events = [
        make_run_event(0, 1),
        make_run_event(70, 25),
        make_run_event(100, 20),
        make_kernel_event("loop", 101, 10),
        make_kernel_event("body", 102, 2),
        make_kernel_event("body", 109, 2),
        make_kernel_event("last", 111, 3),
    ]
    timeline = build_timeline(events, {"loop": 0, "body": 1, "last": 2})
    assert [span.depth for span in timeline.spans] == [0, 1, 1, 0]
    assert [(kernel.calls, round(kernel.seconds * 1e6)) for kernel in timeline.kernels] == [(1, 6), (2, 4), (1, 3)]


def test_layout_edges_point_down_and_bypass_hidden_nodes():
    producer_lists = [[], [0], [1], [], [0, 2, 3]]
    nodes = [NodeRecord("", "", [], [], producers, parent=None, outcome=Outcome.RAN) for producers in producer_lists]
    nodes[1].outcome = Outcome.REMOVED
    nodes[1].removed_by = "EliminateIdentity"
    vertices = [vertex and astuple(vertex) for vertex in compute_layout(nodes, include_removed=False)]
    assert vertices == [(0, 0, []), None, (-0.5, 1, [0]), (0.5, 1, []), (0, 2, [0, 2, 3])]
    assert [vertex and vertex.row for vertex in compute_layout(nodes, include_removed=True)] == [0, 1, 2, 2, 3]


@pytest.mark.parametrize("op_type", ["GreedySearch", "BeamSearch"])
def test_a_generation_search_runs_on_synthetic_feeds(op_type):
    beam_inputs = {"num_beams": 2, "num_return_sequences": 1} if op_type == "BeamSearch" else {}
    feeds = to_feeds(input_ids=[[3]], max_length=4, min_length=1, **beam_inputs)
    write_model(build_search_model(op_type, feeds, decoder=build_gpt_decoder(generate_weights())))
    report, nodes = run_explain("--provider reference")
    assert (report["run_error"], nodes["search"]["fate"]) == (None, "ran")


def test_a_model_whose_synthetic_feeds_fail_is_explained_without_a_run():
    write_model("""g (float[4] x, int64[1] k) => (y) {
        [dead] d = Neg(x)  [zero] z = Sub(k, k)  [quotient] q = Div(k, z)  [gather] y = Gather(x, q)
    }""")
    report, nodes = run_explain()
    assert "quotient" in report["run_error"]
    assert (report["run_seconds"], report["kernels"], report["timeline"]) == (0, [], [])
    assert [node["fate"] for node in nodes.values()] == ["removed", "assigned", "assigned", "assigned"]
    result = run_command("explain model.onnx --nodes --html page.html")
    assert "assigned to cpu" in result.stdout
    assert report["run_error"] in result.stderr


def test_a_model_whose_feeds_cannot_be_generated_is_explained_without_a_run():
    write_model("g (float[n, n, n] x) => (y) { y = Shape(x) }")
    report, _ = run_explain("--dim n=1000000000")
    assert "'x' cannot be generated" in report["run_error"]


def test_supplied_feeds_that_fail_are_an_error():
    write_model("g (float[2] x, int64[1] k) => (y) { [gather] y = Gather(x, k) }")
    assert "index 5" in run_for_error("explain model.onnx -i x=[1,2] -i k=[5]")
