"""Checks a random graph on feeds that hold NaN, an infinity or an outlier."""

from __future__ import annotations

import dataclasses

import numpy as np

from tenonrt import GraphOptimizationLevel
from tenonrt_testing.comparison import assert_matches
from tenonrt_testing.random_graphs import GRAPH_TOLERANCE, RandomGraph

_REFERENCE = "ReferenceExecutionProvider"
_UNOPTIMIZED = GraphOptimizationLevel.ORT_DISABLE_ALL
NON_FINITE_VALUES = (np.nan, np.inf, -np.inf)
OUTLIERS = (-9999.0, 1e20, float(np.finfo(np.float32).min))


def insert_values(graph: RandomGraph, values: tuple[float, ...], seed: int) -> RandomGraph:
    """`graph` with a run for each of its runs and each of `values`, in which one fed element has that value."""
    generator = np.random.default_rng(seed)
    runs = []
    for value in values:
        for feeds in graph.feeds:
            name = list(feeds)[generator.integers(len(feeds))]
            feed = feeds[name].copy()
            if feed.size:
                feed.flat[generator.integers(feed.size)] = value
            runs.append(feeds | {name: feed})
    return dataclasses.replace(graph, feeds=runs)


def check_outlier_isolation(graph: RandomGraph, provider: str, seed: int) -> None:
    """An output element that an outlier leaves unchanged on the reference provider must be right on `provider`.

    The other elements are not compared, as their rounding errors scale with the outlier.
    """
    clean = graph.run(_REFERENCE, _UNOPTIMIZED) * len(OUTLIERS)
    spoiled = insert_values(graph, OUTLIERS, seed)
    expected = spoiled.run(_REFERENCE, _UNOPTIMIZED)
    actual = spoiled.run(provider, GraphOptimizationLevel.ORT_ENABLE_ALL)
    for run_index, outputs in enumerate(zip(actual, expected, clean, strict=True)):
        for output_index, (result, reference, baseline) in enumerate(zip(*outputs, strict=True)):
            is_unchanged = np.asarray(reference == baseline)
            what = f"{graph.model.graph.name} on {provider}: output {output_index} of run {run_index}"
            assert_matches(result[is_unchanged], reference[is_unchanged], GRAPH_TOLERANCE, what)
