"""Scores a data set of any size, in this process or on a Dask cluster. The entry point is `score`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tenonrt_tools.batch.extras import require_extra

if TYPE_CHECKING:
    from tenonrt_tools.batch.job import CsvFormat, Summary, score

__all__ = ["CsvFormat", "Summary", "score"]


def __getattr__(name: str) -> Any:
    """Defers the import of pyarrow, which is optional, so that its absence raises an error that names the extra."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("batch", "pyarrow")
    return getattr(import_module(f"{__name__}.job"), name)
