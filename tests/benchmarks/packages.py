"""Times real packages on onnxruntime and, through tenonrt_compat, on tenonrt. Each keeps its own thread settings.

Run it in the environment of `make test-packages`: `python -m tests.benchmarks.packages [CASE ...]`.
"""

import argparse
import os
import statistics
import tempfile
import time

from tests.benchmarks.markdown import print_header, print_row
from tests.benchmarks.package_cases import CASES, build_missing_assets
from tests.benchmarks.runtimes import ONNXRUNTIME, TENONRT, spawn_worker


def start_case(worker, runtime_name, case_name, cache_directory):
    """Returns the seconds from before the package's import to its first outputs, and those outputs."""
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", TENONRT_CACHE_DIR=cache_directory)
    start = time.perf_counter()
    if runtime_name == TENONRT:
        import tenonrt_compat

        tenonrt_compat.install()
    worker.run_workload = CASES[case_name]()
    outputs = worker.run_workload()
    return time.perf_counter() - start, outputs


def repeat_case(worker):
    """Returns the seconds of one more run of the workload, and its outputs."""
    start = time.perf_counter()
    outputs = worker.run_workload()
    return time.perf_counter() - start, outputs


def time_round(call_worker, round_seconds=0.15):
    time.sleep(0.05)  # onnxruntime's threads spin-wait after a run.
    durations = []
    while sum(durations) < round_seconds:
        seconds, _ = call_worker(repeat_case)
        durations.append(seconds)
    return statistics.median(durations)


def measure_and_print(case_name, round_count, cache_directory):
    with spawn_worker() as call_tenonrt:
        cold_start_seconds, _ = call_tenonrt(start_case, TENONRT, case_name, cache_directory)
    with spawn_worker() as call_tenonrt, spawn_worker() as call_baseline:
        warm_start_seconds, _ = call_tenonrt(start_case, TENONRT, case_name, cache_directory)
        baseline_start_seconds, _ = call_baseline(start_case, ONNXRUNTIME, case_name, cache_directory)
        rounds = [(time_round(call_tenonrt), time_round(call_baseline)) for _ in range(round_count)]
    run_seconds, baseline_run_seconds = map(statistics.median, zip(*rounds))
    print_row(
        case_name,
        f"{cold_start_seconds:.1f}, {warm_start_seconds:.1f}",
        f"{baseline_start_seconds:.1f}",
        f"{run_seconds * 1e3:.4g}",
        f"{baseline_run_seconds * 1e3:.4g}",
        f"{baseline_run_seconds / run_seconds:.2f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=[[], *CASES], metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with spawn_worker() as call_worker:
        call_worker(build_missing_assets)
    headings = ["package", "first output, s: empty, warm cache", ONNXRUNTIME, "steady, ms", ONNXRUNTIME, "ratio"]
    print_header(*headings, numeric_alignment="---:")
    for case_name in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as cache_directory:
            measure_and_print(case_name, arguments.rounds, cache_directory)


if __name__ == "__main__":
    main()
