"""`python -m tests.benchmarks.scaling`: how load time and peak memory grow with the node count and the weight size."""

import cProfile
import math
import multiprocessing
import os
import pstats
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import typer
from onnx import helper, numpy_helper

import tenonrt
from tests.benchmarks.markdown import print_header, print_row
from tests.benchmarks.runtimes import read_peak_mib

_SMALL_WIDTH = 8
_LARGE_WIDTH = 4096
_LARGE_WEIGHT_MIB = 64


def build_chain(node_count, *templates):
    """Cycles through `templates`, each an op type followed by its other inputs. `{}` becomes the node's index.

    An input whose name starts with "w" or "b" is a weight.
    """
    nodes = []
    for index in range(node_count):
        op_type, *other_inputs = templates[index % len(templates)].format(index).split()
        nodes.append(helper.make_node(op_type, [f"v{index}", *other_inputs], [f"v{index + 1}"]))
    return nodes


def build_fan_out(node_count):
    """Every node consumes the graph input, except for a final Concat of their outputs."""
    nodes = [helper.make_node("Add", ["v0", f"b{index}"], [f"end{index}"]) for index in range(node_count - 1)]
    return [*nodes, helper.make_node("Concat", [node.output[0] for node in nodes], ["y"], axis=1)]


def build_constant_chain(node_count):
    """All nodes but the last can be folded."""
    nodes = build_chain(node_count, "Neg", "Add b{}")
    nodes[0].input[0] = "b"
    nodes[-1].input[1] = "v0"
    return nodes


def build_if_chain(node_count):
    """Each If has one node in each branch."""

    def build_branch(op_type, index):
        node = helper.make_node(op_type, [f"v{index}"], [f"{op_type}{index}"])
        return helper.make_graph([node], op_type, [], [onnx.ValueInfoProto(name=node.output[0])])

    nodes = []
    for index in range(node_count // 3):
        branches = {"then_branch": build_branch("Neg", index), "else_branch": build_branch("Abs", index)}
        nodes.append(helper.make_node("If", ["flag"], [f"v{index + 1}"], **branches))
    return nodes


def build_dynamic_concat(node_count):
    """Concatenates `node_count` inputs, each of which has a length of its own."""
    pieces = [helper.make_node("Neg", [f"x{index}"], [f"piece{index}"]) for index in range(node_count - 1)]
    return [*pieces, helper.make_node("Concat", [node.output[0] for node in pieces], ["y"], axis=1)]


def build_compress_chain(node_count):
    """Each Compress gives another data-dependent size."""
    nodes = []
    for index in range(node_count // 2):
        nodes.append(helper.make_node("Greater", [f"v{index}", "zero"], [f"mask{index}"]))
        nodes.append(helper.make_node("Compress", [f"v{index}", f"mask{index}"], [f"v{index + 1}"]))
    nodes[0].input[0] = nodes[1].input[0] = "flat"
    return [helper.make_node("Reshape", ["v0", "flat_shape"], ["flat"]), *nodes]


TOPOLOGIES = {
    "chain": lambda node_count: build_chain(node_count, "Abs", "Neg"),
    "fan": build_fan_out,
    "products": lambda node_count: build_chain(node_count, "MatMul w{}", "Add b{}"),
    # Only the reference provider supports Bernoulli, so each pair of nodes starts a partition.
    "partitions": lambda node_count: build_chain(node_count, "Sigmoid", "Bernoulli"),
    "constants": build_constant_chain,
    "branches": build_if_chain,
    "concat": build_dynamic_concat,
    "compress": build_compress_chain,
}


def build_model(nodes, initializers, width):
    """An input of a node whose name starts with "x" is an input of the graph, with a dynamic length."""
    dynamic_names = [name for node in nodes for name in node.input if name[0] == "x"]
    inputs = [
        helper.make_tensor_value_info("v0", onnx.TensorProto.FLOAT, ["rows", width]),
        helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []),
        *(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", name]) for name in dynamic_names),
    ]
    graph = helper.make_graph(nodes, "scaling", inputs, [onnx.ValueInfoProto(name=nodes[-1].output[0])], initializers)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def build_topology_model(topology, node_count):
    nodes = TOPOLOGIES[topology](node_count)
    rng = np.random.default_rng(0)
    shapes_by_prefix = {"w": (_SMALL_WIDTH, _SMALL_WIDTH), "b": (_SMALL_WIDTH,)}
    weight_names = dict.fromkeys(name for node in nodes for name in node.input if name[0] in shapes_by_prefix)
    weights = {name: rng.uniform(-0.3, 0.3, shapes_by_prefix[name[0]]).astype(np.float32) for name in weight_names}
    weights.update(flat_shape=np.array([-1]), zero=np.zeros(1, np.float32))
    return build_model(nodes, [numpy_helper.from_array(array, name) for name, array in weights.items()], _SMALL_WIDTH)


def build_large_weight_model(mebibytes, directory):
    """Returns a chain of MatMuls with 64 MiB of weights each, and writes its external data file in `directory`."""
    weight = np.random.default_rng(0).uniform(-0.02, 0.02, (_LARGE_WIDTH, _LARGE_WIDTH)).astype(np.float32)
    nodes = build_chain(mebibytes // _LARGE_WEIGHT_MIB, "MatMul w{}")
    tensors = []
    with open(directory / "weights", "wb") as stream:
        for index in range(len(nodes)):
            tensor = onnx.TensorProto(name=f"w{index}", dims=weight.shape)
            tensor.data_type = tensor.FLOAT
            tensor.data_location = tensor.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
            tensor.external_data.add(key="offset", value=str(stream.tell()))
            tensors.append(tensor)
            weight[0, 0] = index / 1000  # Equal weights would be deduplicated.
            weight.tofile(stream)
    return build_model(nodes, tensors, _LARGE_WIDTH)


def load_and_run(source):
    session = tenonrt.InferenceSession(source)
    first_input, _, *dynamic_inputs = session.get_inputs()
    feeds = {"v0": np.ones((1, first_input.shape[1]), np.float32), "flag": np.array(True)}
    feeds.update({value.name: np.ones((1, index % 5), np.float32) for index, value in enumerate(dynamic_inputs)})
    session.run(None, feeds)


def count_load_calls(source):
    """Returns the number of Python function calls in `load_and_run`."""
    with cProfile.Profile() as profile:
        load_and_run(source)
    return pstats.Stats(profile).total_calls


def _measure_load(path):
    """Returns the seconds and the growth in peak MiB, after a session of two nodes has warmed up the process."""
    load_and_run(build_topology_model("products", 2).SerializeToString())
    initial_mib = read_peak_mib()
    start = time.perf_counter()
    load_and_run(path)
    return time.perf_counter() - start, read_peak_mib() - initial_mib


def _measure_and_print(name, models, directory):
    """`models` yields the small model and then the large one."""
    measurements = []
    for model in models:
        onnx.save(model, directory / "model.onnx")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            measurements.append(pool.apply(_measure_load, [directory / "model.onnx"]))
    cells = []
    for small, large in zip(*measurements):
        cells += [f"{small:.1f}", f"{large:.1f}", f"{large / max(small, 1e-3):.1f}"]
    print_row(name, *cells)


def main(nodes: int = 20_000, mebibytes: int = 3072, forms: str = " ".join(TOPOLOGIES)):
    """Load each model and run it once, in a new process: at a tenth of the size, and then at full size."""
    print_header("model", "s, a tenth", "s", "ratio", "peak MiB, a tenth", "peak MiB", "ratio")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        os.environ["TENONRT_CACHE_DIR"] = str(directory / "cache")
        for topology in forms.split():
            models = (build_topology_model(topology, node_count) for node_count in (nodes // 10, nodes))
            _measure_and_print(f"{topology}, {nodes:,} nodes", models, directory)
        if mebibytes:
            small_mib = math.ceil(mebibytes / (10 * _LARGE_WEIGHT_MIB)) * _LARGE_WEIGHT_MIB
            # The models share one data file, so each must be built just before it is measured.
            models = (build_large_weight_model(size, directory) for size in (small_mib, mebibytes))
            _measure_and_print(f"{mebibytes:,} MiB of weights", models, directory)


if __name__ == "__main__":
    typer.run(main)
