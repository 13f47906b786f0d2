"""Times `tenonrt batch` at N and 10 N rows, with its peak memory: `python -m tests.benchmarks.batch [N]`."""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import tenonrt
from tenonrt_tools.batch import score
from tests.benchmarks.markdown import print_header, print_row
from tests.benchmarks.models import get_model_path
from tests.benchmarks.runtimes import read_peak_mib

FORMATS = ("parquet", "csv", "npy")
COLUMN_COUNT = 30
BATCH_SIZE = 4096
"""The batch size that a job chooses for this model."""


class JobMetrics(NamedTuple):
    seconds: float
    peak_mib: float = 0
    """The peak since the process started, which includes earlier jobs."""
    worker_peak_mib: float = 0
    """The maximum over the Dask workers."""


def write_rows(path, row_count):
    x = np.random.default_rng(0).standard_normal((row_count, COLUMN_COUNT), np.float32)
    if path.suffix == ".npy":
        np.save(path, x)
        return
    table = pa.table({f"X_{index}": column for index, column in enumerate(x.T)} | {"id": np.arange(row_count)})
    if path.suffix == ".csv":
        pa.csv.write_csv(table, path)
    else:
        pq.write_table(table, path, use_dictionary=False)


def measure_jobs(model, sources, use_dask):
    """Scores each of `sources` in order, and returns a `JobMetrics` for each."""
    session = tenonrt.InferenceSession(model)
    client = None
    metrics = []
    with ExitStack() as stack:
        if use_dask:
            from distributed import Client, LocalCluster

            cluster = LocalCluster(host="127.0.0.1", dashboard_address=None, n_workers=2, threads_per_worker=1)
            client = stack.enter_context(Client(stack.enter_context(cluster)))
        for source in sources:
            start = time.perf_counter()
            score(session, source, source.with_stem("scores"), cluster=client, progress=False)
            seconds = time.perf_counter() - start
            peak_mib = read_peak_mib()
            worker_peak_mib = max(client.run(read_peak_mib).values()) if client else 0
            metrics.append(JobMetrics(seconds, peak_mib, worker_peak_mib))
    return metrics


def measure_in_subprocess(model, sources, use_dask):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(measure_jobs, model, sources, use_dask).result()


def measure_session_only(model, source):
    """Times the runs alone, with the rows already in memory."""
    session = tenonrt.InferenceSession(model)
    x = np.load(source)
    session.run(None, {"X": x[:BATCH_SIZE]})
    start = time.perf_counter()
    for offset in range(0, len(x), BATCH_SIZE):
        session.run(None, {"X": x[offset : offset + BATCH_SIZE]})
    return JobMetrics(time.perf_counter() - start)


def format_peaks(*peaks):
    return ", ".join(f"{peak:.0f}" for peak in peaks if peak)


def print_metrics(format_name, location, small, large, large_row_count):
    print_row(
        format_name,
        location,
        f"{small.seconds:.2f}, {large.seconds:.2f}",
        f"{large_row_count / large.seconds:,.0f}",
        format_peaks(small.peak_mib, large.peak_mib),
        format_peaks(small.worker_peak_mib, large.worker_peak_mib),
    )


def main(row_count=100_000):
    model = get_model_path("mlp")
    large_row_count = 10 * row_count
    print(f"mlp, on {COLUMN_COUNT} columns. Pairs are for {row_count:,} and {large_row_count:,} rows.\n")
    print_header("format", "where", "seconds", "rows per second", "peak MiB", "a worker's peak MiB")
    for suffix in FORMATS:
        with tempfile.TemporaryDirectory() as directory:
            sources = [Path(directory, f"{name}.{suffix}") for name in ("warm_up", "small", "large")]
            for source, source_row_count in zip(sources, (row_count, row_count, large_row_count)):
                write_rows(source, source_row_count)
            for location, use_dask in (("in the process", False), ("Dask, 2 workers", True)):
                _, small, large = measure_in_subprocess(model, sources, use_dask)
                print_metrics(suffix, location, small, large, large_row_count)
            if suffix == "npy":
                small, large = (measure_session_only(model, source) for source in sources[1:])
                print_metrics("arrays", "`session.run`", small, large, large_row_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
