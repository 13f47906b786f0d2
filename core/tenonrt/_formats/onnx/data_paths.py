"""Resolves the location of a data file, and refuses one outside the directories that a model may read.

onnx's own loader refuses the symbolic links that the Hugging Face cache is made of, so the rule is ours. A location
stays inside the data directory. A link leads only there, to the directory that the model file itself resolves to, or
to a blob of the Hugging Face cache that holds the model:

    <cache>/models--<name>/snapshots/<revision>/model.onnx_data    a link to the next
    <cache>/models--<name>/blobs/<etag>                            a file, or a link to the next
    <cache>/blobs/<first two digits>/<64 hexadecimal digits>       the store that all repositories share
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from tenonrt._formats.data_directory import DATA_DIRECTORY
from tenonrt._formats.format import ModelSource
from tenonrt.errors import InvalidGraph, NoSuchFile

_REPOSITORY_NAME = re.compile(r"(models|datasets|spaces|kernels)--.+")
_SHARED_BLOB_NAME = re.compile(r"[0-9a-f]{64}")


def get_data_directory(source: ModelSource, location: str) -> Path:
    """Returns the directory that `location` is relative to."""
    if source.data_directory is not None:
        return source.data_directory
    if source.path is None:
        raise InvalidGraph(
            f"The model keeps data in {location!r}, so load it from its path and not from bytes, "
            f"or set the config entry {DATA_DIRECTORY!r}."
        )
    return source.path.parent


def resolve_data_file(source: ModelSource, location: str) -> Path:
    """Returns the real path of the file at `location`."""
    directory = get_data_directory(source, location).resolve()
    is_configured = source.data_directory is not None
    description = "the configured data directory" if is_configured else "the model's directory"
    outside = InvalidGraph(f"The model's data file {location!r} lies outside {description} {str(directory)!r}.")
    relative_path = Path(os.path.normpath(location))
    if "\0" in location or relative_path.is_absolute() or ".." in relative_path.parts:
        raise outside
    target = Path(os.path.realpath(directory / relative_path))
    is_allowed = target.is_relative_to(directory) or _is_blob_of_repository(target, directory)
    if not is_allowed and not is_configured and source.path is not None:
        is_allowed = _is_stored_with_model(target, source.path.resolve())
    if not is_allowed:
        raise outside
    if not target.is_file():
        hint = f"Check the config entry {DATA_DIRECTORY!r}." if is_configured else "Keep it beside the model."
        raise NoSuchFile(f"The model's data file {str(directory / relative_path)!r} does not exist. {hint}")
    return target


def _is_stored_with_model(target: Path, model_file: Path) -> bool:
    if target.is_relative_to(model_file.parent) or _is_blob_of_repository(target, model_file.parent):
        return True
    cache = _find_cache_of_shared_blob(model_file)
    return cache is not None and cache == _find_cache_of_shared_blob(target)


def _is_blob_of_repository(target: Path, directory: Path) -> bool:
    """Whether `directory` is in a cached repository, and `target` is in its blobs or in its cache's shared store."""
    for ancestor in (directory, *directory.parents):
        repository = ancestor.parent
        if ancestor.name in ("snapshots", "blobs") and _REPOSITORY_NAME.fullmatch(repository.name):
            return target.parent == repository / "blobs" or _find_cache_of_shared_blob(target) == repository.parent
    return False


def _find_cache_of_shared_blob(path: Path) -> Path | None:
    """Returns the cache whose shared store has `path` as an entry, if there is one."""
    if _SHARED_BLOB_NAME.fullmatch(path.name) and path.parts[-3:-1] == ("blobs", path.name[:2]):
        return path.parents[2]
    return None
