"""Queries whether a provider claims a sample, without compiling or running it."""

from __future__ import annotations

import logging

from tenonrt import SessionOptions, errors
from tenonrt._planning.partitioner import NodeAssigner
from tenonrt._shapes.guards import ShapeEnv, use_shape_env
from tenonrt.plugin import Provider, ProviderSettings
from tenonrt_testing.recorder import get_factory
from tenonrt_testing.trials import build_typed_graph, get_constant_indices
from tenonrt_testing.variants import Variant

_LOG = logging.getLogger(__name__)


def start_provider(name: str) -> dict[str, Provider]:
    return {name: get_factory(name).start(ProviderSettings({}, SessionOptions(), _LOG))}


def is_claimed(variant: Variant, providers: dict[str, Provider]) -> bool:
    """Whether `providers` claim the node or its whole expansion, with static shapes and constant later operands."""
    model = variant.build_model(constants=[index for index in get_constant_indices(variant.sample) if index])
    try:
        with use_shape_env(ShapeEnv({})):
            graph = build_typed_graph(model)
            return all(name for _, name in NodeAssigner(graph, providers, _LOG).assign(graph.nodes, list(providers)))
    except errors.NotImplemented:
        return False
