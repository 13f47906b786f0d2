"""Runs the model on a chunk. This is the only step that a cluster's workers execute."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tenonrt import InferenceSession, NodeArg
from tenonrt.errors import Error, InvalidArgument
from tenonrt_tools.batch.chunks import Chunk
from tenonrt_tools.batch.constant_inputs import ConstantInputs
from tenonrt_tools.batch.feed_builder import FeedBuilder, Feeds, group_rows_by_shape
from tenonrt_tools.batch.list_columns import to_column


class Scores(NamedTuple):
    table: pa.Table
    missing_counts: Counter[str]


@dataclass(frozen=True)
class Scorer:
    session: InferenceSession
    feed_builder: FeedBuilder
    constant_inputs: ConstantInputs
    outputs: Sequence[NodeArg]
    batch_size: int
    is_batch_size_static: bool
    """The model accepts only `batch_size` rows, so a partial batch is padded with copies of its last row."""

    def score_chunk(self, chunk: Chunk) -> Scores:
        chunk = chunk.select_columns(self.feed_builder.columns)
        index_groups = group_rows_by_shape(chunk)
        is_single_group = len(index_groups) == 1
        tables = []
        missing_counts = Counter[str]()
        for row_indices in index_groups:
            group = chunk if is_single_group else chunk[row_indices]
            feeds, group_missing_counts = self.feed_builder.build_feeds(group)
            missing_counts += group_missing_counts
            tables += [self._score_batch(group, feeds, start) for start in range(0, len(group), self.batch_size)]
        table = pa.concat_tables(tables)
        if not is_single_group:
            table = table.take(np.argsort(np.concatenate(index_groups)))  # Restores the order of `chunk`.
        return Scores(table, missing_counts)

    def _score_batch(self, group: Chunk, feeds: Feeds, start: int) -> pa.Table:
        row_count = min(self.batch_size, len(group) - start)
        try:
            results = self._run_batch(feeds, start, row_count)
        except Error as error:
            raise self._annotate_error(error, group, feeds, start, row_count) from None
        columns: list[tuple[str, pa.Array]] = []
        for arg, result in zip(self.outputs, results):
            _validate_row_count(arg, result, self.batch_size if self.is_batch_size_static else row_count)
            columns += _to_named_columns(arg, result[:row_count])
        return pa.table([column for _, column in columns], [name for name, _ in columns])

    def _run_batch(self, feeds: Feeds, start: int, row_count: int) -> list[Any]:
        batch = {name: feed[start : start + row_count] for name, feed in feeds.items()}
        if self.is_batch_size_static and row_count < self.batch_size:
            batch = {name: feed.take(range(self.batch_size), 0, mode="clip") for name, feed in batch.items()}
        return self.session.run([arg.name for arg in self.outputs], self.constant_inputs.extend_feeds(batch))

    def _try_batch(self, feeds: Feeds, start: int, row_count: int) -> Error | None:
        try:
            self._run_batch(feeds, start, row_count)
        except Error as error:
            return error
        return None

    def _annotate_error(self, error: Error, group: Chunk, feeds: Feeds, start: int, row_count: int) -> Error:
        """Bisects the batch for the first row that fails, and returns an error with that row's location."""

        def is_prefix_failing(prefix_length: int) -> bool:
            return self._try_batch(feeds, start, prefix_length) is not None

        valid_row_count = bisect_left(range(1, row_count), True, key=is_prefix_failing)
        row_index = start + valid_row_count
        location = group.format_location(row_index)
        row_error = self._try_batch(feeds, row_index, 1)
        if row_error:
            return type(row_error)(f"{location}: {row_error}")
        return type(error)(
            f"{location}: the model runs on this row alone, but not with the {valid_row_count} before it. "
            f"Try --batch-size {max(valid_row_count, 1)}. {error}"
        )


def select_outputs(session: InferenceSession, names: Sequence[str] | None) -> list[NodeArg]:
    """A name that is not a graph output may be an intermediate value, which the session validates when it runs."""
    if isinstance(names, str):
        names = [names]
    graph_outputs = {arg.name: arg for arg in session.get_outputs()}
    outputs = []
    for name in dict.fromkeys(names or graph_outputs):
        arg = graph_outputs.get(name, NodeArg(name, "tensor(any)", []))
        if not re.match(r"tensor\((?!complex)|seq\(map", arg.type):
            raise InvalidArgument(
                f"The output {name!r} has the type {arg.type}, which cannot be a column. Choose others with --output."
            )
        outputs.append(arg)
    return outputs


def _validate_row_count(arg: NodeArg, result: Any, expected_row_count: int) -> None:
    shape = list(result.shape) if isinstance(result, np.ndarray) else [len(result)]
    if shape[:1] != [expected_row_count]:
        raise InvalidArgument(
            f"The output {arg.name!r} has the shape {shape} for {expected_row_count} rows, so its first axis is not "
            "the batch axis. Choose other outputs with --output."
        )


def _to_named_columns(arg: NodeArg, result: Any) -> list[tuple[str, pa.Array]]:
    if isinstance(result, np.ndarray):
        return [(arg.name, to_column(result, arg.shape[1:]))]
    # Only ZipMap produces a sequence of maps, and all its maps have the same keys in the same order.
    values = np.fromiter(chain.from_iterable(map(dict.values, result)), np.float32).reshape(len(result), -1)
    return [(f"{arg.name}_{key}", pa.array(column)) for key, column in zip(result[0], values.T)]
