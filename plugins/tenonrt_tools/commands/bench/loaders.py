"""Loads a model in a worker process. Each loader imports its own runtime, so that a worker holds only that one.

A loader returns the seconds that session creation took, and the session's providers.
"""

import importlib.util
import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tenonrt_tools.commands.bench.workers import Runtime
from tenonrt_tools.config import SessionConfig

_FATAL_LOG_SEVERITY = 4


def load_tenonrt(runtime: Runtime, path: Path, config: SessionConfig) -> tuple[float, list[str]]:
    from tenonrt_tools.sessions import create_session

    start = time.perf_counter()
    session = create_session(path, config)
    runtime.run = partial(session.run, None)
    return time.perf_counter() - start, session.get_providers()


def has_onnxruntime() -> bool:
    """Returns False for the compatibility shim in tenonrt_compat."""
    spec = importlib.util.find_spec("onnxruntime")
    return spec is not None and "tenonrt_compat" not in Path(spec.origin or "").parts


def load_onnxruntime(
    runtime: Runtime, path: Path, thread_count: int, level: int, providers: Sequence[str], libraries: Sequence[str]
) -> tuple[float, list[str]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel(level)
    options.log_severity_level = _FATAL_LOG_SEVERITY  # Errors are raised too, and logging warnings would be timed.
    for library in libraries:
        options.register_custom_ops_library(library)
    available_providers = [name for name in providers if name in onnxruntime.get_available_providers()]
    start = time.perf_counter()
    session = onnxruntime.InferenceSession(path, options, available_providers or ["CPUExecutionProvider"])
    runtime.run = partial(session.run, None)
    return time.perf_counter() - start, session.get_providers()
