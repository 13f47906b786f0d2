"""Decides which columns feed each input, and which are copied to the result."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain, count, takewhile

import pyarrow as pa

from tenonrt import NodeArg
from tenonrt.errors import InvalidArgument
from tenonrt_tools.batch.list_columns import is_list
from tenonrt_tools.terminal import format_names

type ColumnPatterns = str | Sequence[str]
"""Each string is a column's name, or else a comma-separated list of names and glob patterns such as `pixel*`."""


@dataclass(frozen=True)
class ColumnSelection:
    columns_by_input: dict[str, list[str]]
    kept_columns: list[str]

    @property
    def required_columns(self) -> list[str]:
        return list(dict.fromkeys(chain(*self.columns_by_input.values(), self.kept_columns)))


def select_columns(
    inputs: Sequence[NodeArg],
    schema: pa.Schema,
    explicit_columns: Mapping[str, ColumnPatterns],
    keep: ColumnPatterns | None,
    drop: ColumnPatterns,
) -> ColumnSelection:
    """If `keep` is None, every column that feeds no input is kept. `drop` has priority over `keep`."""
    column_names = schema.names
    kept_columns = _expand_patterns(keep or (), column_names)
    dropped_columns = _expand_patterns(drop, column_names)
    columns_by_input = _match_inputs(inputs, schema, explicit_columns, kept_columns + dropped_columns)
    if keep is None:
        input_columns = set(chain.from_iterable(columns_by_input.values()))
        kept_columns = [name for name in column_names if name not in input_columns]
    kept_columns = [name for name in dict.fromkeys(kept_columns) if name not in dropped_columns]
    return ColumnSelection(columns_by_input, kept_columns)


def _expand_patterns(patterns: ColumnPatterns, column_names: Sequence[str]) -> list[str]:
    if isinstance(patterns, str):
        patterns = [patterns]
    name_set = set(column_names)
    matches = []
    for text in patterns:
        parts = [text] if text in name_set else map(str.strip, text.split(","))
        for part in parts:
            matches += [part] if part in name_set else _expand_pattern(part, column_names)
    return matches


def _expand_pattern(pattern: str, column_names: Sequence[str]) -> list[str]:
    matches = [name for name in column_names if fnmatchcase(name, pattern)]
    matches = matches or _match_normalized_name(pattern, column_names)
    if not matches:
        raise InvalidArgument(f"There is no column {pattern!r}. The columns are {format_names(column_names)}.")
    return matches


def _match_inputs(
    inputs: Sequence[NodeArg],
    schema: pa.Schema,
    explicit_columns: Mapping[str, ColumnPatterns],
    reserved_columns: Collection[str],
) -> dict[str, list[str]]:
    """Returns the columns of each input. `reserved_columns` feed an input only if they are matched by name."""
    name_counts = Counter(schema.names)
    for name, name_count in name_counts.items():
        if name_count > 1:
            raise InvalidArgument(f"More than one column is called {name!r}. Give each column a unique name.")
    matches = {}
    for arg in inputs:
        if arg.name in explicit_columns:
            matches[arg.name] = _expand_patterns(explicit_columns[arg.name], schema.names)
        else:
            matches[arg.name] = _match_by_name(arg, schema, name_counts)
    unmatched_inputs = [arg for arg in inputs if not matches[arg.name] and not arg.type.startswith("optional")]
    if unmatched_inputs:
        arg = unmatched_inputs[0]
        is_only_input = len(inputs) == 1
        # In a model with several inputs, a scalar input with no column of its name is probably a user error: the one
        # remaining column is more likely the label than its data.
        if len(unmatched_inputs) > 1 or not (is_only_input or (_get_row_width(arg) or 0) > 1):
            raise _make_unmatched_error(unmatched_inputs, schema)
        used_columns = {*reserved_columns, *chain.from_iterable(matches.values())}
        remaining_fields = [field for field in schema if field.name not in used_columns and not _is_index(field.name)]
        matches[arg.name] = _match_remaining_columns(arg, remaining_fields, is_only_input)
    return {name: columns for name, columns in matches.items() if columns}


def _make_unmatched_error(inputs: Sequence[NodeArg], schema: pa.Schema) -> InvalidArgument:
    return InvalidArgument(
        f"No column matches the input {format_names([arg.name for arg in inputs])}. The columns are "
        f"{format_names(schema.names)}. Pass --input {inputs[0].name}=COLUMNS, or "
        f"--set {inputs[0].name}=VALUE for a value that is constant for all rows."
    )


def _is_index(column_name: str) -> bool:
    """Returns whether pandas or Dask gives that name to a data frame's index."""
    return not column_name or bool(re.fullmatch(r"__index_level_\d+__|__null_dask_index__|Unnamed: \d+", column_name))


def _get_row_width(arg: NodeArg) -> int | None:
    """Returns the number of values that `arg` takes from each row, or None if that is not static."""
    static_dims = [dim for dim in arg.shape[1:] if isinstance(dim, int)]
    return math.prod(static_dims) if len(static_dims) == len(arg.shape) - 1 else None


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_").casefold()


def _match_normalized_name(name: str, column_names: Iterable[str]) -> list[str]:
    """Returns the column that equals `name` apart from case and punctuation, or nothing unless it is unique.

    Model converters write 'sepal length (cm)' as 'sepal_length__cm_'.
    """
    matches = [column for column in column_names if _normalize_name(column) == _normalize_name(name)]
    return matches if len(matches) == 1 else []


def _match_by_name(arg: NodeArg, schema: pa.Schema, column_names: Collection[str]) -> list[str]:
    """Returns the column with the name of `arg`, or else the columns `NAME_0`, `NAME_1` and so on."""
    width = _get_row_width(arg)
    matches = [arg.name] if arg.name in column_names else _match_normalized_name(arg.name, column_names)
    # For a wide input called x, a scalar column called x is more likely one of its features than all of them.
    accepts_scalar = width == 1 or (width is None and matches == [arg.name])
    if matches and (accepts_scalar or is_list(schema.field(matches[0]).type)):
        return matches
    numbered_names = (f"{arg.name}_{index}" for index in count())
    numbered_columns = list(takewhile(lambda name: name in column_names, numbered_names))
    return numbered_columns if width in (None, len(numbered_columns)) else []


def _match_remaining_columns(arg: NodeArg, fields: Sequence[pa.Field], is_only_input: bool) -> list[str]:
    width = _get_row_width(arg)
    columns = [field.name for field in fields]
    list_columns = [field.name for field in fields if is_list(field.type)]
    if is_only_input and len(list_columns) == 1 and width not in (1, len(columns)):
        return list_columns
    if len(columns) == width or (len(columns) == 1 and (width is None or list_columns)):
        return columns
    requirement = "has no static row size" if width is None else f"takes {width} values from each row"
    hint = "Name the others with --keep or --drop, or pass" if len(columns) > (width or 0) else "Pass"
    raise InvalidArgument(
        f"The input {arg.name!r} {requirement}, and {len(columns)} columns are left for it: "
        f"{format_names(columns) or 'none'}. {hint} --input {arg.name}=COLUMNS."
    )
