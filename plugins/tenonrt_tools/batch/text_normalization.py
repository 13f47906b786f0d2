"""Decides whether string inputs get CSV cells without surrounding whitespace, and with composed accents."""

from __future__ import annotations

import logging
import unicodedata
from collections.abc import Iterator, Sequence

import onnx_ir as ir
import pyarrow as pa
import pyarrow.compute as pc

from tenonrt import InferenceSession
from tenonrt_tools.batch.chunks import Chunk
from tenonrt_tools.model_queries import iterate_nodes

_CATEGORY_ATTRIBUTES = ("cats_strings", "keys_strings", "keys_tensor", "value", "value_string", "value_strings")


def should_normalize_text(session: InferenceSession) -> bool:
    """A category such as "Paris " shows that the training data was not normalized."""
    if not any("string" in arg.type for arg in session.get_inputs()):
        return False
    categories = pa.array(
        [text for text in _find_categories(session.get_optimized_model()) if text.strip()], pa.string()
    )
    return normalize_texts(categories).equals(categories)


def normalize_texts(texts: pa.Array) -> pa.Array:
    """Strips whitespace and converts to Unicode NFC, so that cells which look the same are equal."""
    trimmed = pc.utf8_trim_whitespace(texts)
    if not pc.string_is_ascii(trimmed).false_count:
        return trimmed
    return pa.array([text and unicodedata.normalize("NFC", text) for text in trimmed.to_pylist()], texts.type)


def _find_categories(model: ir.Model) -> Iterator[str]:
    """Yields the keys of the encoders, and the string constants that a cell could be compared with."""
    for node in iterate_nodes(model):
        for name in _CATEGORY_ATTRIBUTES:
            if name in node.attributes:
                yield from _get_strings(node.attributes[name].value)
    for graph in model.graphs():
        for value in graph.initializers.values():
            yield from _get_strings(value.const_value)


def _get_strings(value: object) -> list[str]:
    if isinstance(value, ir.TensorProtocol):
        elements = list(value.numpy().flat) if value.dtype == ir.DataType.STRING else []
    else:
        elements = list(value) if isinstance(value, list | tuple) else [value]
    texts = [element.decode(errors="replace") if isinstance(element, bytes) else element for element in elements]
    return [text for text in texts if isinstance(text, str)]


def warn_if_normalized(chunks: Iterator[Chunk], text_columns: Sequence[str]) -> Iterator[Chunk]:
    """Yields `chunks` unchanged, and logs the first cell of `text_columns` that normalization changes."""
    for chunk in chunks:
        yield chunk
        for name in text_columns:
            cells = chunk.table[name].combine_chunks()
            index = pc.index(pc.not_equal(cells, normalize_texts(cells)), True).as_py()
            if index >= 0:
                logging.getLogger("tenonrt").warning(
                    "%s: the model gets %.80r, and all such cells, without surrounding whitespace and in Unicode NFC. "
                    "Pass --no-trim if it was trained on such cells as they are.",
                    chunk.format_location(index, name),
                    cells[index].as_py(),
                )
                yield from chunks
                return
