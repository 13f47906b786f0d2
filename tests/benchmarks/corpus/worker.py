"""Functions that a worker process calls with its `Runtime`. This module imports no library."""

import os
import sys
from pathlib import Path

from tenonrt_tools.commands.bench.workers import time_call

SOURCE_DIRECTORIES = ("core", "custom_ops", "plugins", "providers")


def get_process_id(runtime):
    return os.getpid()


def import_library(runtime, library, source_tree, cache_directory):
    """Imports `library` from `source_tree`, or from the installed packages if that is None."""
    if source_tree:
        sys.path[:0] = [str(source_tree / name) for name in SOURCE_DIRECTORIES]
    runtime.import_runtime(library, cache_directory)


def check_module_origins(runtime, source_tree):
    """The installed tree would silently provide a package that `source_tree` lacks."""
    for name, module in sys.modules.items():
        is_measured_package = name.startswith("tenonrt") and "." not in name and name != "tenonrt_tools"
        if is_measured_package and not Path(module.__file__).is_relative_to(source_tree):
            raise ImportError(f"{name} was imported from {module.__file__}, which is outside {source_tree}")


def time_run(runtime, feeds):
    return time_call(runtime.run, feeds)
