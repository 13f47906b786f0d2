"""onnxruntime's `.ort` model format, read and written."""

from __future__ import annotations

from typing import TYPE_CHECKING, BinaryIO

from tenonrt.plugin import hookimpl

if TYPE_CHECKING:
    import onnx_ir as ir

    from tenonrt.plugin import ModelFormat, ModelSource

TENONRT_CONTRACT = 1


def _is_ort_model(source: ModelSource) -> bool:
    from tenonrt_ort_format.header import IDENTIFIER

    return source.head[4:8] == IDENTIFIER or (source.path is not None and source.path.suffix.lower() == ".ort")


def _load_model(source: ModelSource) -> ir.Model:
    from tenonrt_ort_format.reader import read_model

    return read_model(source)


def _save_model(model: ir.Model, stream: BinaryIO) -> None:
    from tenonrt_ort_format.writer import write_model

    write_model(model, stream)


@hookimpl
def tenonrt_formats() -> list[ModelFormat]:
    from tenonrt.plugin import ModelFormat

    return [ModelFormat("ort", _is_ort_model, _load_model, _save_model, cacheable=True)]
