"""`CPUExecutionProvider`: compiles whole partitions to machine code for the host processor."""

from __future__ import annotations

import importlib
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from tenonrt.plugin import hookimpl

if TYPE_CHECKING:
    from tenonrt.plugin import Provider, ProviderFactory, ProviderSettings

TENONRT_CONTRACT = 1
_PROVIDER_MODULE = "tenonrt_cpu.provider"


def _import_provider() -> None:
    importlib.import_module(_PROVIDER_MODULE)


def _create_provider(settings: ProviderSettings) -> Provider:
    """The driver is the same for every model, so it compiles during the import of the kernel generators."""
    from tenonrt_cpu.runtime.driver_entry import is_driver_loaded, preload_driver
    from tenonrt_cpu.target import get_target

    if _PROVIDER_MODULE not in sys.modules and not is_driver_loaded() and not get_target(settings.session):
        with suppress(Exception):  # The import below, or the first compile, reports it.
            preload_driver(_import_provider)
    from tenonrt_cpu.provider import CpuProvider

    return CpuProvider(settings)


@hookimpl
def tenonrt_providers() -> list[ProviderFactory]:
    from tenonrt.plugin import ProviderFactory

    factory = ProviderFactory(
        "CPUExecutionProvider", _create_provider, priority=20, fallback=True, thread_safe=True, cacheable=True
    )
    return [factory]
