"""What a test asks of the process that a package runs in."""

import sys

from tests.benchmarks.packages import ONNXRUNTIME, TENONRT


def list_loaded_runtimes(_):
    marks = {TENONRT: "tenonrt", ONNXRUNTIME: "onnxruntime.capi.onnxruntime_validation"}
    return [runtime for runtime, module in marks.items() if module in sys.modules]


def disable_peer_optimizations(_):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.SessionOptions = lambda: options
