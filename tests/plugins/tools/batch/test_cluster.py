import gc
import itertools
import os
import signal
from pathlib import Path

import dask
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster
from typer.testing import CliRunner

from tenonrt import Fail, InferenceSession, InvalidArgument
from tenonrt_tools.batch import sinks
from tenonrt_tools.cli import app
from tests.plugins.tools.batch.small_jobs import (
    EMBEDDING_GRAPH,
    WEIGHTED_SUM_GRAPH,
    build_digit_table,
    score_columns,
    serialize_model,
)


@pytest.fixture(scope="module")
def client():
    """The workers start before a test changes directory, so they cannot resolve the test's relative paths."""
    # With a short timeout, a worker that restarts slowly is removed permanently.
    config = {"distributed.deploy.lost-worker-timeout": "10m"}
    with (
        dask.config.set(config),
        LocalCluster(host="127.0.0.1", dashboard_address=None, n_workers=2, threads_per_worker=2) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def chunk_hooks(monkeypatch, small_chunks):
    """Maps a chunk's index to a function that is called just before that chunk is written."""
    hooks = {}
    write_chunk = sinks.ParquetSink.write_chunk
    chunk_indices = itertools.count()

    def call_hook_and_write(*arguments):
        hooks.pop(next(chunk_indices), lambda: None)()
        write_chunk(*arguments)

    monkeypatch.setattr(sinks.ParquetSink, "write_chunk", call_hook_and_write)
    yield hooks
    assert not hooks


def count_worker_sessions(client):
    def count_sessions():
        gc.collect()
        return sum(type(instance) is InferenceSession for instance in gc.get_objects())

    return list(client.run(count_sessions).values())


def test_each_worker_has_one_session_for_the_duration_of_the_job(client, chunk_hooks):
    observations = []
    chunk_hooks[20] = lambda: observations.append((count_worker_sessions(client), len(client.futures)))
    result = score_columns(WEIGHTED_SUM_GRAPH, build_digit_table(12_000), keep="id", cluster=client)
    assert result["y"] == result["id"] == list(range(12_000))
    assert observations == [([1, 1], 8)]
    assert count_worker_sessions(client) == [0, 0]


def test_a_worker_reports_the_location_of_an_invalid_row(client, small_chunks):
    with pytest.raises(InvalidArgument, match=r"^rows\.parquet, row 2001, column 'tokens': the value is missing"):
        score_columns(EMBEDDING_GRAPH, {"tokens": [[1], [2, 3]] * 1000 + [[None]]}, cluster=client.cluster)
    assert not Path("scores.parquet").exists()
    assert not any("tenonrt" in name for name in client.cluster.scheduler.worker_plugins)


def test_the_command_takes_an_address(client):
    Path("model.onnx").write_bytes(serialize_model(WEIGHTED_SUM_GRAPH))
    pq.write_table(pa.table({"X": [[1, 2, 3]]}), "rows.parquet")
    arguments = ["batch", "model.onnx", "rows.parquet", "scores.csv", "--cluster", client.scheduler.address]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert Path("scores.csv").read_text() == '"y"\n321\n'


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Port 8787")
def test_a_lost_scheduler_connection_fails_the_job(chunk_hooks):
    cluster_options = {"protocol": "tcp", "processes": False, "n_workers": 1, "threads_per_worker": 1}
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "3s"}),
        LocalCluster(host="127.0.0.1", dashboard_address=None, **cluster_options) as cluster,
        pytest.raises(Fail, match="connection to the Dask scheduler failed"),
    ):
        chunk_hooks[3] = cluster.close
        score_columns(WEIGHTED_SUM_GRAPH, build_digit_table(12_000), keep="id", cluster=cluster.scheduler_address)
    assert [path.name for path in Path().iterdir()] == ["rows.parquet"]


@pytest.mark.parametrize("kill_count", [1, pytest.param(2, marks=pytest.mark.full)])
def test_every_row_appears_once_when_workers_are_killed_midway(client, chunk_hooks, kill_count):
    client.wait_for_workers(2, timeout=60)
    killed_pids = list(client.run(os.getpid).values())[:kill_count]
    chunk_hooks[10] = lambda: [os.kill(pid, signal.SIGKILL) for pid in killed_pids]
    result = score_columns(WEIGHTED_SUM_GRAPH, build_digit_table(12_000), keep="id", cluster=client)
    assert result["y"] == result["id"] == list(range(12_000))
    client.wait_for_workers(2, timeout=60)
    assert not set(killed_pids) & set(client.run(os.getpid).values())


@pytest.mark.full
def test_rows_that_crash_workers_fail_the_job(client, monkeypatch):
    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    monkeypatch.setattr("tenonrt_tools.batch.cluster._score_on_worker", lambda job, chunk: os._exit(1))
    with pytest.raises(Fail, match=r"rows\.parquet, rows 1 to 5: workers crashed repeatedly"):
        score_columns(WEIGHTED_SUM_GRAPH, build_digit_table(5), keep="id", cluster=client)
    client.wait_for_workers(2, timeout=60)
