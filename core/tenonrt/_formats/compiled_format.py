"""Reads the ONNX model in a compiled model. It never touches the plans, so it works in every release."""

from __future__ import annotations

import io
from dataclasses import replace

import onnx_ir as ir

from tenonrt._formats.compiled_container import MODEL_SECTION, WEIGHTS_SECTION, Container
from tenonrt._formats.compiled_name import FORMAT_NAME, is_named_compiled_model
from tenonrt._formats.format import ModelFormat, ModelSource
from tenonrt._formats.onnx.reader import load_onnx


def _load_embedded_model(source: ModelSource) -> ir.Model:
    if source.path is None:
        container = Container(source.stream.read(), str(source))
    else:
        container = Container.from_file(source.stream, str(source))
    stream = io.BytesIO(container.read_section(MODEL_SECTION))
    data_files = {WEIGHTS_SECTION: container.read_section(WEIGHTS_SECTION)}
    return load_onnx(replace(source, stream=stream, data_files=data_files))


COMPILED = ModelFormat(
    FORMAT_NAME, lambda source: is_named_compiled_model(source.path), _load_embedded_model, cacheable=True
)
