"""A provider's answer to the offer of a node."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Claim:
    """Whether a provider supports a node: `Claim()` if it does, and otherwise `Claim("reason")`, which users see."""

    refusal: str | None = None
