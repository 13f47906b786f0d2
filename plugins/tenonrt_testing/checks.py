"""A single conformance test."""

from collections.abc import Callable
from dataclasses import dataclass

from tenonrt.plugin import Error


@dataclass(frozen=True)
class Check:
    """Calling it raises `AssertionError` on failure, or `unittest.SkipTest` if no input applies."""

    name: str
    run: Callable[[], None]

    def __call__(self) -> None:
        try:
            self.run()
        except Error as error:
            raise AssertionError(f"{type(error).__name__}: {error}") from error

    def __str__(self) -> str:
        return self.name
