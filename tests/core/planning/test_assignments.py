"""The record of which provider runs each node, and which pass removed it."""

import onnxruntime
import pytest

import tenonrt
from tests.support.compiler import REFERENCE, build_options
from tests.support.models import create_session, format_function, parse_model

CPU = "CPUExecutionProvider"
MODEL = "g (float[n] x) => (y) { [copy] a = Identity(x)  [clip] b = Relu(a)  [spell] y = Cast<to = 8>(b) }"


def test_a_profiled_session_reports_each_nodes_provider_and_refusals(tmp_path):
    session = create_session(
        MODEL, [CPU], build_options(enable_profiling=True, profile_file_prefix=tmp_path / "profile")
    )
    assignments = {assignment.node: assignment for assignment in session.get_assignments()}
    assert [source.name for source in assignments["Relu 'clip'"].sources] == ["copy", "clip"]
    assert (assignments["Relu 'clip'"].provider, assignments["Relu 'clip'"].refusals) == (CPU, {})
    assert assignments["Cast 'spell'"].provider == REFERENCE
    assert assignments["Cast 'spell'"].refusals == {CPU: "its function needs the whole array library"}
    assert create_session(MODEL, [CPU]).get_assignments() == []


def test_optimize_model_reports_which_pass_removed_a_node():
    removed = tenonrt.optimize_model(parse_model(MODEL)).removed
    assert {node.name: name for node, name in removed.items()} == {"copy": "EliminateIdentity"}


def create_recording_session(model, runtime=tenonrt):
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return runtime.InferenceSession(parse_model(model).SerializeToString(), options, [CPU])


def list_assigned_nodes(session):
    return sorted(
        (subgraph.ep_name, node.name, node.domain, node.op_type)
        for subgraph in session.get_provider_graph_assignment_info()
        for node in subgraph.get_nodes()
    )


def test_the_assignment_info_and_memory_infos_match_onnxruntime():
    model = "g (float[n] x, float[1] unused) => (float[n] y) { [clip] a = Relu(x)  y = com.microsoft.Gelu(a) }"
    results = []
    for runtime in (tenonrt, onnxruntime):
        session = create_recording_session(model, runtime)
        infos = session.get_input_memory_infos() + session.get_output_memory_infos()
        memories = [(info.name, int(info.allocator_type), int(info.mem_type), info.device_id) for info in infos]
        results.append((list_assigned_nodes(session), memories))
    assert results[0] == results[1]


def test_set_providers_replaces_the_assignment_info():
    session = create_recording_session("g (float[n] x) => (y) { [clip] y = com.microsoft.Gelu(x) }")
    session.set_providers([REFERENCE])
    assert list_assigned_nodes(session) == [(REFERENCE, "clip", "com.microsoft", "Gelu")]


def test_the_assignment_info_needs_the_config_entry():
    with pytest.raises(tenonrt.Fail, match=r"session\.record_ep_graph_assignment_info"):
        create_session(MODEL).get_provider_graph_assignment_info()


def test_the_nodes_of_a_nested_expansion_have_the_outermost_call_and_separate_assignments():
    inner = format_function("Inner (x) => (y) { d = Cast<to = 11>(x)  s = Cast<to = 8>(d)  y = Cast<to = 1>(s) }")
    outer = format_function("Outer (x) => (y) { y = local.Inner(x) }")
    session = create_recording_session(
        f'g (float[2] x) => (y) {{ ["a, in its b"] y = local.Outer(x) }} {inner} {outer}'
    )
    assignments = [assignment for assignment in session.get_assignments() if assignment.provider]
    assert sorted(assignment.provider for assignment in assignments) == [CPU, REFERENCE, REFERENCE]
    assert {assignment.model_node.description for assignment in assignments} == {"Outer 'a, in its b'"}
