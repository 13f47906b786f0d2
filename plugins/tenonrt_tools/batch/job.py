"""Runs a job: matches columns to inputs, measures a sample of rows, and then reads, scores and writes in chunks."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from tenonrt import InferenceSession, NodeArg
from tenonrt.errors import InvalidArgument
from tenonrt_tools.batch.batch_size import SAMPLE_ROW_COUNT, RowSize, get_static_batch_size
from tenonrt_tools.batch.chunks import Chunk, resize_chunks
from tenonrt_tools.batch.column_matcher import ColumnPatterns, select_columns
from tenonrt_tools.batch.constant_inputs import ConstantInputs
from tenonrt_tools.batch.conversion import ColumnConverter
from tenonrt_tools.batch.csv_format import CsvFormat
from tenonrt_tools.batch.csv_source import CsvSource
from tenonrt_tools.batch.extras import require_extra
from tenonrt_tools.batch.feed_builder import FeedBuilder
from tenonrt_tools.batch.formats import SINK_SUFFIXES, open_sink, open_source
from tenonrt_tools.batch.scorer import Scorer, Scores, select_outputs
from tenonrt_tools.batch.sources import Source
from tenonrt_tools.batch.text_normalization import should_normalize_text, warn_if_normalized
from tenonrt_tools.output_paths import validate_output_path
from tenonrt_tools.terminal import format_names

__all__ = ["CsvFormat", "Summary", "score"]


@dataclass(frozen=True)
class Summary:
    rows: int
    inputs: dict[str, list[str]]
    """The columns that fed each input, in order."""
    columns: list[str]
    """The columns of the result."""
    missing: dict[str, int]
    """The number of missing values in each input column that had any."""
    batch_size: int


def score(
    model: InferenceSession | str | os.PathLike[str] | bytes,
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    inputs: Mapping[str, ColumnPatterns] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    outputs: Sequence[str] | None = None,
    keep: ColumnPatterns | None = None,
    drop: ColumnPatterns = (),
    fill: float | None = None,
    batch_size: int | None = None,
    csv: CsvFormat | None = None,
    cluster: Any = None,
    progress: bool = True,
) -> Summary:
    """Runs `model` on every row of `source`, and writes one row of `destination` for each, in order.

    `inputs` maps an input to its columns, where they cannot be matched by name. `constants` feeds the inputs that are
    the same for all rows. The columns in `keep` are copied to the result: by default, all that the model does not read
    and that are not in `drop`. `fill` replaces missing numbers. `cluster` is a Dask client, a cluster or a scheduler's
    address.
    """
    source = Path(source)
    destination = Path(destination)
    inputs = inputs or {}
    constants = constants or {}
    csv = csv or CsvFormat()
    if cluster is not None:
        require_extra("dask", "distributed")
    validate_output_path(destination, source, SINK_SUFFIXES)
    data_set = open_source(source, csv)
    session = model if isinstance(model, InferenceSession) else InferenceSession(model)

    constant_inputs = ConstantInputs(session, constants)
    row_inputs = _get_row_inputs(session, inputs, constants)
    if keep is None and destination.suffix.lower() == ".npy":
        keep = ()
    selection = select_columns(row_inputs, data_set.schema, inputs, keep, drop)
    matched_inputs = [arg for arg in row_inputs if arg.name in selection.columns_by_input]

    chunks = data_set.read_chunks(selection.required_columns)
    first_chunk = next(chunks, None)
    if not first_chunk:
        raise InvalidArgument(f"{source} has no rows.")
    chunks = chain([first_chunk], chunks)

    converter = ColumnConverter(csv.decimal, fill, _resolve_trim_option(data_set, csv, session))
    feed_builder = FeedBuilder(matched_inputs, selection.columns_by_input, converter)
    if converter.normalizes_text:
        chunks = warn_if_normalized(chunks, feed_builder.text_columns)

    static_batch_size = get_static_batch_size(matched_inputs, batch_size)
    batch_size = static_batch_size or batch_size
    scorer = Scorer(
        session=session,
        feed_builder=feed_builder,
        constant_inputs=constant_inputs,
        outputs=select_outputs(session, outputs),
        batch_size=batch_size or SAMPLE_ROW_COUNT,
        is_batch_size_static=bool(static_batch_size),
    )
    row_size = RowSize.from_sample(scorer, first_chunk)
    scorer = replace(scorer, batch_size=batch_size or row_size.choose_batch_size(matched_inputs))
    max_row_count, max_bytes = row_size.compute_chunk_limits(scorer.batch_size)
    scored_chunks = _score_chunks(cluster, scorer, resize_chunks(chunks, max_row_count, max_bytes))

    row_count = 0
    missing_counts = Counter[str]()
    with (
        closing(scored_chunks),
        open_sink(destination, csv) as sink,
        _show_progress(data_set.estimated_row_count, progress) as update_progress,
    ):
        for chunk, scores in scored_chunks:
            sink.write_chunk(chunk.select_columns(selection.kept_columns), scores.table)
            missing_counts += scores.missing_counts
            row_count += len(chunk)
            update_progress(row_count)
    return Summary(row_count, selection.columns_by_input, sink.columns, dict(missing_counts), scorer.batch_size)


def _get_row_inputs(
    session: InferenceSession, explicit_names: Collection[str], constant_names: Collection[str]
) -> list[NodeArg]:
    """Returns the inputs that columns can feed. `explicit_names` are those that `--input` names."""
    row_inputs = {arg.name: arg for arg in session.get_inputs() if arg.name not in constant_names}
    for name in explicit_names:
        if name not in row_inputs:
            valid_names = format_names(list(row_inputs))
            raise InvalidArgument(f"{name!r} is not an input that takes columns. Those are {valid_names}.")
    if all(arg.type.startswith("optional") and arg.name not in explicit_names for arg in row_inputs.values()):
        raise InvalidArgument("The model has no input that needs the rows. Name one with --input.")
    return list(row_inputs.values())


def _resolve_trim_option(data_set: Source, csv_format: CsvFormat, session: InferenceSession) -> bool:
    if not isinstance(data_set, CsvSource):
        return False
    return should_normalize_text(session) if csv_format.trim is None else csv_format.trim


def _score_chunks(cluster: Any, scorer: Scorer, chunks: Iterable[Chunk]) -> Generator[tuple[Chunk, Scores], None, None]:
    if cluster is None:
        return ((chunk, scorer.score_chunk(chunk)) for chunk in chunks)
    from tenonrt_tools.batch.cluster import score_on_cluster  # It imports Dask, which is optional.

    return score_on_cluster(cluster, scorer, chunks)


@contextmanager
def _show_progress(estimated_row_count: int | None, is_enabled: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number of completed rows."""
    console = Console(stderr=True)
    columns = BarColumn(), TaskProgressColumn(), "{task.completed:,} rows", TimeRemainingColumn()
    is_visible = is_enabled and (console.is_terminal or console.is_jupyter)
    with Progress(*columns, console=console, transient=True, disable=not is_visible, redirect_stdout=False) as progress:
        task_id = progress.add_task("", total=estimated_row_count)

        def update_progress(row_count: int) -> None:
            total = estimated_row_count and max(estimated_row_count, row_count)
            progress.update(task_id, completed=row_count, total=total)

        yield update_progress
