"""Small models written as ONNX text, and what tests of the compiler do with them."""

from unittest import mock

import numpy as np
import onnx
import onnx.parser

import tenonrt
from tenonrt_cpu.codegen.fused_steps import unwrap_schedule
from tenonrt_cpu.provider import CpuProvider
from tenonrt_loops import PassInstrumentation

CPU = "CPUExecutionProvider"
REFERENCE = "ReferenceExecutionProvider"
LEVELS = tenonrt.GraphOptimizationLevel


def build_model(text, opset=20, **weights):
    """`text` is a graph without its name. A weight is an array, or the shape of a random one."""
    built = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]> graph {text}')
    rng = np.random.default_rng(1)
    for name, weight in weights.items():
        array = weight if isinstance(weight, np.ndarray) else rng.uniform(-1, 1, weight).astype(np.float32)
        built.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for index, node in enumerate(built.graph.node):
        node.name = f"n{index}"
    return built.SerializeToString()


def generate_floats(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(-1, 1, shape), np.float32)


def build_options(entries=(), **fields):
    result = tenonrt.SessionOptions(**fields)
    for key, value in dict(entries).items():
        result.add_session_config_entry(key, value)
    return result


def build_no_fallback_options(**fields):
    return build_options({"session.disable_cpu_ep_fallback": "1"}, **fields)


def build_unoptimized_options(**fields):
    return build_options(graph_optimization_level=LEVELS.ORT_DISABLE_ALL, **fields)


def create_compiled_session(source, unit=None, threads=0, optimize=True, **settings):
    """A session that fails unless every node is compiled."""
    level = LEVELS.ORT_ENABLE_ALL if optimize else LEVELS.ORT_DISABLE_ALL
    options = build_no_fallback_options(intra_op_num_threads=threads, graph_optimization_level=level)
    return tenonrt.InferenceSession(source, options, [(CPU, settings | ({"vector_unit": unit} if unit else {}))])


def assert_matches_reference(source, runs, unit=None, relocate=lambda array: array):
    session = create_compiled_session(source, unit)
    oracle = tenonrt.InferenceSession(source, providers=[REFERENCE])
    for feeds in [*runs, runs[0]]:  # A session's first run never goes through the entry for small runs.
        actual = session.run(None, {name: relocate(feed) for name, feed in feeds.items()})
        for result, expected in zip(actual, oracle.run(None, feeds), strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind == "f":
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
                np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5 * scale)
            else:
                np.testing.assert_array_equal(result, expected)


def list_scheduled_kernels(source, feeds):
    """The loop IR kernels that a run executes on the CPU, each as its schedule's class name and its nodes' op types."""
    scheduled_kernels = []
    compile_partition = CpuProvider.compile

    def compile_and_track(provider, partition):
        with mock.patch.object(PassInstrumentation, "record_schedules") as record_schedules:
            executable = compile_partition(provider, partition)
        _, schedules = record_schedules.call_args.args

        def run_and_track(inputs, call):
            scheduled_kernels.extend(schedules)
            return executable(inputs, call)

        return run_and_track

    with mock.patch.object(CpuProvider, "compile", compile_and_track):
        tenonrt.InferenceSession(source, build_unoptimized_options(), [CPU]).run(None, feeds)
    return [
        (type(unwrap_schedule(schedule)).__name__, {node.split()[0] for node in kernel.source_nodes if node})
        for kernel, schedule in scheduled_kernels
    ]
