"""Loads a private copy of a library, so that it shares no static variables with the copy that onnxruntime uses.

Libraries keep their host's `OrtApi` in static variables, so two hosts that share one image crash each other.
"""

from __future__ import annotations

import ctypes
import struct
import sys
import tempfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

_ELF64_MAGIC = b"\x7fELF\x02\x01"
_SHT_DYNSYM = 11
_SYMBOL_SIZE = 24
_ST_INFO_OFFSET = 4
_STB_GLOBAL = 1
_STB_GNU_UNIQUE = 10


def is_onnxruntime_loaded() -> bool:
    extension_module = sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state")
    return str(getattr(extension_module, "__file__", "")).endswith(tuple(EXTENSION_SUFFIXES))


def load_private_copy(path: Path) -> ctypes.CDLL:
    """`path` must be loaded already, so that the dependencies that it finds relative to its location are too."""
    image = bytearray(path.read_bytes())
    if image.startswith(_ELF64_MAGIC):
        _demote_unique_symbols(image)
    with tempfile.TemporaryDirectory() as directory:
        copy_path = Path(directory, path.name)
        copy_path.write_bytes(image)
        return ctypes.CDLL(str(copy_path))


def _demote_unique_symbols(image: bytearray) -> None:
    """GCC marks an inline function's statics as unique, which the loader shares among all images in the process."""
    headers_offset, header_size, section_count = struct.unpack_from("<40xQ10xHH", image)
    for section in range(section_count):
        section_type, start, size = struct.unpack_from("<4xI16xQQ", image, headers_offset + section * header_size)
        if section_type != _SHT_DYNSYM:
            continue
        for offset in range(start + _ST_INFO_OFFSET, start + size, _SYMBOL_SIZE):
            binding, symbol_type = divmod(image[offset], 16)
            if binding == _STB_GNU_UNIQUE:
                image[offset] = (_STB_GLOBAL << 4) | symbol_type
