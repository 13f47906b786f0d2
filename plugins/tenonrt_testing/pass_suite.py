"""The conformance tests of a pass: it must rewrite its pattern, ignore near misses and preserve every result."""

from __future__ import annotations

import gc
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

import tenonrt
from tenonrt._plugins import registry
from tenonrt._plugins.pass_manager import run_passes
from tenonrt.plugin import Error, Pass
from tenonrt_testing.checks import Check
from tenonrt_testing.comparison import Tolerance, assert_matches
from tenonrt_testing.model_variants import generate_model_variants
from tenonrt_testing.node_cases import REFERENCE
from tenonrt_testing.operands import tensor
from tenonrt_testing.pass_rules import apply_checked_pass, check_statelessness, create_rewrite
from tenonrt_testing.random_graphs import GRAPH_TOLERANCE, build_random_graph

type Model = str | os.PathLike[str] | onnx.ModelProto
type Feeds = Mapping[str, Any]
_HEADER = '<ir_version: 10, opset_import: ["": 21]>'


def pass_checks(
    name: str,
    models: Sequence[Model],
    near_misses: Sequence[Model] = (),
    *,
    parameters: Mapping[str, Any] | None = None,
    tolerance: Tolerance = GRAPH_TOLERANCE,
    graphs: int = 10,
) -> list[Check]:
    """The pass must change each of `models` and none of `near_misses`. Then come `graphs` random graphs.

    A model is a message, a `Path`, or ONNX's text, in opset 21 unless it says otherwise. Each of `models` is also tried
    in variants, which the pass need not rewrite.
    """
    if not models:
        raise ValueError("Give at least one model that the pass changes.")
    suite = _PassSuite(name, parameters or {}, tolerance)
    return [
        *(Check(f"model-{index}", partial(suite.check_model, model)) for index, model in enumerate(models)),
        *(
            Check(f"near-miss-{index}", partial(suite.check_near_miss, model))
            for index, model in enumerate(near_misses)
        ),
        *(Check(f"graph-{seed}", partial(suite.check_random_graph, seed)) for seed in range(graphs)),
        Check("release", partial(suite.check_release, models[0])),
    ]


@dataclass(frozen=True)
class _PassSuite:
    name: str
    parameters: Mapping[str, Any]
    tolerance: Tolerance

    @property
    def graph_pass(self) -> Pass:
        plugins = registry.get_registry()
        for candidate in plugins.passes:
            if self.name in candidate.names:
                return replace(candidate, run=partial(candidate.run, **self.parameters))
        raise AssertionError(f"No installed pass is named {self.name}. Failed plugins: {plugins.failures}")

    def check_model(self, source: Model) -> None:
        model = _parse_model(source)
        if not self._check_results(model, list(_generate_feeds(model))):
            raise AssertionError(f"{self.name} did not change:\n{onnx.printer.to_text(model.graph)}")
        check_statelessness(self.graph_pass, model)
        for description, variant in generate_model_variants(model):
            try:
                self._check_results(variant, list(_generate_feeds(variant)))
            except AssertionError as error:
                raise AssertionError(f"{description}: {error}") from error

    def check_near_miss(self, source: Model) -> None:
        after = apply_checked_pass(self.graph_pass, _parse_model(source))
        if after:
            raise AssertionError(f"{self.name} turned a near miss into:\n{onnx.printer.to_text(after.graph)}")

    def check_random_graph(self, seed: int) -> None:
        graph = build_random_graph(seed)
        self._check_results(graph.model, graph.feeds)

    def check_release(self, source: Model) -> None:
        rewrite = create_rewrite(_parse_model(source))
        list(run_passes(rewrite, [self.graph_pass], 1))
        marker = weakref.ref(rewrite.model.graph.meta.setdefault("marker", np.empty(0)))  # A graph has no weakref.
        del rewrite
        gc.collect()
        if marker() is not None:
            raise AssertionError("lifetimes: the model and its weights are still referenced after the pass")

    def _check_results(self, before: onnx.ModelProto, runs: Sequence[Feeds]) -> bool:
        """Returns whether the pass changed the model. Feeds that the original rejects are skipped."""
        after = apply_checked_pass(self.graph_pass, before)
        if after is None:
            return False
        old = _create_session(before)
        new = _create_session(after)
        text = onnx.printer.to_text(after.graph)
        valid = [(feeds, results) for feeds in runs if isinstance(results := _try_run(old, feeds), list)]
        if not valid:
            raise AssertionError(f"The model runs on none of the random feeds: {_try_run(old, runs[0])}")
        for feeds, expected in valid:
            description = (
                f"the same results: from\n{text}\non { ({name: x.shape for name, x in feeds.items()}) }, output"
            )
            actual = _try_run(new, feeds)
            if isinstance(actual, Error):
                raise AssertionError(f"{description} was {actual!r}")
            assert_matches(actual, expected, self.tolerance, description)
        return True


def _parse_model(source: Model) -> onnx.ModelProto:
    if isinstance(source, str):
        return onnx.parser.parse_model(source if source.lstrip().startswith("<") else _HEADER + source)
    return source if isinstance(source, onnx.ModelProto) else tenonrt.to_proto(tenonrt.load_model(source))


def _create_session(model: onnx.ModelProto) -> tenonrt.InferenceSession:
    options = tenonrt.SessionOptions()
    options.graph_optimization_level = tenonrt.GraphOptimizationLevel.ORT_DISABLE_ALL
    return tenonrt.InferenceSession(model.SerializeToString(), options, [REFERENCE])


def _try_run(session: tenonrt.InferenceSession, feeds: Feeds) -> list[Any] | Error:
    try:
        return session.run(None, feeds)
    except Error as error:
        return error


def _generate_feeds(model: onnx.ModelProto) -> Iterator[Feeds]:
    """Yields dynamic dims that differ by name, are all 1 or 0, or are 1 in one input. A dim's name is only a hint."""
    inputs = {value.name: value.type.tensor_type for value in model.graph.input}
    names = sorted({dim.dim_param for tensor_type in inputs.values() for dim in tensor_type.shape.dim})
    default_sizes = {name: 2 + index for index, name in enumerate(names)}
    choices = [{}, {}, dict.fromkeys(inputs, 1), dict.fromkeys(inputs, 0), *({name: 1} for name in inputs)]
    for run, sizes in enumerate(choices):
        feeds = {}
        rng = np.random.default_rng(run)
        for name, tensor_type in inputs.items():
            dims = tensor_type.shape.dim
            shape = [
                dim.dim_value if dim.dim_value > 0 else sizes.get(name, default_sizes[dim.dim_param]) for dim in dims
            ]
            dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
            # Every other run suits logarithms, variances and divisors.
            feeds[name] = tensor(*shape, low=0.5 if run % 2 else -3).generate(dtype, rng)
        yield feeds
