"""`tenonrt run`: prints or saves the outputs of one run."""

import json
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tenonrt.plugin import replacing
from tenonrt_tools.errors import CommandError
from tenonrt_tools.terminal import print_table
from tenonrt_tools.values import describe_type, to_builtin_dtype, to_json_value

_PREVIEW_LENGTH = 6


def format_json(outputs: dict[str, Any]) -> str:
    return json.dumps(to_json_value(outputs))


def print_outputs(outputs: dict[str, Any]) -> None:
    rows = [(name, describe_type(value), _format_preview(value)) for name, value in outputs.items()]
    print_table(["output", "type", "first elements"], rows)


def _format_preview(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, np.ndarray):
        elements = to_builtin_dtype(value.flat[:_PREVIEW_LENGTH]).tolist()
        element_count = value.size
    else:
        elements = list(value.items() if isinstance(value, dict) else value)[:_PREVIEW_LENGTH]
        element_count = len(value)
    preview = " ".join(map(_format_element, elements))
    return f"{preview} ..." if element_count > _PREVIEW_LENGTH else preview


def _format_element(element: Any) -> str:
    if isinstance(element, tuple):  # A map's key and value.
        return ":".join(map(_format_element, element))
    if isinstance(element, np.ndarray | list | dict):
        return f"({_format_preview(element)})"
    return f"{element:.5g}" if isinstance(element, float) else repr(element)


def save_outputs(outputs: dict[str, Any], path: Path) -> None:
    """The suffix of `path` selects the format: .json, .npy or .npz."""
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(outputs) != 1:
        raise CommandError(f"A .npy file holds one of the outputs {list(outputs)}. Choose with --fetch, or write .npz.")
    with replacing(path) as stream:
        if suffix == ".json":
            stream.write(f"{format_json(outputs)}\n".encode())
        elif suffix == ".npy":
            [(name, value)] = outputs.items()
            np.save(stream, _to_portable_array(name, value))
        else:
            _write_npz(outputs, stream)


def _write_npz(outputs: dict[str, Any], stream: BinaryIO) -> None:
    """np.savez cannot save an array whose name is one of its own parameters, such as `file`."""
    with zipfile.ZipFile(stream, "w") as archive:
        for name, value in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _to_portable_array(name, value))


def _to_portable_array(name: str, value: Any) -> NDArray[Any]:
    """Returns an array that loads without pickle or ml_dtypes."""
    if not isinstance(value, np.ndarray):
        raise CommandError(
            f"The output {name!r} is not a tensor ({describe_type(value)}). Write .json, or choose with --fetch."
        )
    return value.astype(str) if value.dtype.kind == "O" else to_builtin_dtype(value)
