"""Start-up in a new process: with an empty cache, with a warm one, and in onnxruntime.

python -m tests.benchmarks.startup [CASE or SUITE ...] [--repeats 5] [--threads 0] [--processes 8] [--json FILE]

A case may also be one of the generation benchmark, such as smollm2, whose first answer is a short prefill. With
--processes, it measures only the summed proportional set size (PSS) of that many live processes on one model.

Python's bytecode is cached, as it is for an installed package, and the model is in the page cache.
"""

import argparse
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from tests.benchmarks.cases import CASES, expand_suites
from tests.benchmarks.generation import cases as generation_cases
from tests.benchmarks.models import get_model_path

_PROMPT_LENGTH = 16
_SCRIPT = """
import pickle, sys, time
import numpy
module_name, model_path, feeds_path, thread_count = sys.argv[1:]
import_start = time.monotonic()
runtime = __import__(module_name)
load_start = time.monotonic()
options = runtime.SessionOptions()
options.intra_op_num_threads = int(thread_count)
session = runtime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
load_end = time.monotonic()
with open(feeds_path, "rb") as stream:
    session.run(None, pickle.load(stream))
answer_time = time.monotonic()
with open("/proc/self/status") as stream:
    peak_kib = next(line.split()[1] for line in stream if line.startswith("VmHWM"))
print(answer_time, load_start - import_start, load_end - load_start, peak_kib, int("onnx" in sys.modules), flush=True)
sys.stdin.read()
"""


class Startup(NamedTuple):
    answer_seconds: float
    """From before the process starts until its first run has returned."""
    import_seconds: float
    """After NumPy's import."""
    session_seconds: float
    peak_mib: float
    imports_onnx: bool
    """For tenonrt, it is true unless the plan cache has served the load and the run."""


def build_environment(cache_directory):
    environment = os.environ | {"TENONRT_CACHE_DIR": str(cache_directory), "ORT_DISABLE_TELEMETRY": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return environment


def build_command(arguments):
    return [sys.executable, "-c", _SCRIPT, *map(str, arguments)]


def measure_process(arguments, cache_directory):
    environment = build_environment(cache_directory)
    start_time = time.monotonic()
    output = subprocess.check_output(build_command(arguments), env=environment, stdin=subprocess.DEVNULL)
    answer_time, import_seconds, session_seconds, peak_kib, imports_onnx = map(float, output.split())
    return Startup(answer_time - start_time, import_seconds, session_seconds, peak_kib / 1024, bool(imports_onnx))


def measure_total_pss(arguments, cache_directory, process_count):
    """In MiB. The processes start one at a time, and each lives until its stdin is closed."""
    environment = build_environment(cache_directory)
    with ExitStack() as stack:
        process_ids = []
        for _ in range(process_count):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(build_command(arguments), env=environment, **pipes))
            if not process.stdout.readline():
                raise subprocess.CalledProcessError(process.wait(), arguments)
            process_ids.append(process.pid)
        return sum(map(read_pss_kib, process_ids)) / 1024


def read_pss_kib(process_id):
    lines = Path(f"/proc/{process_id}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


def generate_prefill_feeds(model_path, head_size):
    token_ids = np.arange(_PROMPT_LENGTH)[None]
    feeds = {"input_ids": token_ids, "attention_mask": np.ones_like(token_ids), "position_ids": token_ids}
    inputs = onnx.load(model_path, load_external_data=False).graph.input
    for value in inputs:
        if value.name.startswith("past_key_values."):
            tensor_type = value.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
            feeds[value.name] = np.zeros((1, tensor_type.shape.dim[1].dim_value, 0, head_size), dtype)
    return {value.name: feeds[value.name] for value in inputs}


def prepare_case(name, directory):
    """Returns the paths of the model and of its pickled feeds."""
    if name in CASES:
        model_path = get_model_path(CASES[name].model)
        feeds = CASES[name].generate_feeds(np.random.default_rng(0))
    else:
        case = generation_cases.CASES[name]
        model_path = generation_cases.get_model_path(case.model)
        feeds = generate_prefill_feeds(model_path, case.head_size)
    feeds_path = Path(directory, "feeds.pickle")
    feeds_path.write_bytes(pickle.dumps(feeds))
    return model_path, feeds_path


def measure_case(name, repeat_count, thread_count):
    """Returns the medians of interleaved rounds. The empty cache is measured once."""
    with tempfile.TemporaryDirectory() as directory:
        paths = prepare_case(name, directory)

        def measure(module_name):
            return measure_process([module_name, *paths, thread_count], Path(directory, "cache"))

        measure("onnxruntime")  # Fills the page cache.
        empty = measure("tenonrt")
        rounds = [(measure("tenonrt"), measure("onnxruntime")) for _ in range(repeat_count)]
    warm, baseline = (Startup(*map(statistics.median_low, zip(*samples))) for samples in zip(*rounds))
    return {"empty": empty, "warm": warm, "onnxruntime": baseline}


def measure_shared_memory(name, process_count, thread_count):
    """Returns each runtime's total PSS, of one process and of `process_count`. tenonrt's cache is warm."""
    with tempfile.TemporaryDirectory() as directory:
        arguments = [*prepare_case(name, directory), thread_count]
        cache_directory = Path(directory, "cache")
        measure_process(["tenonrt", *arguments], cache_directory)
        return {
            module_name: [
                measure_total_pss([module_name, *arguments], cache_directory, count) for count in (1, process_count)
            ]
            for module_name in ("tenonrt", "onnxruntime")
        }


def report_shared_memory(names, process_count, thread_count):
    print(f"Each cell is the total PSS in MiB, of 1 process / of {process_count}.\n")
    print("| case | tenonrt | onnxruntime |")
    print("| --- " * 3 + "|")
    results = {}
    for name in names:
        results[name] = measure_shared_memory(name, process_count, thread_count)
        cells = [" / ".join(f"{total:.0f}" for total in totals) for totals in results[name].values()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return results


def format_row(name, results):
    cells = [
        " / ".join(format(getattr(startup, field), spec) for startup in results.values())
        for field, spec in (("answer_seconds", ".2f"), ("session_seconds", ".3f"), ("peak_mib", ".0f"))
    ]
    cache_result = "miss" if results["warm"].imports_onnx else "hit"
    return f"| {name} | {' | '.join(cells)} | {compute_speedup(results):.2f}× | {cache_result} |"


def compute_speedup(results):
    return results["onnxruntime"].answer_seconds / results["warm"].answer_seconds


def report_startup(names, repeat_count, thread_count):
    print("Each cell is for an empty cache / a warm cache / onnxruntime.\n")
    print("| case | first answer, s | session, s | peak, MiB | warm speedup | plan cache |")
    print("| --- " * 6 + "|")
    results = {}
    for name in names:
        results[name] = measure_case(name, repeat_count, thread_count)
        print(format_row(name, results[name]), flush=True)
    print(f"\nGeometric mean of the speedups: {statistics.geometric_mean(map(compute_speedup, results.values())):.2f}×")
    import_seconds = statistics.median(result["warm"].import_seconds for result in results.values())
    print(f"import tenonrt: {import_seconds:.3f} s after NumPy")
    return {name: {key: value._asdict() for key, value in result.items()} for name, result in results.items()}


def select_cases(names):
    """Start-up depends on the model, so its first case stands for it."""
    names_by_model = {}
    for name in names:
        if name in generation_cases.CASES:
            names_by_model.setdefault(generation_cases.CASES[name].model, name)
        else:
            for case_name in expand_suites([name]):
                names_by_model.setdefault(CASES[case_name].model, case_name)
    return list(names_by_model.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["main"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    names = select_cases(arguments.cases)
    if arguments.processes:
        report = report_shared_memory(names, arguments.processes, arguments.threads)
    else:
        report = report_startup(names, arguments.repeats, arguments.threads)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
