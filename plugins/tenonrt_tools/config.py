"""The values of the option groups that several commands share. `tenonrt --help` imports this, so it is plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

LevelName = Literal["none", "basic", "extended", "all"]


@dataclass(frozen=True)
class SessionConfig:
    """The unparsed session options. `sessions.create_session` applies them."""

    providers: Sequence[str] | None = None
    threads: int = 0
    level: LevelName = "all"
    libraries: Sequence[str] | None = None


@dataclass(frozen=True)
class InputConfig:
    """The unparsed input options. `inputs.build_feeds` applies them."""

    sources: Sequence[str] | None = None
    dims: Sequence[str] | None = None
    shapes: Sequence[str] | None = None
    seed: int = 0
