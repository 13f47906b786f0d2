import logging
import tracemalloc
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import tenonrt
from tenonrt import GraphOptimizationLevel
from tenonrt._graph import rewriter
from tenonrt._plugins import registry
from tenonrt._plugins.pass_manager import Pass, Rewrite, run_passes
from tests.plugins.passes.harness import build_model, format_op_types, generate_floats, to_checked_proto
from tests.support.compiler import build_options

BODY = "i=Identity(x) d=DequantizeLinear(i,s) q=QuantizeLinear(d,s) c=Cast<to=2>(q) y=Abs(c)"
MODEL = build_model("uint8[n] x", BODY, s=np.float32(2)).SerializeToString()
PAIR = "DequantizeLinear QuantizeLinear"


def optimize_and_format(options, disabled=None, source=MODEL):
    return format_op_types(
        to_checked_proto(tenonrt.optimize_model(source, options, disabled_optimizers=disabled)).graph
    )


@pytest.mark.parametrize(
    ("level", "expected"), [*zip(GraphOptimizationLevel, [f"Identity {PAIR} Cast Abs", f"{PAIR} Abs", *["Abs"] * 3])]
)
def test_each_level_runs_its_passes(level, expected):
    assert optimize_and_format(build_options(graph_optimization_level=level)) == expected


@pytest.mark.parametrize("name", ["NoopElimination", "CastElimination"])
def test_a_pass_is_disabled_by_its_name_or_onnxruntimes(name):
    assert optimize_and_format(None, [name, "NoSuchPass"]) == "Cast Abs"


def test_rounds_are_capped():
    source = build_model("float[n] x", "a=Abs(x) b=Abs(x) c=Neg(a) y=Sub(c,b)").SerializeToString()
    assert optimize_and_format(build_options(max_num_graph_transformation_steps=0), source=source) == "Abs Abs Neg Sub"
    assert optimize_and_format(build_options(max_num_graph_transformation_steps=1), source=source) == "Abs Neg Sub"


def test_changes_are_returned_and_logged(caplog):
    assert tenonrt.optimize_model(MODEL).changes[0] == ("EliminateIdentity", "rewrote Identity that makes 'i'")
    with caplog.at_level(logging.DEBUG, "tenonrt"):
        tenonrt.InferenceSession(MODEL, disabled_optimizers=["NoopElimination"])
    assert "The pass EliminateIdentity rewrote Identity that makes 'i'" in caplog.messages
    assert "NoopElimination" not in caplog.text


def test_the_manual_lists_every_pass_under_every_name():
    manual = (Path(__file__).parents[3] / "docs/passes.md").read_text()
    names = [name for graph_pass in tenonrt.get_available_passes() for name in graph_pass.names]
    assert len(set(names)) == len(names) > 30
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_an_unknown_pass_error_lists_the_available_passes():
    with pytest.raises(tenonrt.InvalidArgument, match=r"no pass 'Folding'.*ConstantFolding"):
        tenonrt.apply_passes(MODEL, "Folding")


def create_rewrite(source=MODEL):
    return Rewrite(tenonrt.load_model(source), registry.get_registry().operators)


def test_a_pass_failure_names_the_pass_and_the_node():
    broken = Pass("Broken", lambda rewrite, node: 1 // 0, roots=("Cast",))
    with pytest.raises(tenonrt.Fail, match=r"'Broken' failed at Cast that makes 'c'.*disabled_optimizers"):
        list(run_passes(create_rewrite(), [broken], 1))


def test_types_are_inferred_again_after_an_in_place_edit():
    def retarget(rewrite):
        rewrite.node(rewrite.model.graph[-1])
        rewrite.model.graph[-2].attributes["to"] = ir.AttrInt64("to", ir.DataType.INT32)
        return True

    observed_dtypes = []
    observer = Pass(
        "Observe", lambda rewrite, node: bool(observed_dtypes.append(node.output_types[0].dtype)), roots=("Abs",)
    )
    list(run_passes(create_rewrite(), [Pass("Retarget", retarget), observer], 1))
    assert observed_dtypes == [np.int32]


def test_only_new_nodes_are_inferred_again(monkeypatch):
    layer = "k{0}=Constant<value_ints=[2,2]>() s{0}=Shape<end=1>(x{0}) t{0}=Concat<axis=0>(s{0},k{0}) "
    layer += "r{0}=Reshape(x{0},t{0}) a{0}=Softmax(r{0}) x{1}=Flatten(a{0}) "
    source = build_model("float[n,4] x0", "".join(layer.format(i, i + 1) for i in range(20)), "float[n,4] x20")
    node_counts = []
    infer_graph = rewriter.infer_graph

    def count_and_infer(nodes, *arguments, **keywords):
        node_counts.append(len(nodes))
        return infer_graph(nodes, *arguments, **keywords)

    monkeypatch.setattr(rewriter, "infer_graph", count_and_infer)
    tenonrt.InferenceSession(source.SerializeToString(), providers=["ReferenceExecutionProvider"])
    assert node_counts == [120] + [1] * 20


def test_a_long_chain_is_typed_and_removed_without_recursion():
    chain = " ".join(f"x{i + 1}=Neg(x{i})" for i in range(1500))
    source = build_model("float[n] x0", f"{chain} y=Abs(x0)").SerializeToString()
    chain_rewrite = create_rewrite(source)
    assert chain_rewrite.type_of(chain_rewrite.model.graph[-2].outputs[0]).ndim == 1
    assert optimize_and_format(None, source=source) == "Abs"


def test_weights_are_replaced_one_at_a_time():
    weights = {f"w{i}": generate_floats(256, 256, seed=i) for i in range(16)}
    body = " ".join(f"t{i}=Transpose(w{i}) x{i + 1}=MatMul(x{i},t{i})" for i in range(16))
    source = build_model("float[n,256] x0", body, "x16", **weights).SerializeToString()
    tracemalloc.start()
    try:
        loaded = tenonrt.load_model(source)
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        changes = tenonrt.optimize_model(loaded).changes
        growth = tracemalloc.get_traced_memory()[1] - before
    finally:
        tracemalloc.stop()
    assert len(changes) == 16
    assert growth < 3 * weights["w0"].nbytes
