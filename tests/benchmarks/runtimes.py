"""Loads and runs each measured runtime. This module imports no library, so that a worker holds only its runtime."""

import importlib
import os
import re
import statistics
from functools import partial
from pathlib import Path

from tenonrt_tools.commands.bench import workers
from tenonrt_tools.commands.bench.workers import time_call

TENONRT = "tenonrt"
ONNXRUNTIME = "onnxruntime"
OPENVINO = "openvino"
# tenonrt imports some dependencies lazily. Listing them here counts their cost as import time, not as load time.
# onnx_ir is not listed, since a plain import of it adds sympy and 30 MiB, which tenonrt avoids.
RUNTIME_MODULES = {
    TENONRT: ["tenonrt", "onnx", "llvmlite.binding"],
    ONNXRUNTIME: ["onnxruntime"],
    OPENVINO: ["openvino"],
}


def read_peak_mib():
    """Returns this process's peak resident memory. getrusage would report the parent's peak, which survives exec."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class Runtime(workers.Runtime):
    def import_runtime(self, name, cache_directory):
        """Returns the import time in seconds."""
        os.environ.update(ORT_DISABLE_TELEMETRY="1", TENONRT_CACHE_DIR=str(cache_directory))
        self.name = name
        return sum(time_call(importlib.import_module, module) for module in RUNTIME_MODULES[name])

    def load_model(self, path, thread_count, config_entries=(), use_bfloat16=False):
        """Returns the load time in seconds."""
        if self.name == OPENVINO:
            return time_call(self._compile_with_openvino, str(path), thread_count, "bf16" if use_bfloat16 else "f32")
        return time_call(self._create_session, str(path), thread_count, config_entries, use_bfloat16)

    def _create_session(self, path, thread_count, config_entries, use_bfloat16):
        library = importlib.import_module(self.name)
        options = library.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 3  # Otherwise onnxruntime's warning about a converter's incorrect shape is timed.
        for key, value in config_entries:
            options.add_session_config_entry(key, value)
        providers = [("CPUExecutionProvider", {"product_precision": "bfloat16"})] if use_bfloat16 else None
        session = library.InferenceSession(path, options, providers)
        self.run = lambda feeds: session.run(None, feeds)

    def _compile_with_openvino(self, path, thread_count, precision):
        import openvino

        # By default, OpenVINO computes in bfloat16 on a processor that supports it.
        config = {
            "INFERENCE_NUM_THREADS": thread_count,
            "INFERENCE_PRECISION_HINT": precision,
            "PERFORMANCE_HINT": "LATENCY",
        }
        self.run = openvino.Core().compile_model(path, "CPU", config)

    def compute_outputs(self, feed_sets):
        runs = super().compute_outputs(feed_sets)
        return [list(run.values()) if self.name == OPENVINO else run for run in runs]

    def measure_first_run_cost(self, feed_sets):
        """Returns the mean ratio of a first run's time to a repeated run's. Each of `feed_sets` has a new shape."""
        ratios = []
        for feeds in feed_sets:
            first_seconds, *repeat_seconds = [time_call(self.run, feeds) for _ in range(4)]
            ratios.append(first_seconds / statistics.median(repeat_seconds))
        return statistics.mean(ratios)

    def read_peak_mib(self):
        return read_peak_mib()


spawn_worker = partial(workers.spawn_worker, Runtime)
