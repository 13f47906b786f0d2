"""Finds onnxruntime's own wheel, whose pure-Python tools run on the stand-in."""

import os
import sys

TOOL_PACKAGES = ("quantization", "tools", "transformers")


def find_wheel_directory() -> str | None:
    """Returns the directory of the `onnxruntime` package that the stand-in shadows, if one is installed."""
    for entry in sys.path:
        directory = os.path.abspath(os.path.join(entry, "onnxruntime"))
        if all(os.path.isfile(os.path.join(directory, name, "__init__.py")) for name in TOOL_PACKAGES):
            return directory
    return None
