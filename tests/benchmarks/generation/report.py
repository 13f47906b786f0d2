"""Prints a case's figures."""

from rich.markup import escape
from rich.table import Table

from tests.benchmarks.generation.measurement import RUNTIMES
from tests.benchmarks.runtimes import ONNXRUNTIME, TENONRT


def compute_speedup(result, label, rate_name):
    """tenonrt's rate over onnxruntime's in its fastest mode with the same batch size. None if either has none."""
    batch = label.partition(",")[2]
    peers = [metrics[ONNXRUNTIME] for other, metrics in result.modes.items() if other.partition(",")[2] == batch]
    peer_rates = [rate for peer in peers if (rate := getattr(peer, rate_name))]
    tested = result.modes[label][TENONRT]
    rate = getattr(tested, rate_name)
    return rate / max(peer_rates) if rate and peer_rates and not tested.failure else None


def compute_step_cost(result, label):
    """The time of tenonrt's step for a batch, over that for one sequence in the same cache mode. None without both.

    It would be the batch size if each sequence read the weights again.
    """
    cache, _, batch_size = label.partition(", batch ")
    if not batch_size or cache not in result.modes:
        return None
    single_rate = result.modes[cache][TENONRT].decode_rate
    batch_rate = result.modes[label][TENONRT].decode_rate
    return single_rate * int(batch_size) / batch_rate if single_rate and batch_rate else None


def print_case(name, result, console):
    table = Table(
        "mode", "prefill", "×", "decode", "×", "Python", "step cost", "peak MiB", "logit distance", title=name
    )
    table.caption = (
        "tenonrt / onnxruntime, in tokens per second. × is over onnxruntime's fastest mode. Python is the share of "
        "tenonrt's decode step outside its kernels, and a batch's step cost is over that of one sequence."
    )
    failures = []
    for label, metrics in result.modes.items():

        def format_pair(field, spec, metrics=metrics):
            return " / ".join(_format_number(getattr(metrics[runtime], field), spec) for runtime in RUNTIMES)

        cells = [label]
        for rate_name in ("prefill_rate", "decode_rate"):
            cells += [format_pair(rate_name, ".1f"), _format_number(compute_speedup(result, label, rate_name), ".2f")]
        cells.append(_format_number(metrics[TENONRT].python_share, ".1%"))
        cells.append(_format_number(compute_step_cost(result, label), ".2f"))
        table.add_row(*cells, format_pair("peak_mib", ".0f"), format_pair("distance", ".2e"))
        failures += [f"{runtime}, {label}: {entry.failure}" for runtime, entry in metrics.items() if entry.failure]
    console.print(table)
    for failure in failures:
        console.print(escape(failure))


def _format_number(value, spec):
    return "-" if value is None else format(value, spec)
