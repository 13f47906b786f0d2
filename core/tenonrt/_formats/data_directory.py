"""The config entry for the directory of a model's data files."""

from __future__ import annotations

import copy
from typing import Protocol

from tenonrt._support.file_identity import get_absolute_path

DATA_DIRECTORY = "session.model_external_initializers_file_folder_path"
"""The config entry that names the directory of a model's data files."""


class _Configurable(Protocol):
    def get_config_entry(self, key: str, /) -> str: ...

    def add_session_config_entry(self, key: str, value: str, /) -> None: ...


def resolve_data_directory[Options: _Configurable](options: Options) -> Options:
    """Returns a copy of `options` in which that directory is absolute, since the working directory may change."""
    options = copy.copy(options)
    directory = options.get_config_entry(DATA_DIRECTORY)
    if directory:
        options.add_session_config_entry(DATA_DIRECTORY, get_absolute_path(directory))
    return options
