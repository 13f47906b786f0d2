"""Builds the missing models of one environment: `python -m tests.benchmarks.corpus.build ENVIRONMENT [NAME...]`."""

import importlib
import importlib.util
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np

from tests.benchmarks.corpus.catalog import select_models
from tests.benchmarks.corpus.registry import MODEL_FILE_NAME, save_feed_sets


def seed_generators():
    np.random.seed(0)
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch").manual_seed(0)


def build_model(model):
    """`model.directory` appears only once it is complete."""
    model.directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=model.directory.parent) as temporary_directory:
        directory = Path(temporary_directory, model.name)
        directory.mkdir()
        seed_generators()
        save_feed_sets(directory, model.build(directory / MODEL_FILE_NAME))
        directory.rename(model.directory)


def build_missing_models(environment, names):
    """Returns the names of the models whose builders failed."""
    failed_names = []
    for model in select_models(names):
        if model.environment != environment or model.directory.exists():
            continue
        print(f"Building {model.name}", file=sys.stderr, flush=True)
        try:
            build_model(model)
        except Exception:
            traceback.print_exc()
            failed_names.append(model.name)
    return failed_names


if __name__ == "__main__":
    failed_names = build_missing_models(sys.argv[1], sys.argv[2:])
    if failed_names:
        raise SystemExit(f"These models were not built: {', '.join(failed_names)}")
