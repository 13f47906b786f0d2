"""Decides whether a source is a compiled model. Each load asks, so this module does not import the container."""

import os

FORMAT_NAME = "tenon"
FORMAT_KEY = "session.load_model_format"


def is_named_compiled_model(source: object, format_name: str = "") -> bool:
    """A compiled model holds machine code, so only `format_name` or the extension decides, and never the contents."""
    if format_name:
        return format_name.lower() == FORMAT_NAME
    return isinstance(source, str | os.PathLike) and os.path.splitext(source)[1].lower() == f".{FORMAT_NAME}"
