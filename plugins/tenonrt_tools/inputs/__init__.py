"""Builds a run's feeds: those that the user supplied, and synthetic ones for the other inputs."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from tenonrt import load_model
from tenonrt_tools.config import InputConfig
from tenonrt_tools.errors import CommandError
from tenonrt_tools.inputs.reader import read_feeds
from tenonrt_tools.inputs.shapes import ShapeResolver
from tenonrt_tools.inputs.synthetic import FeedGenerator
from tenonrt_tools.terminal import format_list, print_to_stderr
from tenonrt_tools.values import describe_type


def build_feeds(model_path: Path, config: InputConfig, *, allow_partial: bool = True) -> dict[str, Any]:
    """If `allow_partial` is False, `config.sources` must be empty or supply every required input."""
    supplied_feeds, synthetic_feeds = read_and_generate_feeds(model_path, config, allow_partial=allow_partial)
    return supplied_feeds | synthetic_feeds


def read_and_generate_feeds(
    model_path: Path, config: InputConfig, *, allow_partial: bool = True
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the feeds of `config.sources`, and the synthetic feeds."""
    inputs = {value.name or "": value for value in load_model(model_path).graph.inputs}
    feeds = read_feeds(config.sources or (), inputs)
    shape_resolver = ShapeResolver(inputs, config.dims or (), config.shapes or (), feeds)
    missing_names = [name for name, value in inputs.items() if name not in feeds and _is_required(value)]
    if not missing_names:
        return feeds, {}
    if config.sources and not allow_partial:
        raise CommandError(f"The inputs {missing_names} are missing. Supply them with --input, or pass --make-rest.")
    generator = FeedGenerator(shape_resolver, np.random.default_rng(config.seed))
    synthetic_feeds = {name: generator.generate_feed(inputs[name]) for name in missing_names}
    descriptions = [f"{name} {describe_type(feed)}" for name, feed in synthetic_feeds.items()]
    print_to_stderr(f"Generated {format_list(descriptions, 5)}. Change that with --dim, --shape or --input.")
    return feeds, synthetic_feeds


def _is_required(value: ir.Value) -> bool:
    return not value.is_initializer() and not isinstance(value.type, ir.OptionalType)
