"""Runs a pass on one model, and checks the contract after each step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray

import tenonrt
from tenonrt._plugins import registry
from tenonrt._plugins.pass_manager import run_passes
from tenonrt.plugin import Error, Node, Pass, Rewrite, TensorType, graphs_in
from tenonrt_testing.comparison import EXACT, assert_matches
from tenonrt_testing.lockstep import run_in_lockstep

_MAX_ROUNDS = 20


def apply_checked_pass(graph_pass: Pass, proto: onnx.ModelProto) -> onnx.ModelProto | None:
    """Returns the rewritten model, or None if it is unchanged. An `AssertionError` names the violated rule."""
    rewrite = create_rewrite(proto)
    weights = [(array, array.copy()) for array in _iterate_weights(rewrite.model)]
    try:
        changed = _run_to_fixed_point(replace(graph_pass, run=partial(_run_checked_step, graph_pass)), rewrite)
    except Error as error:
        raise AssertionError(str(error.__cause__ if isinstance(error.__cause__, AssertionError) else error)) from error
    for array, original in weights:
        assert_matches(array, original, EXACT, "inputs left unchanged: a weight, which sessions may share,")
    return tenonrt.to_proto(rewrite.model) if changed else None


def check_statelessness(graph_pass: Pass, proto: onnx.ModelProto) -> None:
    """Checks that the pass keeps no state: sessions share one pass, on any number of threads."""

    def apply(rewrite: Rewrite) -> onnx.ModelProto | str:
        try:
            _run_to_fixed_point(graph_pass, rewrite)
            return tenonrt.to_proto(rewrite.model)
        except Exception as error:
            return repr(error)

    first = apply(create_rewrite(proto))
    if apply(create_rewrite(proto)) != first:
        raise AssertionError("no state between calls: it makes something else of the same model the second time")
    if run_in_lockstep(partial(apply, create_rewrite(proto)), partial(apply, create_rewrite(proto))) != [first, first]:
        raise AssertionError("re-entrancy: it makes something else of a model while it works on another")


def create_rewrite(proto: onnx.ModelProto) -> Rewrite:
    return Rewrite(tenonrt.load_model(proto), registry.get_registry().operators)


def _run_to_fixed_point(graph_pass: Pass, rewrite: Rewrite) -> bool:
    """Returns whether the model changed. An on-request pass runs once."""
    for round_index in range(_MAX_ROUNDS):
        changed = bool(list(run_passes(rewrite, [graph_pass], 1)))
        if not changed or graph_pass.level is None:
            return changed or round_index > 0
    raise AssertionError(f"settling: it still finds something to change after {_MAX_ROUNDS} rounds")


def _run_checked_step(graph_pass: Pass, rewrite: Rewrite, *node: Node) -> bool:
    list(rewrite.walk())  # Now every type is cached, and can go stale.
    before = tenonrt.to_proto(rewrite.model)
    reported_change = graph_pass.run(rewrite, *node)
    try:
        tenonrt.check_model(rewrite.model)
    except Error as error:
        raise AssertionError(f"a valid model: {error}") from None
    after = tenonrt.to_proto(rewrite.model)
    if bool(reported_change) != (after != before):
        raise AssertionError(
            f"honest answers: it gave {reported_change}, but changed {'nothing' if reported_change else 'the model'}"
        )
    if graph_pass.level is not None and _get_interface(after) != _get_interface(before):
        raise AssertionError(f"the same interface: it turned {_get_interface(before)} into {_get_interface(after)}")
    if reported_change and graph_pass.keeps_types:
        for cached, reinferred in zip(rewrite.walk(), Rewrite(rewrite.model, rewrite.operators).walk()):
            if _is_stale(cached, reinferred):
                raise AssertionError(
                    f"keeps_types: what is known of {reinferred} is out of date. Call rewrite.forget on it"
                )
    return reported_change


def _get_interface(model: onnx.ModelProto) -> list[list[str]]:
    return [[value.name for value in values] for values in (model.graph.input, model.graph.output)]


def _is_stale(cached: Node, reinferred: Node) -> bool:
    old, new = (
        (node.op_type, node.domain, node.outputs, [x for x, _ in node.raw_attributes.values()])
        for node in (cached, reinferred)
    )
    return old != new or any(
        a and b and _are_contradictory(a, b) for a, b in zip(cached.output_types, reinferred.output_types)
    )


def _are_contradictory(a: TensorType, b: TensorType) -> bool:
    static_pairs = [pair for pair in zip(a.shape, b.shape) if all(isinstance(dim, int) for dim in pair)]
    return (a.dtype, a.ndim) != (b.dtype, b.ndim) or any(x != y for x, y in static_pairs)


def _iterate_weights(model: ir.Model) -> Iterator[NDArray[Any]]:
    for graph in graphs_in(model.graph):
        yield from (value.const_value.numpy() for value in graph.initializers.values() if value.const_value is not None)
