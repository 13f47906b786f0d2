"""Times runs with an I/O binding against `run`: `python -m tests.benchmarks.bound_runs [ROUNDS]`."""

import statistics
import sys
import timeit
from functools import partial

import numpy as np

import tenonrt
from tests.benchmarks.cases import CASES
from tests.benchmarks.markdown import print_header, print_row
from tests.benchmarks.models import get_model_path

CASE_NAMES = ("mlp-1", "lightgbm-1", "lstm-100", "minilm-1x16", "gpt2_step-256")
ROUND_SECONDS = 0.1


def build_variants(session, feeds):
    """Returns a function that performs one run for each way of binding the outputs."""
    output_names = [output.name for output in session.get_outputs()]
    outputs = session.run(output_names, feeds)
    buffers = [tenonrt.OrtValue.ortvalue_from_numpy(y) if isinstance(y, np.ndarray) else None for y in outputs]

    def bind_values(binding, output_buffers):
        for name, feed in feeds.items():
            binding.bind_cpu_input(name, feed)
        for name, buffer in zip(output_names, output_buffers):
            if buffer is None:
                binding.bind_output(name)
            else:
                binding.bind_ortvalue_output(name, buffer)
        return binding

    buffer_binding = bind_values(session.io_binding(), buffers)
    device_binding = bind_values(session.io_binding(), [None] * len(output_names))
    reused_binding = session.io_binding()
    return {
        "run": partial(session.run, output_names, feeds),
        "buffers bound": partial(session.run_with_iobinding, buffer_binding),
        "device bound": partial(session.run_with_iobinding, device_binding),
        "rebound for each run": lambda: session.run_with_iobinding(bind_values(reused_binding, buffers)),
    }


def time_variants(variants, round_count):
    """Returns each variant's median seconds for a run, over interleaved rounds."""
    run_count = max(3, int(ROUND_SECONDS / min(timeit.repeat(variants["run"], number=1, repeat=5))))
    for run in variants.values():
        run()
    durations = {name: [] for name in variants}
    for _ in range(round_count):
        for name, run in variants.items():
            durations[name].append(timeit.timeit(run, number=run_count) / run_count)
    return {name: statistics.median(seconds) for name, seconds in durations.items()}


def main(round_count=15):
    results = {}
    for name in CASE_NAMES:
        session = tenonrt.InferenceSession(get_model_path(CASES[name].model))
        feeds = CASES[name].generate_feeds(np.random.default_rng(0))
        results[name] = time_variants(build_variants(session, feeds), round_count)
    print_header("case", *(f"{variant}, µs" for variant in results[CASE_NAMES[0]]))
    for name, durations in results.items():
        print_row(name, *(f"{seconds * 1e6:.1f}" for seconds in durations.values()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
