"""`python -m tests.benchmarks.serving`: measures speed and memory in a server, and prints each required bound.

Each measurement runs in a new process. `--scale 0.1` shortens them all, as a smoke test of the script.
"""

import itertools
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import typer

import tenonrt
from tests.benchmarks.cases import CASES, make_float_generator, make_token_generator
from tests.benchmarks.markdown import print_header, print_row
from tests.benchmarks.models import get_model_path
from tests.benchmarks.session_options import INFINITE_LOOP_GRAPH, MATMUL_GRAPH
from tests.support.compiler import build_model, generate_floats
from tests.support.memory_usage import MIB, get_resident_bytes, measure_memory_growth

SPAWN_CONTEXT = multiprocessing.get_context("spawn")
REQUEST_INTERVAL_SECONDS = 0.05
FEED_GENERATORS = {
    "mlp": [make_float_generator("X", row_count, 30) for row_count in range(1, 9)],
    "lightgbm": [make_float_generator("X", 20 * factor, 30) for factor in range(1, 9)],
    "minilm": [make_token_generator(*shape) for shape in itertools.product([1, 2], [16, 24, 48, 64])],
}
"""Eight input shapes for each model."""


def prepare_requests(model_name, feed_generators):
    """Returns a warmed-up call of `session.run` for each of `feed_generators`, all on one session."""
    session = tenonrt.InferenceSession(get_model_path(model_name))
    rng = np.random.default_rng(0)
    requests = [partial(session.run, None, generate_feeds(rng)) for generate_feeds in feed_generators]
    run_requests(requests, round_count=2)
    return requests


def run_requests(requests, round_count):
    for _ in range(round_count):
        for request in requests:
            request()


def measure_throughput(requests, duration_seconds):
    """Returns the rounds per second, where a round calls each of `requests` once."""
    start = time.perf_counter()
    for round_count in itertools.count(1):
        for request in requests:
            request()
        elapsed_seconds = time.perf_counter() - start
        if elapsed_seconds > duration_seconds:
            return round_count / elapsed_seconds


def measure_concurrency_speedup(model_name, scale):
    """Compares eight threads that each run one shape with one thread that runs all eight."""
    requests = prepare_requests(model_name, FEED_GENERATORS[model_name])
    round_count = 1 + int(0.5 * scale * measure_throughput(requests, 0.2 * scale))

    def time_threads(requests_by_thread):
        with ThreadPoolExecutor(len(requests_by_thread)) as executor:
            start = time.perf_counter()
            list(executor.map(partial(run_requests, round_count=round_count), requests_by_thread))
            return time.perf_counter() - start

    one_request_per_thread = [[request] for request in requests]
    return np.median([time_threads([requests]) / time_threads(one_request_per_thread) for _ in range(5)])


def measure_idle_cpu_percent(scale):
    [request] = prepare_requests("minilm", [make_token_generator(1, 16)])
    interval_count = 1 + int(40 * scale)
    cpu_seconds = 0
    for _ in range(interval_count):
        request()
        start = time.process_time()
        time.sleep(REQUEST_INTERVAL_SECONDS)
        cpu_seconds += time.process_time() - start
    return 100 * cpu_seconds / (REQUEST_INTERVAL_SECONDS * interval_count)


def _measure_contention_ratio(case_name, process_index, barrier, scale):
    """Returns this process's throughput while the other runs too, divided by its uncontended throughput."""
    requests = prepare_requests(CASES[case_name].model, [CASES[case_name].generate_feeds])
    for active_index in range(2):
        barrier.wait()
        if active_index == process_index:
            uncontended_throughput = measure_throughput(requests, scale)
    barrier.wait()
    return measure_throughput(requests, 2 * scale) / uncontended_throughput


def measure_contended_speed_percent(case_name, scale):
    with SPAWN_CONTEXT.Manager() as manager, ProcessPoolExecutor(2, SPAWN_CONTEXT) as executor:
        measure_ratio = partial(_measure_contention_ratio, case_name, barrier=manager.Barrier(2), scale=scale)
        return 100 * min(executor.map(measure_ratio, range(2)))


def measure_interrupt_latency_ms(graph, shape, scale):
    session = tenonrt.InferenceSession(build_model(graph))
    feeds = {"x": generate_floats(*shape)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    latencies = []
    for delay in np.linspace(0.3, 0.5, 1 + int(4 * scale)):
        signal_time = time.perf_counter() + delay
        threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            session.run(None, feeds)
        except KeyboardInterrupt:
            latencies.append(time.perf_counter() - signal_time)
    return 1000 * max(latencies)


def measure_retained_mib(has_later_requests, scale):
    """Returns the resident memory that remains 10 s after one very large request."""
    [small_request] = prepare_requests("minilm", [make_token_generator(1, 16)])
    initial_bytes = get_resident_bytes()
    run_session = small_request.func
    run_session(None, make_token_generator(32, 512)(np.random.default_rng(0)))
    deadline = time.perf_counter() + 10 * scale
    while time.perf_counter() < deadline:
        if has_later_requests:
            small_request()
        time.sleep(REQUEST_INTERVAL_SECONDS)
    return (get_resident_bytes() - initial_bytes) / MIB


def measure_run_growth_mib(scale):
    session = tenonrt.InferenceSession(get_model_path("mlp"))
    x = generate_floats(2000, 30)
    row_counts = np.random.default_rng(0).integers(1, len(x), int(100_000 * scale)).tolist()
    return measure_memory_growth(lambda index: session.run(None, {"X": x[: row_counts[index]]}), len(row_counts)) / MIB


def measure_session_growth_mib(varies_model, scale):
    def create_and_run_session(index):
        width = 100 + index if varies_model else 100
        source = build_model(f"(float[n,{width}] x) => (y) {{ p = Mul(x, w) y = Relu(p) }}", w=(width,))
        tenonrt.InferenceSession(source).run(None, {"x": generate_floats(9, width)})

    return measure_memory_growth(create_and_run_session, int(1000 * scale)) / MIB


MEASUREMENTS = [
    *[
        (f"speed of eight threads over one, {name}", "1 or more", measure_concurrency_speedup, name)
        for name in FEED_GENERATORS
    ],
    ("% of a core used between requests 50 ms apart", "under 5", measure_idle_cpu_percent),
    *[
        (f"% of its speed retained with a second process, {name}", "40 or more", measure_contended_speed_percent, name)
        for name in ("minilm-1x16", "resnet18-1")
    ],
    ("maximum Ctrl-C latency in an 8192² MatMul, ms", "", measure_interrupt_latency_ms, MATMUL_GRAPH, (8192, 8192)),
    ("maximum Ctrl-C latency in a Loop, ms", "", measure_interrupt_latency_ms, INFINITE_LOOP_GRAPH, (4,)),
    ("MiB retained 10 s after minilm at 32 × 512, small requests following", "under 50", measure_retained_mib, True),
    ("MiB retained 10 s after minilm at 32 × 512, none following", "under 50", measure_retained_mib, False),
    ("MiB of growth from run 25,000 to 100,000, of varied shapes", "", measure_run_growth_mib),
    ("MiB of growth from session 250 to 1,000, of one model", "", measure_session_growth_mib, False),
    ("MiB of growth from session 250 to 1,000, of different models", "", measure_session_growth_mib, True),
]
"""Each row has a label, the required bound, a function, and that function's arguments before `scale`."""


def main(scale: float = 1):
    print_header("in a server", "measured", "bound")
    for label, bound, function, *arguments in MEASUREMENTS:
        with ProcessPoolExecutor(1, SPAWN_CONTEXT) as executor:
            value = executor.submit(function, *arguments, scale).result()
        print_row(label, f"{value:.2f}", bound)


if __name__ == "__main__":
    typer.run(main)
