"""The cases of the sweep. Each module here has `list_cases(size)`, which gives the same names for every size."""

import importlib
import pkgutil
from functools import cache

from tests.benchmarks.sweep.case import SIZES


@cache
def get_cases(size_name):
    """Returns the cases by name, in alphabetical order."""
    cases = {}
    for module in pkgutil.iter_modules(__path__):
        for case in importlib.import_module(f"{__name__}.{module.name}").list_cases(SIZES[size_name]):
            if case.name in cases:
                raise ValueError(f"Two cases are named {case.name}. Give one of them a variant.")
            cases[case.name] = case
    return dict(sorted(cases.items()))
