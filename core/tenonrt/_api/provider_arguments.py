"""onnxruntime's function for normalizing a session's `providers` and `provider_options`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tenonrt._planning.provider_selection import ProviderList, parse_provider_requests


def check_and_normalize_provider_args(
    providers: ProviderList | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
    available_provider_names: Sequence[str],
) -> tuple[list[str], list[dict[str, str]]]:
    """Returns the distinct provider names, and their options as strings. It warns of each unavailable name."""
    if providers is None:
        return [], []
    requests = parse_provider_requests(providers, provider_options)
    for name in requests:
        if name not in available_provider_names:
            warnings.warn(f"The provider {name!r} is not among {list(available_provider_names)}.", stacklevel=2)
    return list(requests), list(map(dict, requests.values()))
