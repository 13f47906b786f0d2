"""A round is a few cases that share a model. The seed and the round index determine it."""

import random
import signal
import warnings

import onnx

from tests.integration.fuzz.differential import fuzz_feeds, fuzz_model
from tests.integration.fuzz.files import fuzz_external_data, fuzz_onnx_file, fuzz_ort_file
from tests.integration.fuzz.outcomes import STOPPED, Finding
from tests.integration.fuzz.settings import fuzz_options

ROUNDS = {fuzz_model: 200, fuzz_feeds: 12, fuzz_onnx_file: 10, fuzz_ort_file: 8, fuzz_external_data: 3, fuzz_options: 3}
TIMEOUT_SECONDS = 4
"""The seconds of CPU time after which a case is interrupted, as by Ctrl-C. One that goes on as long again is killed."""


def run_round(seed, round_index, directory, record_case=lambda item: None):
    """Yields the type and outcome of each case, and stops at a finding."""
    rng = random.Random(f"{seed}/{round_index}")
    operators = set()
    [round_function] = rng.choices(list(ROUNDS), list(ROUNDS.values()))

    def record_and_restart_timer(item):
        if isinstance(item, onnx.ModelProto):
            operators.update(node.op_type for node in item.graph.node)
        record_case(item)

    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        _set_cpu_timer(TIMEOUT_SECONDS)
        for case in round_function(rng, directory, record_and_restart_timer):
            yield case
            _set_cpu_timer(TIMEOUT_SECONDS)
    except KeyboardInterrupt as interrupt:
        if "Loop" not in operators:  # No other model may run without a time limit.
            raise Finding(f"{sorted(operators)}: it ran for over {TIMEOUT_SECONDS} s") from interrupt
        yield "model", STOPPED
    except Finding as finding:
        raise Finding(f"{sorted(operators)}: {finding}") from finding
    finally:
        _set_cpu_timer(0)


def _set_cpu_timer(seconds):
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds)
