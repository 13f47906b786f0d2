"""`python -m tests.benchmarks.custom_operator`: times the example's SmoothGate against standard operators."""

import statistics
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import typer

import tenonrt
from tenonrt_testing import without_fallback
from tenonrt_tools.commands.bench.timing import TimingConfig
from tests.benchmarks.accuracy import compute_relative_error
from tests.benchmarks.markdown import print_header, print_row
from tests.benchmarks.runtimes import Runtime

NAME = "acme-operators"
LIBRARY_PATH = Path(__file__).parents[2] / "docs" / "examples" / NAME / "acme_operators.py"
GEMM_SIZES = [(1, 64, 64), (1, 768, 3072), (128, 64, 1024), (128, 768, 3072)]
"""M, K and N of the MatMul that precedes the operator."""
CUSTOM_NODES = "y = com.acme.SmoothGate(p, b)"
STANDARD_NODES = """
    a = Add(p, b)  s = Mul(slope, a)  e = Exp(s)  d = Add(one, e)  gate = Div(one, d)
    m = Mul(a, gate)  q = Div(m, limit)  t = Tanh(q)  y = Mul(limit, t)
"""


def build_models(k, n):
    """Yields the model with the custom operator, and then the model with standard operators."""
    rng = np.random.default_rng(0)
    weights = {"w": rng.normal(0, k**-0.5, (k, n)), "b": rng.normal(size=n), "slope": -1.5, "one": 1, "limit": 6}
    for nodes in (CUSTOM_NODES, STANDARD_NODES):
        graph = f"g (float[n, {k}] x) => (y) {{ p = MatMul(x, w)  {nodes} }}"
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "com.acme": 1]> {graph}')
        model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), name) for name, x in weights.items())
        yield model.SerializeToString()


def load_and_warm_up(model, thread_count, feeds):
    options = without_fallback()
    options.intra_op_num_threads = thread_count
    options.register_custom_ops_library(LIBRARY_PATH)
    runtime = Runtime()
    runtime.run = partial(tenonrt.InferenceSession(model, options).run, None)
    runtime.warm_up([feeds])
    return runtime


def main(rounds: int = 21, threads: int = TimingConfig.threads):
    print_header("MatMul", "custom operator, µs", "standard operators, µs", "time ratio", "relative error")
    for m, k, n in GEMM_SIZES:
        feeds = {"x": np.random.default_rng(1).standard_normal((m, k), np.float32)}
        custom, standard = (load_and_warm_up(model, threads, feeds) for model in build_models(k, n))
        custom_seconds = []
        standard_seconds = []
        for _ in range(rounds):
            custom_seconds.append(custom.time_round(TimingConfig.round_seconds))
            standard_seconds.append(standard.time_round(TimingConfig.round_seconds))
        custom_us = 1e6 * statistics.median(custom_seconds)
        standard_us = 1e6 * statistics.median(standard_seconds)
        time_ratio = custom_us / standard_us
        error = compute_relative_error(custom.run(feeds)[0], standard.run(feeds)[0])
        print_row(f"{m}×{k}×{n}", f"{custom_us:.1f}", f"{standard_us:.1f}", f"{time_ratio:.3f}", f"{error:.1e}")


if __name__ == "__main__":
    typer.run(main)
