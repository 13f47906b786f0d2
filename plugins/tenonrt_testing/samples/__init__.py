"""The samples of the operators that tenonrt ships. Each module here lists a family of them as `SAMPLES`."""

import importlib
import pkgutil

from tenonrt_testing.sample import Sample


def get_samples_by_operator() -> dict[str, list[Sample]]:
    """The keys are like "logic-Equal"."""
    table: dict[str, list[Sample]] = {}
    for module in pkgutil.iter_modules(__path__):
        for sample in importlib.import_module(f"{__name__}.{module.name}").SAMPLES:
            table.setdefault(f"{module.name}-{sample.op_type}", []).append(sample)
    return table
