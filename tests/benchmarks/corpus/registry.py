"""Describes the corpus's models and their cached files. Every converter's environment imports this module."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.benchmarks import models

MODEL_FILE_NAME = "model.onnx"
FEEDS_FILE_NAME = "feeds.npz"


@dataclass(frozen=True)
class CorpusModel:
    name: str
    group: str
    environment: str
    """The builder runs in `.venv-corpus-ENVIRONMENT`, which has `requirements/ENVIRONMENT.txt`."""
    build: Callable
    """Writes the model to its `path` argument, and returns a list of feed sets."""
    split_detections: Callable | None = None
    """Maps a run's outputs to arrays that have one row for each detection. The first array has the boxes."""
    unquantized_model: str | None = None
    """The float model against which the accuracy of a quantized one is measured. It takes the same feeds."""

    @property
    def directory(self):
        return models.MODEL_DIRECTORY / "corpus" / self.name

    @property
    def path(self):
        return self.directory / MODEL_FILE_NAME


MODELS = {}


def register_model(environment, **fields):
    """Decorates `build_NAME(path)`. The name of the function's module is the model's group."""

    def register(function):
        name = function.__name__.removeprefix("build_")
        group = function.__module__.rpartition(".")[2]
        MODELS[name] = CorpusModel(name, group, environment, function, **fields)
        return function

    return register


def save_feed_sets(directory, feed_sets):
    """Stores each array under the key `SET_INDEX/INPUT_NAME`, and strings as Unicode arrays, which need no pickle."""
    arrays = {}
    for index, feeds in enumerate(feed_sets):
        for name, value in feeds.items():
            array = np.asarray(value, order="C")
            arrays[f"{index}/{name}"] = array.astype(str) if array.dtype == object else array
    np.savez(directory / FEEDS_FILE_NAME, **arrays)


def load_feed_sets(directory):
    feeds_by_index = {}
    with np.load(directory / FEEDS_FILE_NAME) as arrays:
        for key, array in arrays.items():
            index, _, name = key.partition("/")
            feeds_by_index.setdefault(index, {})[name] = array.astype(object) if array.dtype.kind == "U" else array
    return list(feeds_by_index.values())
