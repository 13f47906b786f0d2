"""The operators of the `com.microsoft` domain that converters, quantizers and onnxruntime's optimizers write."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING

from tenonrt.plugin import hookimpl

if TYPE_CHECKING:
    from tenonrt.plugin import Operator

TENONRT_CONTRACT = 1


@hookimpl
def tenonrt_operators() -> list[Operator]:
    from tenonrt.plugin import operators_in

    module_names = [module.name for module in pkgutil.walk_packages(__path__, f"{__name__}.")]
    return operators_in(*map(importlib.import_module, module_names))
