"""Runs samples on a provider, and checks their shape rules against the real results."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

import tenonrt
from tenonrt import errors
from tenonrt._graph.scope import Scope
from tenonrt._graph.shape_inference import TypedGraph, get_declared_type, infer_graph, make_axis_symbol
from tenonrt._plugins import registry
from tenonrt._shapes.guards import ShapeEnv, use_shape_env
from tenonrt.dims import substitute
from tenonrt.plugin import TensorType
from tenonrt_testing.comparison import assert_matches
from tenonrt_testing.oracles import compute_expected_outputs
from tenonrt_testing.sample import Sample
from tenonrt_testing.variants import Variant, generate_variants

_get_expected_outputs = lru_cache(maxsize=1)(compute_expected_outputs)


@dataclass(frozen=True)
class Trial:
    """One test case: a variant with static or symbolic dims, and with some operands as initializers."""

    variant: Variant
    symbolic: bool
    constants: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{self.variant}, {'symbolic' if self.symbolic else 'fixed'} sizes, initializers {list(self.constants)}"

    def check(self, provider: str, options: tenonrt.SessionOptions | None = None) -> None:
        sample = self.variant.sample
        feeds = self.variant.build_feeds(self.constants)
        model = self.variant.build_model(symbolic=self.symbolic, constants=self.constants)
        try:
            outputs = tenonrt.InferenceSession(model.SerializeToString(), options, [provider]).run(None, feeds)
        except errors.Error as error:
            # A RuntimeException is an unintended failure inside an operator, not a validation error.
            if (
                sample.error_pattern
                and re.search(sample.error_pattern, str(error))
                and type(error) is not errors.RuntimeException
            ):
                return
            raise
        if sample.error_pattern:
            raise AssertionError(f"it ran, but must be refused with {sample.error_pattern!r}")
        assert_matches(outputs, _get_expected_outputs(self.variant), sample.tolerance)
        _check_shape_rule(model, feeds, outputs)


def trials_of(samples: Iterable[Sample]) -> list[Trial]:
    return [
        Trial(variant, symbolic, constants)
        for sample in samples
        for variant in generate_variants(sample)
        for symbolic, constants in itertools.product((False, True), sorted({(), get_constant_indices(sample)}))
    ]


def check_trials(trials: Sequence[Trial], provider: str, options: tenonrt.SessionOptions | None = None) -> None:
    """Runs them all, and then raises one `AssertionError` that lists each variant that failed."""
    failures: dict[Variant, str] = {}
    for trial in trials:
        try:
            trial.check(provider, options)
        except (AssertionError, errors.Error) as error:
            failures.setdefault(trial.variant, f"{trial}\n    {type(error).__name__}: {error}")
    if failures:
        raise AssertionError("\n".join([f"{len(failures)} failed on {provider}:", *list(failures.values())[:20]]))


def get_constant_indices(sample: Sample) -> tuple[int, ...]:
    """Returns the operands that may be initializers: each tensor but the first, and the first if it is a literal."""
    return tuple(
        index
        for index, operand in enumerate(sample.operands)
        if operand and not operand.is_sequence and (index or operand.is_literal)
    )


def build_typed_graph(model: onnx.ModelProto) -> TypedGraph:
    loaded = ir.from_proto(model)
    nodes = Scope.from_model(loaded, registry.get_registry().operators).bind_nodes(loaded.graph)
    return infer_graph(nodes, {value: get_declared_type(value) for value in loaded.graph.inputs})


def _check_shape_rule(model: onnx.ModelProto, feeds: dict[str, Any], outputs: Sequence[Any]) -> None:
    """Infers as a pass does, with no guards, and as a plan does, with the feeds' dims as hints."""
    sizes = {
        make_axis_symbol(ir.Value(name=name), axis): size
        for name, feed in feeds.items()
        for axis, size in enumerate(getattr(feed, "shape", ()))
    }
    for shape_env in (None, ShapeEnv(sizes)):
        with use_shape_env(shape_env):
            (node,) = build_typed_graph(model).nodes
        for inferred, output in zip(node.output_types, outputs):
            if inferred is not None and isinstance(output, np.ndarray):
                shape = [substitute(dim, sizes) for dim in inferred.shape]
                differs = any(isinstance(dim, int) and dim != size for dim, size in zip(shape, output.shape))
                if differs or (inferred.dtype, inferred.ndim) != (output.dtype, output.ndim):
                    raise AssertionError(
                        f"the shape rule gave {inferred}, here {shape}, for {TensorType.from_array(output)}"
                    )
