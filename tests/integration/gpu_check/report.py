"""Turns measurements into rows of the report, each of which passes or fails."""

from collections import Counter
from typing import NamedTuple

from tests.integration.gpu_check.networks import INT4
from tests.integration.gpu_check.timing import COMPILED, EAGER, PEER, TENONRT

_ERROR_LIMITS = {"float32": 1e-4, "float16": 3e-2, INT4: 3e-2}
_BATCH_1_SPEEDUPS = {EAGER: 3.0, COMPILED: 1.3, PEER: 1.0}


class Row(NamedTuple):
    check: str
    actual: str
    expected: str
    passed: bool

    def __str__(self):
        return f"| {self.check} | {self.actual} | {self.expected} | {'yes' if self.passed else 'NO'} |"


def report_failure(title, error):
    return Row(title, f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", "no error", False)


def evaluate_node_cases(outcomes):
    counts = Counter(outcomes.values())
    passed_count = counts["device"] + counts["host"]
    actual = f"{passed_count} of {len(outcomes)} pass; {counts['device'] / len(outcomes):.1%} stay on the device"
    return Row("node cases", actual, "99% pass", passed_count >= 0.99 * len(outcomes))


def evaluate_error(title, precision, error):
    limit = _ERROR_LIMITS[precision]
    return Row(f"{title}, against the CPU", f"error {error:.1e}", f"{limit:.0e}", error <= limit)


def evaluate_measurements(measurements):
    """Compares each of our jobs with the other runtimes' on the same workload, and 4 bits with our own float16."""
    rows = []
    for job, measurement in measurements.items():
        if job.runtime != TENONRT:
            continue
        title = f"{job.model} in {job.precision} at batch {job.batch_size}"
        baseline = measurements.get(job._replace(precision="float16"))
        if job.precision == INT4 and baseline:
            rows.append(_evaluate_speed(f"{title}, speed over float16", measurement, baseline, 1.5))
            rows.append(_evaluate_memory(title, measurement, baseline.device_bytes // 2))
        peers = {name: measurements.get(job._replace(runtime=name)) for name in _BATCH_1_SPEEDUPS}
        for runtime in filter(peers.get, peers):
            required = _BATCH_1_SPEEDUPS[runtime] if job.batch_size == 1 else 1.0
            rows.append(_evaluate_speed(f"{title}, speed over {runtime}", measurement, peers[runtime], required))
        torch_bytes = [peers[runtime].device_bytes for runtime in (EAGER, COMPILED) if peers[runtime]]
        if torch_bytes:
            rows.append(_evaluate_memory(title, measurement, min(torch_bytes)))
    return rows


def _evaluate_speed(title, measurement, baseline, required_speedup):
    speedup = baseline.seconds / measurement.seconds
    actual = f"{speedup:.2f}×: {measurement.seconds * 1e3:.3f} ms to {baseline.seconds * 1e3:.3f} ms"
    return Row(title, actual, f"{required_speedup}×", speedup >= required_speedup)


def _evaluate_memory(title, measurement, limit_bytes):
    actual = f"{measurement.device_bytes >> 20} MiB"
    return Row(f"{title}, device memory", actual, f"{limit_bytes >> 20} MiB", measurement.device_bytes <= limit_bytes)
