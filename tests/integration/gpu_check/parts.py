"""The parts of the check. Each yields its rows, and a failure of one row never hides another."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tenonrt_testing import node_cases
from tests.integration.gpu_check import correctness, networks, report, timing
from tests.integration.gpu_check.report import Row
from tests.integration.gpu_check.timing import COMPILED, EAGER, PEER, TENONRT, Job
from tests.support.simulated_gpu import enable_simulation

_TEST_DIRECTORY = Path(__file__).parents[2] / "providers" / "cuda"
_SHARD_COUNT = 64
_CORE_COUNT = min(len(os.sched_getaffinity(0)), 12)
_SPAWN = multiprocessing.get_context("spawn")


class Settings(NamedTuple):
    model_directory: Path
    precision: str
    dry: bool


def _create_pool(worker_count, settings, **options):
    return ProcessPoolExecutor(worker_count, _SPAWN, enable_simulation if settings.dry else None, **options)


def check_node_cases(settings):
    node_cases()  # Generated once, for all workers.
    outcomes = {}
    with _create_pool(_CORE_COUNT, settings) as pool:
        shards = range(1 if settings.dry else _SHARD_COUNT)
        futures = [pool.submit(correctness.run_node_cases, shard, _SHARD_COUNT) for shard in shards]
    for shard, future in enumerate(futures):
        error = future.exception()
        if error:
            yield report.report_failure(f"node cases, shard {shard}", error)
        else:
            outcomes |= future.result()
    for name, outcome in outcomes.items():
        if outcome not in ("device", "host"):
            print(f"{name}: {outcome[:300]}", file=sys.stderr)
    yield report.evaluate_node_cases(outcomes)


def _run_pytest(title, settings, selection, launcher=()):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "on_any_gpu", "-n", str(_CORE_COUNT)]
    selection = "denormals" if settings.dry else selection
    command = [*launcher, sys.executable, "-m", "pytest", *options, "-k", selection, _TEST_DIRECTORY]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(process.stdout, file=sys.stderr)
    summary = [line.strip("= ") for line in process.stdout.splitlines() if " passed" in line or "SUMMARY" in line]
    return Row(title, "; ".join(summary) or f"exit status {process.returncode}", "no failure", process.returncode == 0)


def check_tests(settings):
    selection = "not test_operators and not test_models and not test_random_graphs"
    yield _run_pytest("kernels, graphs, streams, bad input and interchange", settings, selection)


def check_samples(settings):
    yield _run_pytest(
        "each operator's samples, and random graphs",
        settings,
        "test_every_sample or provider_conformance or test_random_graphs",
    )


def check_with_sanitizer(settings):
    """Only generated kernels are instrumented. API errors are ignored, as libraries probe with failing calls."""
    options = ["--error-exitcode", "1", "--report-api-errors", "no", "--kernel-name", "kns=tenonrt_"]
    for tool in ("memcheck", "racecheck"):
        launcher = () if settings.dry else ("compute-sanitizer", "--tool", tool, *options)
        yield _run_pytest(f"generated kernels under {tool}", settings, "kernels or test_decoder", launcher)


def check_models(settings):
    cases = [(name, precision) for name in networks.TORCH_NETWORKS for precision in ("float32", "float16")]
    cases += [(networks.LLAMA, precision) for precision in ("float32", "float16", networks.INT4)]
    with _create_pool(min(_CORE_COUNT, len(cases)), settings) as pool:
        futures = [
            pool.submit(correctness.measure_error, *case, settings.model_directory, settings.dry) for case in cases
        ]
    for (name, precision), future in zip(cases, futures):
        title = f"{name} in {precision}"
        error = future.exception()
        yield report.report_failure(title, error) if error else report.evaluate_error(title, precision, future.result())


def check_speed(settings):
    with _create_pool(1, settings) as pool:
        has_peer = pool.submit(timing.has_peer).result()
    runtimes = [TENONRT, EAGER, COMPILED, PEER] if has_peer else [TENONRT, EAGER, COMPILED]
    batch_sizes = [1] if settings.dry else [1, 32]
    models = (networks.BERT, networks.RESNET)
    jobs = [Job(name, model, settings.precision, size) for model in models for size in batch_sizes for name in runtimes]
    jobs += [Job(runtime, networks.LLAMA_1B, "float16", 1) for runtime in (TENONRT, COMPILED)]
    jobs.append(Job(TENONRT, networks.LLAMA_1B, networks.INT4, 1))
    with _SPAWN.Manager() as manager, _create_pool(len(jobs), settings) as pool:
        shared = settings.model_directory, settings.dry, manager.Barrier(len(jobs)), manager.Lock()
        futures = {job: pool.submit(timing.measure, job, *shared) for job in jobs}
        errors = {job: future.exception() for job, future in futures.items()}
    for job, error in errors.items():
        if error:
            yield report.report_failure(f"{job.runtime} on {job.model} in {job.precision}", error)
    yield from report.evaluate_measurements({job: futures[job].result() for job in jobs if not errors[job]})


PARTS = {
    "nodes": check_node_cases,
    "tests": check_tests,
    "samples": check_samples,
    "sanitizer": check_with_sanitizer,
    "models": check_models,
    "speed": check_speed,
}
