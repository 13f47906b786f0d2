"""Lists the corpus's models by importing every group's builders."""

import importlib
import pkgutil

from tests.benchmarks.corpus import builders
from tests.benchmarks.corpus.registry import MODELS

GROUPS = [module.name for module in pkgutil.iter_modules(builders.__path__)]
for _group in GROUPS:
    importlib.import_module(f"{builders.__name__}.{_group}")


def select_models(names):
    """Returns the models that `names` selects by their own name or their group's, or all if `names` is empty."""
    selected = {}
    for name in names or GROUPS:
        matches = {model.name: model for model in MODELS.values() if name in (model.name, model.group)}
        if not matches:
            choices = f"The groups are {', '.join(GROUPS)}. The models are {', '.join(MODELS)}."
            raise LookupError(f"There is no model or group {name}. {choices}")
        selected |= matches
    return list(selected.values())
