"""Creates a session from a `SessionConfig`, and runs it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tenonrt import (
    Fail,
    GraphOptimizationLevel,
    InferenceSession,
    SessionOptions,
    SparseTensor,
    get_all_providers,
    set_seed,
)
from tenonrt_tools.config import LevelName, SessionConfig
from tenonrt_tools.errors import CommandError
from tenonrt_tools.progress import show_elapsed_time

OPTIMIZATION_LEVELS: dict[LevelName, GraphOptimizationLevel] = {
    "none": GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": GraphOptimizationLevel.ORT_ENABLE_ALL,
}


def create_session(model: Path, config: SessionConfig, options: SessionOptions | None = None) -> InferenceSession:
    """`options` replaces those built from `config`. A provider that fails raises, and is not skipped."""
    options = options or build_session_options(config)
    with show_elapsed_time(f"Loading and compiling {Path(model).name}"):
        return InferenceSession(model, options, parse_providers(config), enable_fallback=False)


def build_session_options(config: SessionConfig) -> SessionOptions:
    options = SessionOptions(
        intra_op_num_threads=config.threads, graph_optimization_level=OPTIMIZATION_LEVELS[config.level]
    )
    try:
        for library in config.libraries or ():
            options.register_custom_ops_library(library)
    except Fail as error:
        raise CommandError(str(error)) from None
    return options


def run_session(
    session: InferenceSession, output_names: Sequence[str] | None, feeds: Mapping[str, Any], seed: int
) -> dict[str, Any]:
    """Returns the values of `output_names`, or of all outputs, by name. Sparse tensors are converted to dense."""
    output_names = output_names or [arg.name for arg in session.get_outputs()]
    set_seed(seed)
    outputs = zip(output_names, session.run(output_names, feeds))
    return {name: value.to_dense() if isinstance(value, SparseTensor) else value for name, value in outputs}


def parse_providers(config: SessionConfig) -> list[tuple[str, dict[str, str]]]:
    """Returns the `providers` argument of `InferenceSession`: each provider's full name and options."""
    return [_parse_provider(text) for text in config.providers or ()]


def _parse_provider(text: str) -> tuple[str, dict[str, str]]:
    name, *assignments = text.split(",")
    provider = find_provider(name)
    if provider is None:
        short_names = ", ".join(map(to_short_name, get_all_providers()))
        raise CommandError(f"There is no provider {name!r}. The providers are {short_names}.")
    options = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise CommandError(f"{assignment!r} is not a valid provider option. Write {name},KEY=VALUE.")
        options[key] = value
    return provider, options


def find_provider(name: str) -> str | None:
    """Returns the full name of the installed provider that `name` denotes, ignoring case and punctuation.

    `acme-npu` finds `AcmeNpuExecutionProvider`. Of several matches, one with the same punctuation has priority.
    """
    for normalize in (to_short_name, _normalize_provider_name):
        providers = {normalize(provider): provider for provider in get_all_providers()}
        if normalize(name) in providers:
            return providers[normalize(name)]
    return None


def to_short_name(provider: str) -> str:
    return provider.replace("ExecutionProvider", "").lower()


def _normalize_provider_name(name: str) -> str:
    return re.sub(r"[-_.]", "", name).lower().replace("executionprovider", "")
