"""Reports a failure of a code generator to the core, which then runs the nodes with simpler kernels or elsewhere."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tenonrt.errors import CompileError, Error


@contextmanager
def report_generator_failures() -> Iterator[None]:
    """Raises `CompileError` for a compiler bug. Model errors, `MemoryError` and `OSError` propagate unchanged."""
    try:
        yield
    except (Error, MemoryError, OSError):
        raise
    except Exception as error:
        raise CompileError(repr(error)) from error
