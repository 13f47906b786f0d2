"""A session's model, both optimized and as it was loaded.

The original is needed to fetch an intermediate value, to feed a scalar input a tensor of another rank, and to pickle.
"""

from __future__ import annotations

import copy
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from tenonrt._config.model_overrides import apply_dim_overrides, replace_initializers
from tenonrt._formats.data_directory import resolve_data_directory
from tenonrt._formats.loader import IS_CACHEABLE, PathOrBytes, load_model
from tenonrt._formats.onnx.reader import DATA_FILES
from tenonrt._formats.onnx.serializer import find_large_initializers, serialize_exactly
from tenonrt._graph.provenance import Provenance
from tenonrt._graph.rewriter import Rewrite
from tenonrt._graph.traversal import values_defined
from tenonrt._memory.weights import share_weights
from tenonrt._ops.operator import OperatorSet
from tenonrt._planning.plan_entry import InputShapes
from tenonrt._planning.scalar_inputs import redeclare_inputs
from tenonrt._plugins import registry
from tenonrt._plugins.pass_manager import Pass, run_pipeline, run_session_passes, select_passes
from tenonrt._support.file_identity import (
    FileFingerprint,
    fingerprint_loaded_file,
    validate_fingerprint,
)
from tenonrt.errors import Fail, InvalidArgument
from tenonrt.options import GraphOptimizationLevel, SessionOptions

type Initializers = Mapping[str, NDArray[Any]]


def load_session_model(source: PathOrBytes, options: SessionOptions) -> ir.Model:
    """Loads a model, and applies the dimension overrides and the initializers of `options`."""
    initializers = {**options.external_initializers, **options.initializers}
    will_optimize = options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL
    formats = registry.get_registry().formats
    data_files = {location: data_file.create_view() for location, data_file in options.data_files.items()}
    with share_weights(options.shares_weights):
        model = load_model(source, formats, options.config_entries, initializers, will_optimize, data_files)
    missing_names = replace_initializers(model, initializers).intersection(options.external_initializers)
    if missing_names:
        name = min(missing_names)
        raise InvalidArgument(f"The model has no initializer {name!r}, which add_external_initializers names.")
    if options.sizes_by_name or options.sizes_by_denotation:
        apply_dim_overrides(model.graph, options)
    return model


def deserialize_model(model_bytes: bytes, initializers: Initializers) -> ir.Model:
    """The inverse of `ModelSnapshot.serialize`."""
    return load_session_model(model_bytes, SessionOptions(initializers=initializers))


def serialize_without_data(model: ir.Model, initializers: Iterable[ir.Value]) -> bytes:
    """Replaces the tensors of `initializers` in `model` with placeholders, and returns it in ONNX's format."""
    for value in initializers:
        tensor = value.const_value
        assert tensor is not None
        shape = ir.Shape(tensor.shape.numpy())
        value.const_value = ir.ExternalTensor("pickle", 0, None, tensor.dtype, shape=shape, name=value.name or "")
    return serialize_exactly(model)


class ModelSnapshot:
    """The model before any pass. A file is read again on demand; for bytes, a clone that shares the weights is kept."""

    def __init__(
        self,
        files: Sequence[FileFingerprint],
        options: SessionOptions,
        model: ir.Model | None = None,
        *,
        contents: memoryview | None = None,
        is_cacheable: bool = False,
    ) -> None:
        """`files` has the model's file and then its data files. With a `model` or `contents` it is empty."""
        self.files = files
        self.is_cacheable = is_cacheable
        self.options = copy.copy(options)
        self._model = model
        self._contents = contents

    @classmethod
    def capture(cls, model: ir.Model, path: Path | None, options: SessionOptions, start_ns: int) -> ModelSnapshot:
        """`start_ns` is the value of `time.perf_counter_ns` before `model` was read."""
        if path is None:
            return cls((), options, model.clone())
        paths = [path.absolute(), *model.meta.get(DATA_FILES, ())]
        elapsed_ns = time.perf_counter_ns() - start_ns
        load_start_ns = time.time_ns() - elapsed_ns
        files = [fingerprint_loaded_file(str(file_path), load_start_ns) for file_path in paths]
        return cls(files, resolve_data_directory(options), is_cacheable=model.meta.get(IS_CACHEABLE, False))

    def clone_with_outputs(self, names: Sequence[str]) -> ir.Model:
        self._model = self._model or self.reload_model()
        model = self._model.clone()
        values = {value.name: value for value in values_defined(model.graph)}
        model.graph.outputs.clear()
        model.graph.outputs.extend(values[name] for name in names)
        return model

    def serialize(self) -> tuple[bytes, Initializers]:
        """Returns the model, and separately its large initializers, which protobuf would copy and may not hold."""
        model = (self._model or self.reload_model()).clone()
        tensors = {value: tensor for value, tensor in find_large_initializers(model) if value.graph is model.graph}
        initializers = {value.name or "": tensor.numpy() for value, tensor in tensors.items()}
        return serialize_without_data(model, tensors), initializers

    def reload_model(self) -> ir.Model:
        if self._contents is not None:
            return load_session_model(bytes(self._contents), self.options)
        self.files = list(map(_require_unchanged_file, self.files))
        model = load_session_model(self.files[0].path, self.options)
        self.files = list(map(_require_unchanged_file, self.files))
        return model


def _require_unchanged_file(file: FileFingerprint) -> FileFingerprint:
    try:
        return validate_fingerprint(file)
    except OSError:
        raise Fail(
            f"{file.path!r} has changed or been removed since the session was created, but it is read again to "
            "fetch an intermediate value, to feed a scalar input a tensor of another rank, and to pickle. "
            "Create a new session, or create it from bytes."
        ) from None


@dataclass(frozen=True)
class ModelOptimizer:
    """A session's pass pipeline."""

    operators: OperatorSet
    passes: Sequence[Pass]
    disabled_passes: tuple[str, ...]
    options: SessionOptions
    log: logging.Logger

    @classmethod
    def create(cls, options: SessionOptions, disabled_passes: tuple[str, ...], log: logging.Logger) -> ModelOptimizer:
        plugins = registry.get_registry()
        return cls(options.build_operator_set(plugins.operators), plugins.passes, disabled_passes, options, log)

    def create_rewrite(self, model: ir.Model) -> Rewrite:
        rewrite = Rewrite(model, self.operators)
        rewrite.rename_shadowing_values()
        return rewrite

    def optimize(self, rewrite: Rewrite) -> None:
        with share_weights(self.options.shares_weights):
            run_session_passes(rewrite, self.passes, self.options, self.disabled_passes, self.log)

    def run_internal_passes(self, model: ir.Model) -> ir.Model:
        """Returns an edited copy of the optimized `model`, or `model` itself if no internal pass changes it."""
        op_types = {node.op_type for node in model.graph.all_nodes()}
        enabled = select_passes(self.passes, self.options, self.disabled_passes)
        pipeline = [graph_pass for graph_pass in enabled if not op_types.isdisjoint(graph_pass.internal_for)]
        if not pipeline:
            return model
        rewrite = self.create_rewrite(model.clone())
        with share_weights(self.options.shares_weights):
            changes = run_pipeline(rewrite, pipeline, self.options, self.log)
        return rewrite.model if changes else model


@dataclass(frozen=True)
class ModelGraph:
    """What a session needs to build plans."""

    model: ir.Model
    """After optimization."""
    snapshot: ModelSnapshot
    optimizer: ModelOptimizer
    provenance: Provenance | None
    """None unless the session records its assignments."""

    def build_variant(self, names: Sequence[str], fetches: Sequence[int], input_shapes: InputShapes) -> ir.Model:
        """Optimizes the original model again, with `fetches` as its outputs and `input_shapes` for its inputs.

        `fetches` are indices in `names`.
        The optimized model is of no use for that: passes remove intermediate values, and rely on declared ranks.
        """
        model = self.snapshot.clone_with_outputs([names[index] for index in fetches])
        redeclare_inputs(model.graph, input_shapes)
        self.optimizer.optimize(self.optimizer.create_rewrite(model))
        return model
