"""Runs passes without a session."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tenonrt._config.logging import get_session_logger
from tenonrt._formats.loader import PathOrBytes, read_model, sort_model
from tenonrt._graph.rewriter import Rewrite
from tenonrt._plugins import registry
from tenonrt._plugins.pass_manager import Change, Pass, run_passes, run_session_passes
from tenonrt.errors import InvalidArgument
from tenonrt.options import SessionOptions

type AnyModel = PathOrBytes | onnx.ModelProto | ir.Model
type PassRequest = str | tuple[str, Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class OptimizationResult:
    model: ir.Model
    changes: list[Change]
    findings: dict[str, Any]
    """The result of each analysis pass, by its name."""
    removed: dict[ir.Node, str]
    """Each node that was removed through `tenonrt.editing`, with the name of the pass that did so."""


def get_available_passes() -> list[Pass]:
    """Returns the passes that sessions run, in their order, and then those that run only on request."""
    passes = registry.get_registry().passes
    return sorted(passes, key=lambda graph_pass: (graph_pass.level is None, graph_pass.order, graph_pass.name))


@np.errstate(all="ignore")
def optimize_model(
    model: AnyModel,
    sess_options: SessionOptions | None = None,
    *,
    disabled_optimizers: Collection[str] | None = None,
) -> OptimizationResult:
    """Runs the passes that a session with these arguments would. An `ir.Model` is changed in place."""
    options = sess_options or SessionOptions()
    rewrite = _create_rewrite(model, options)
    sort_model(rewrite.model)
    log = get_session_logger(options)
    changes = run_session_passes(rewrite, get_available_passes(), options, disabled_optimizers or (), log)
    return OptimizationResult(rewrite.model, changes, rewrite.findings, rewrite.removed_nodes or {})


@np.errstate(all="ignore")
def apply_passes(model: AnyModel, *passes: PassRequest) -> OptimizationResult:
    """Runs each pass once, given by name or as `(name, parameters)`. An `ir.Model` is changed in place."""
    pipeline = list(map(_resolve_pass, passes))
    rewrite = _create_rewrite(model, SessionOptions())
    changes: list[Change] = []
    for graph_pass in pipeline:
        if graph_pass.needs_order:
            sort_model(rewrite.model)
        changes += run_passes(rewrite, [graph_pass], rounds=1)
    return OptimizationResult(rewrite.model, changes, rewrite.findings, rewrite.removed_nodes or {})


def _create_rewrite(model: AnyModel, options: SessionOptions) -> Rewrite:
    plugins = registry.get_registry()
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    loaded = source if isinstance(source, ir.Model) else read_model(source, plugins.formats, options.config_entries)
    rewrite = Rewrite(loaded, options.build_operator_set(plugins.operators))
    rewrite.removed_nodes = {}
    return rewrite


def _resolve_pass(request: PassRequest) -> Pass:
    """Returns the requested pass, with its parameters bound."""
    name, parameters = (request, {}) if isinstance(request, str) else request
    passes = get_available_passes()
    graph_pass = next((candidate for candidate in passes if name in candidate.names), None)
    if graph_pass is None:
        names = ", ".join(candidate.name for candidate in passes)
        raise InvalidArgument(f"There is no pass {name!r}. The passes are {names}.")
    signature = inspect.signature(graph_pass.run)
    positional_count = 2 if graph_pass.roots else 1  # The rewrite, and perhaps a node.
    signature = signature.replace(parameters=list(signature.parameters.values())[positional_count:])
    try:
        signature.bind(**parameters)
    except TypeError as error:
        raise InvalidArgument(f"The pass {name!r} takes {list(signature.parameters)}: {error}.") from None
    return dataclasses.replace(graph_pass, run=partial(graph_pass.run, **parameters))
