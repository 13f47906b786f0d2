"""Scores chunks on a Dask cluster. The model and the rows are sent over its connections, so no files are shared."""

from __future__ import annotations

import pickle
import threading
import uuid
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any

from distributed import Client, Future, KilledWorker, WorkerPlugin, get_worker
from distributed.client import ClosedClientError, FutureCancelledError

from tenonrt.errors import Fail, InvalidArgument
from tenonrt_tools.batch.chunks import Chunk
from tenonrt_tools.batch.scorer import Scorer, Scores

_PENDING_CHUNKS_PER_THREAD = 2
"""Enough to keep every worker thread busy. It also bounds the results that wait for one slow chunk."""


class _ScorerPlugin(WorkerPlugin):  # type: ignore[misc]
    """The scheduler sends it to every worker, including those that join later. A worker's threads share one session."""

    def __init__(self, scorer: Scorer) -> None:
        self._pickled_scorer = pickle.dumps(scorer, pickle.HIGHEST_PROTOCOL)

    def setup(self, worker: Any) -> None:
        self._lock = threading.Lock()
        self._scorer: Scorer | None = None

    def get_scorer(self) -> Scorer:
        """Unpickles in the first task, because compiling in `setup` would block the worker's event loop."""
        with self._lock:
            if self._scorer is None:
                self._scorer = pickle.loads(self._pickled_scorer)
                self._pickled_scorer = b""
            return self._scorer


def _score_on_worker(job_id: str, chunk: Chunk) -> Scores:
    plugin = get_worker().plugins[job_id]
    assert isinstance(plugin, _ScorerPlugin)
    return plugin.get_scorer().score_chunk(chunk)


def score_on_cluster(
    cluster: Any, scorer: Scorer, chunks: Iterable[Chunk]
) -> Generator[tuple[Chunk, Scores], None, None]:
    """`cluster` is a Dask client, a cluster or a scheduler's address. Results are yielded in the order of `chunks`."""
    try:
        if isinstance(cluster, Client):
            yield from _submit_chunks(cluster, scorer, chunks)
        else:
            with _create_client(cluster) as client:
                yield from _submit_chunks(client, scorer, chunks)
    except (OSError, FutureCancelledError, ClosedClientError) as error:
        raise Fail(f"The connection to the Dask scheduler failed: {error}") from None
    except ImportError as error:
        raise Fail(f"The scheduler and every worker need the same tenonrt[dask] as the client: {error}") from None


def _create_client(cluster: Any) -> Client:
    try:
        return Client(cluster, set_as_default=False)
    except ValueError as error:
        raise InvalidArgument(f"{cluster!r} is not a valid Dask scheduler address: {error}") from None


def _submit_chunks(client: Client, scorer: Scorer, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, Scores]]:
    """Each task contains its rows, so the scheduler can reassign it if a worker dies."""
    job_id = f"tenonrt-{uuid.uuid4().hex}"
    pending: deque[tuple[Chunk, Future[Scores]]] = deque()
    try:
        client.register_plugin(_ScorerPlugin(scorer), job_id)
        for chunk_index, chunk in enumerate(chunks):
            input_chunk = chunk.select_columns(scorer.feed_builder.columns)
            pending.append((chunk, client.submit(_score_on_worker, job_id, input_chunk, key=f"{job_id}-{chunk_index}")))
            while len(pending) > _PENDING_CHUNKS_PER_THREAD * _count_threads(client):
                yield _wait_for_scores(*pending.popleft())
        while pending:
            yield _wait_for_scores(*pending.popleft())
    finally:
        with suppress(Exception):  # A cleanup error must not mask the job's own error, or fail a completed job.
            client.cancel([future for _, future in pending])
            client.unregister_worker_plugin(job_id)


def _count_threads(client: Client) -> int:
    """Returns at least 1, even while the cluster has no worker."""
    return max(sum(client.nthreads().values()), 1)


def _wait_for_scores(chunk: Chunk, future: Future[Scores]) -> tuple[Chunk, Scores]:
    try:
        return chunk, future.result()
    except KilledWorker:
        raise Fail(
            f"{chunk.file}, rows {chunk.row_numbers[0]} to {chunk.row_numbers[-1]}: workers crashed repeatedly on "
            "these rows. If they ran out of memory, try a smaller --batch-size."
        ) from None
