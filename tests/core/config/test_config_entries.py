"""onnxruntime's config keys are honoured or refused as docs/config-entries.md says."""

import re

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt._config.config_entries import UNSUPPORTED_ENTRIES
from tests.support.models import assert_same, create_session, generate_normal_floats, parse_model
from tests.support.plugin_installation import DOCS

PAGE = (DOCS / "config-entries.md").read_text()


def list_documented_keys(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    list_items = re.findall(r"^(?:- |  )(.*)", section, re.MULTILINE)
    return re.findall(r"`([^`]+)`", " ".join(list_items))


def create_options(entries, **attributes):
    options = tenonrt.SessionOptions(**attributes)
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


def test_the_documented_rejected_keys_match_the_code():
    assert sorted(list_documented_keys("Refused")) == sorted(UNSUPPORTED_ENTRIES)


@pytest.mark.parametrize("pattern", list_documented_keys("Refused"))
def test_a_rejected_entry_names_its_key_and_leaves_the_options_unchanged(pattern):
    key = pattern.replace("*", "mode")
    session_options = tenonrt.SessionOptions()
    run_options = tenonrt.RunOptions()
    for add_entry in (session_options.add_session_config_entry, run_options.add_run_config_entry):
        with pytest.raises(tenonrt.InvalidArgument, match=f"{key}' is not supported with the value '1'"):
            add_entry(key, "1")
    assert session_options == tenonrt.SessionOptions()
    assert run_options == tenonrt.RunOptions()


def test_default_values_and_keys_without_effect_are_accepted():
    entries = {key.replace("*", "any"): "1" for key in list_documented_keys("No effect")}
    assert len(entries) > 40
    entries |= {
        "optimization.enable_gelu_approximation": "0",
        "session.gqa_value_layout": "BNSH",
        "session.moe.offload.mode": "disabled",
        "session.node_partition_config_file": "",
        "acme.unknown": "anything",
    }
    session = create_session("g (float[n] x) => (float[n] y) { y = Neg(x) }", settings=create_options(entries))
    assert_same(session.run(None, {"x": generate_normal_floats(3)}), [-generate_normal_floats(3)])


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("intra_op_num_threads", "3", {"intra_op_num_threads": 3}),
        ("inter_op_num_threads", "2", {"inter_op_num_threads": 2}),
        ("log_severity_level", "-1", {"log_severity_level": -1}),
        ("log_verbosity_level", "4", {"log_verbosity_level": 4}),
        ("log_id", "name", {"logid": "name"}),
        ("enable_cpu_mem_arena", "0", {"enable_cpu_mem_arena": False}),
        ("enable_mem_pattern", "0", {"enable_mem_pattern": False}),
        ("use_per_session_threads", "0", {"use_per_session_threads": False}),
        ("use_deterministic_compute", "1", {"use_deterministic_compute": True}),
        ("enable_profiling", "trace", {"enable_profiling": True, "profile_file_prefix": "trace"}),
        ("enable_profiling", "", {"enable_profiling": False}),
        ("optimized_model_filepath", "out.onnx", {"optimized_model_filepath": "out.onnx"}),
        ("execution_mode", "ort_parallel", {"execution_mode": tenonrt.ExecutionMode.ORT_PARALLEL}),
        ("graph_optimization_level", "enable_basic", {"graph_optimization_level": 1}),
        ("graph_optimization_level", "disable_all", {"graph_optimization_level": 0}),
    ],
)
def test_an_entry_that_mirrors_an_option_sets_it(name, value, expected):
    options = create_options({f"session.{name}": value}, log_severity_level=3, enable_profiling=not value)
    assert {attribute: getattr(options, attribute) for attribute in expected} == expected
    assert options.get_session_config_entry(f"session.{name}") == value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("intra_op_num_threads", "many"),
        ("intra_op_num_threads", "-2"),
        ("log_severity_level", "5"),
        ("graph_optimization_level", "99"),
        ("optimized_model_external_initializers_min_size_in_bytes", "-1"),
    ],
)
def test_an_invalid_value_is_rejected(name, value):
    options = tenonrt.SessionOptions()
    with pytest.raises(tenonrt.InvalidArgument, match=name):
        options.add_session_config_entry(f"session.{name}", value)
    assert options == tenonrt.SessionOptions()


@pytest.mark.parametrize(
    ("key", "pass_name", "middle"),
    [
        ("session.disable_quant_qdq", "QDQFusion", "v = DequantizeLinear(w, scale, zero)  m = MatMul(a, v)"),
        ("session.disable_double_qdq_remover", "QDQPairElimination", "m = Identity(a)"),
    ],
)
def test_an_entry_disables_its_pass(key, pass_name, middle):
    nodes = f"a = DequantizeLinear(x, scale, zero)  {middle}  q = QuantizeLinear(m, scale, zero)  y = Cast <to = 1> (q)"
    constants = {"w": np.ones((4, 4), np.uint8), "scale": np.array(0.5, np.float32), "zero": np.array(0, np.uint8)}
    model = parse_model(f"g (uint8[4, 4] x) => (float[4, 4] y) {{ {nodes} }}", **constants)
    for value in ("0", "1"):
        changes = tenonrt.optimize_model(model, create_options({key: value})).changes
        assert (pass_name in {change.name for change in changes}) == (value == "0")


@pytest.mark.parametrize(("min_bytes", "expected"), [("", {"large"}), ("0", {"small", "large"}), ("4096", set())])
def test_the_minimum_size_decides_which_initializers_go_to_the_data_file(tmp_path, min_bytes, expected):
    graph = "g (float[512] x) => (float[512] y) { a = Add(x, large)  y = Mul(a, small) }"
    entries = {"session.optimized_model_external_initializers_file_name": "data"}
    if min_bytes:
        entries["session.optimized_model_external_initializers_min_size_in_bytes"] = min_bytes
    path = tmp_path / "saved.onnx"
    model = parse_model(graph, large=generate_normal_floats(512), small=np.array(3, np.float32))
    create_session(model, settings=create_options(entries, optimized_model_filepath=path))
    initializers = onnx.load(path, load_external_data=False).graph.initializer
    assert {tensor.name for tensor in initializers if tensor.external_data} == expected
    assert_same(create_session(path).run(None, {"x": generate_normal_floats(512)}), [generate_normal_floats(512) * 6])
