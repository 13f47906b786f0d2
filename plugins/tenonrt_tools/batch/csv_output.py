"""The parts of writing CSV and TSV that Arrow lacks: formula escaping, and literal quotes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tenonrt_tools.batch.errors import CellError

# A spreadsheet may strip whitespace first, and in TSV a quote. East Asian locales evaluate the full-width signs too.
_FORMULA_PATTERN = r'^[\s\p{Z}"]*[-+=@＝＋－＠](?s:.)'
_SIGNED_NUMBER_PATTERN = r"(?i)^\s*[-+](\p{Sc}?[.,]?\d[\d.,'\p{Z}]*(e[-+]?\d+)?[%\p{Sc}]?|inf|infinity|nan)\s*$"
_IS_ASCII_ALPHANUMERIC = np.array([bytes([code]).isalnum() for code in range(256)])


def find_formulas(texts: pa.StringArray) -> pa.BooleanArray:
    """Returns a mask of the `texts` that a spreadsheet would evaluate. A number or a sign alone is not a formula."""
    is_formula = np.zeros(len(texts), bool)
    indices = _find_candidates(texts)
    candidates = texts.take(indices)
    has_prefix = pc.match_substring_regex(candidates, _FORMULA_PATTERN)
    is_number = pc.match_substring_regex(candidates, _SIGNED_NUMBER_PATTERN)
    is_formula[indices] = pc.and_not(has_prefix, is_number).fill_null(False).to_numpy(zero_copy_only=False)
    return pa.array(is_formula)


def _find_candidates(texts: pa.StringArray) -> NDArray[np.intp]:
    """Returns indices that include every formula. This filter avoids the much slower regexes for most cells."""
    _, offset_buffer, data_buffer = texts.buffers()
    if not data_buffer:
        return np.empty(0, np.intp)
    offsets = np.frombuffer(offset_buffer, np.int32)[texts.offset : texts.offset + len(texts) + 1]
    first_bytes = np.frombuffer(data_buffer, np.uint8).take(offsets[:-1], mode="clip")
    indices = np.flatnonzero(~_IS_ASCII_ALPHANUMERIC.take(first_bytes) & (np.diff(offsets) > 0))
    if (first_bytes[indices] == ord("-")).all():
        with suppress(pa.ArrowInvalid):
            texts.take(indices).cast(pa.float64())
            return np.empty(0, np.intp)
    return indices


def escape_formulas(texts: pa.Array, is_formula: pa.BooleanArray) -> pa.Array:
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)


def validate_tsv_cells(texts: pa.Array) -> None:
    row_index = pc.index(pc.match_substring_regex(texts, r"[\t\r\n]"), True).as_py()
    if row_index >= 0:
        cause = f"{texts[row_index].as_py()!r:.80} contains a tab or a line break, which TSV cannot hold"
        raise CellError(row_index, f"{cause}. Write CSV or Parquet, or pass --quotes")


def write_tsv_rows(columns: Sequence[pa.Array], stream: BinaryIO) -> None:
    """Arrow's writer either quotes every string or rejects one that contains a quote."""
    texts = [column.cast(pa.string()) for column in columns]
    lines = pc.binary_join_element_wise(*texts, "\t", null_handling="replace")
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0]
    stream.write(text.as_buffer())
    stream.write(b"\n")
