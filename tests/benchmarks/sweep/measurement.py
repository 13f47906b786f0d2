"""Checks and times one case in both runtimes."""

import sys
import time
from dataclasses import dataclass, field
from functools import partial

import onnxruntime

import tenonrt
from tenonrt_tools.commands.bench.workers import Runtime
from tenonrt_tools.value_comparison import compare_values
from tenonrt_tools.values import describe_type
from tests.benchmarks.sweep.cases import get_cases
from tests.benchmarks.sweep.invocation import create_run_function

_COMPILING_PROVIDER = "CPUExecutionProvider"
_WARM_UP_RUN_COUNT = 2
_SPIN_WAIT_SECONDS = 0.003


@dataclass(frozen=True)
class SweepConfig:
    thread_count: int = 2
    round_count: int = 2
    """0 disables timing."""
    round_seconds: float = 0.012


@dataclass
class Result:
    name: str
    size: str
    failure: str | None = None
    """An exception, a timeout, or a disagreement with onnxruntime."""
    fallbacks: list[str] = field(default_factory=list)
    """Each reason why the case does not run wholly in generated code on the fast path."""
    python_call_count: int | None = None
    """The calls of functions and built-ins in one run."""
    tenonrt_seconds: float | None = None
    onnxruntime_seconds: float | None = None
    speedup: float | None = None


def measure_case(name, size_name, config):
    result = Result(name, size_name)
    try:
        _fill_result(result, get_cases(size_name)[name], config)
    except Exception as error:
        result.failure = f"{type(error).__module__}.{type(error).__name__}: {error}"
    return result


def _fill_result(result, case, config):
    model, feeds = case.build_model()
    create_session = partial(_create_session, model.SerializeToString(), config.thread_count)

    def create_baseline():
        """onnxruntime's threads spin-wait for 0.1 s after a run, so its session must not outlive its use."""
        return create_run_function(onnxruntime, create_session(onnxruntime), case, feeds)

    session = create_session(tenonrt)
    run = create_run_function(tenonrt, session, case, feeds)
    run(feeds)
    actual = run(feeds)  # Only a later run takes the fast path.
    result.fallbacks = _list_fallbacks(session, feeds, case)
    result.python_call_count = _count_python_calls(run, feeds)
    result.failure = _describe_disagreement(case, actual, create_baseline()(feeds))
    if config.round_count:
        rounds = [
            (_time_round(create_baseline(), feeds, config), _time_round(run, feeds, config))
            for _ in range(config.round_count)
        ]
        result.onnxruntime_seconds, result.tenonrt_seconds = map(min, zip(*rounds))
        result.speedup = result.onnxruntime_seconds / result.tenonrt_seconds


def _create_session(model_bytes, thread_count, library):
    options = library.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return library.InferenceSession(model_bytes, options, providers=[_COMPILING_PROVIDER])


def _list_fallbacks(session, feeds, case):
    fallbacks = [
        f"{assignment.node} is on NumPy: {assignment.refusals.get(_COMPILING_PROVIDER, 'no reason is recorded')}"
        for assignment in session.get_assignments()
        if assignment.provider not in (None, _COMPILING_PROVIDER)
    ]
    if case.shared_buffers:  # A binding generates no fast path for `run`.
        session.run(None, feeds)
    if not any(fast_path and fast_path.run(feeds) is not None for fast_path in session._runner.fast_paths.values()):
        fallbacks.append("no fast path")
    return fallbacks


def _count_python_calls(run, feeds):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        run(feeds)
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def _describe_disagreement(case, actual, expected):
    for index, (actual_value, expected_value) in enumerate(zip(actual, expected, strict=True)):
        if case.is_random and describe_type(actual_value) == describe_type(expected_value):
            continue
        comparison = compare_values(str(index), actual_value, expected_value, case.tolerance)
        if not comparison["agrees"]:
            return f"output {index} differs from onnxruntime's: {comparison['detail']}"
    return None


def _time_round(run, feeds, config):
    time.sleep(_SPIN_WAIT_SECONDS)
    runtime = Runtime()
    runtime.run = run
    runtime.warm_up([feeds] * _WARM_UP_RUN_COUNT)
    return runtime.time_round(config.round_seconds)
