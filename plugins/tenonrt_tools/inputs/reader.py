"""Reads the sources that `--input` names: a file of several feeds, a file of one feed, or a JSON literal."""

import json
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from tenonrt_tools.errors import CommandError
from tenonrt_tools.inputs.conversion import convert_feed

_SUFFIXES = (".json", ".npy", ".npz")
_STDIN = "-"


def read_feeds(sources: Sequence[str], inputs: Mapping[str, ir.Value]) -> dict[str, Any]:
    feeds: dict[str, Any] = {}
    for source in sources:
        for name, data in _read_source(source, inputs).items():
            if name not in inputs:
                raise CommandError(f"{source!r} has a feed for {name!r}, but the inputs are {list(inputs)}.")
            if name in feeds:
                raise CommandError(f"The input {name!r} is supplied twice, the second time by {source!r}.")
            feeds[name] = convert_feed(data, inputs[name])
    return feeds


def _read_source(source: str, inputs: Mapping[str, ir.Value]) -> Mapping[str, Any]:
    """Returns the unconverted data in `source`, by input name."""
    # An input's name may contain '=', so the longest matching name has priority.
    name = max((name for name in inputs if source.startswith(f"{name}=")), key=len, default=None)
    if name:
        text = source.removeprefix(f"{name}=")
        return {name: _read_file(text) if _is_file_name(text) else _parse_json(text, f"The value for {name!r}")}
    if not _is_file_name(source) or ("=" in source and not Path(source).exists()):
        syntax = "a .json, .npy or .npz file, or NAME=FILE or NAME=JSON"
        raise CommandError(f"--input {source!r} must be {syntax} with a name among {list(inputs)}.")
    data = _read_file(source)
    if isinstance(data, dict):
        return data
    required_names = [name for name, value in inputs.items() if not value.is_initializer()]
    if len(required_names) != 1:
        raise CommandError(f"{source!r} does not name one of the inputs {required_names}. Write NAME={source}.")
    return {required_names[0]: data}


def _is_file_name(text: str) -> bool:
    return text == _STDIN or text.lower().endswith(_SUFFIXES)


def _read_file(path: str) -> Any:
    if path == _STDIN:
        return _parse_json(sys.stdin.buffer.read(), "The standard input")
    if path.lower().endswith(".json"):
        return _parse_json(Path(path).read_bytes(), repr(path))
    try:
        with open(path, "rb") as stream:
            data = np.load(stream)
            return data if isinstance(data, np.ndarray) else dict(data)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise CommandError(
            f"{path!r} is corrupt, is not a NumPy file, or holds Python objects, which are unsafe to load. "
            "Save strings with astype(str), and sequences and maps as JSON."
        ) from None


def _parse_json(text: str | bytes, source_description: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_to_dict_with_unique_keys)
    except json.JSONDecodeError as error:
        remaining_text = error.doc[error.pos :]
        location = repr(remaining_text[:20]) if remaining_text else "its end"
        raise CommandError(f"{source_description} cannot be read as JSON: {error}, at {location}.") from None
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{source_description} cannot be read as JSON in UTF-8 or UTF-16: {error}.") from None


def _to_dict_with_unique_keys(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"an object has the key {key!r} twice")
    return dict(pairs)
