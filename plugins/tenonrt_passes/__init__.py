"""Graph rewrites that hold for any provider."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tenonrt.plugin import hookimpl

if TYPE_CHECKING:
    from tenonrt.plugin import Pass

TENONRT_CONTRACT = 1


@hookimpl
def tenonrt_passes() -> list[Pass]:
    from tenonrt_passes.catalog import list_passes

    return list_passes()
