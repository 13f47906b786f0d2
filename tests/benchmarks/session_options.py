"""`python -m tests.benchmarks.session_options`: a run's time with each option, and the latency of `terminate`."""

import statistics
import tempfile
import threading
import time
import timeit
from functools import partial

import numpy as np
import typer

import tenonrt
from tests.benchmarks.cases import CASES
from tests.benchmarks.markdown import print_header, print_row
from tests.benchmarks.models import get_model_path
from tests.support.compiler import build_model, generate_floats

MATMUL_GRAPH = "(float[n,n] x) => (y) { y = MatMul(x, x) }"
INFINITE_LOOP_GRAPH = """(float[n] x) => (y) { condition = Constant <value = bool {1}> ()
    y = Loop ("", condition, x) <body = b (int64 i, bool c, float[n] a) => (c, z) { z = Neg(a) }> }"""


def measure_run_us(case, round_count, run_options=None, **session_options):
    session = tenonrt.InferenceSession(get_model_path(case.model), tenonrt.SessionOptions(**session_options))
    timer = timeit.Timer(partial(session.run, None, case.generate_feeds(np.random.default_rng(0)), run_options))
    run_count, _ = timer.autorange()
    round_seconds = statistics.median(timer.repeat(round_count, run_count))
    session.end_profiling()
    return 1e6 * round_seconds / run_count


def measure_terminate_latency_ms(session, feeds):
    run_options = tenonrt.RunOptions()
    request_times = []

    def request_termination():
        request_times.append(time.perf_counter())
        run_options.terminate = True

    threading.Timer(0.5, request_termination).start()
    try:
        session.run(None, feeds, run_options)
    except tenonrt.Fail:
        return 1000 * (time.perf_counter() - request_times[0])
    raise SystemExit("The run completed before `terminate` was set.")


def print_run_times(round_count):
    with tempfile.TemporaryDirectory() as directory:
        variants = {
            "default": {},
            "with RunOptions": {"run_options": tenonrt.RunOptions()},
            "parallel mode": {"execution_mode": tenonrt.ExecutionMode.ORT_PARALLEL},
            "profiled": {"enable_profiling": True, "profile_file_prefix": f"{directory}/trace"},
        }
        print_header("microseconds per run", *variants)
        for name in ("mlp-1", "minilm-1x16", "resnet18-1"):
            durations = [measure_run_us(CASES[name], round_count, **options) for options in variants.values()]
            print_row(name, *(f"{microseconds:.1f}" for microseconds in durations))


def print_terminate_latencies(round_count):
    print_header("terminate during", "maximum latency, ms")
    for name, graph, x in [
        ("one 8192 × 8192 MatMul", MATMUL_GRAPH, generate_floats(8192, 8192)),
        ("a Loop", INFINITE_LOOP_GRAPH, generate_floats(4)),
    ]:
        session = tenonrt.InferenceSession(build_model(graph))
        latency_ms = max(measure_terminate_latency_ms(session, {"x": x}) for _ in range(round_count))
        print_row(name, f"{latency_ms:.1f}")


def main(rounds: int = 7):
    print_run_times(rounds)
    print()
    print_terminate_latencies(rounds)


if __name__ == "__main__":
    typer.run(main)
