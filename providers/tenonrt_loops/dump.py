"""The directory that the config entry `tenonrt.dump_ir_directory` fills with the stages of each compile."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tenonrt.errors import InvalidArgument

DUMP_IR_DIRECTORY_KEY = "tenonrt.dump_ir_directory"
_NUMBERED_NAME = re.compile(r"([0-9]{3,})-")


class DumpDirectory:
    """Numbers its entries in order of creation, after any that are there. It never replaces or removes a file.

    The names of entries must come from the compiler, and never from a model.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with _report_os_errors(path):
            path.mkdir(parents=True, exist_ok=True)
            if not os.access(path, os.W_OK | os.X_OK):
                raise PermissionError("Permission denied")

    def write_file(self, name: str, text: str) -> Path:
        def create_file(path: Path) -> None:
            with path.open("x", encoding="utf-8", errors="backslashreplace") as stream:
                stream.write(text)

        return self._create_entry(name, create_file)

    def create_subdirectory(self, name: str) -> DumpDirectory:
        return DumpDirectory(self._create_entry(name, Path.mkdir))

    def _create_entry(self, name: str, create_exclusively: Callable[[Path], None]) -> Path:
        with _report_os_errors(self.path):
            matches = filter(None, map(_NUMBERED_NAME.match, os.listdir(self.path)))
            numbers = itertools.count(max((int(match[1]) + 1 for match in matches), default=0))
            while True:
                path = self.path / f"{next(numbers):03}-{name}"
                with suppress(FileExistsError):  # Another session may be dumping to the same directory.
                    create_exclusively(path)
                    return path


@contextmanager
def _report_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # ValueError is for a null byte in the path.
        cause = "it is not a directory" if isinstance(error, FileExistsError) else getattr(error, "strerror", None)
        raise InvalidArgument(
            f"The IR cannot be dumped to {str(path)!r}: {cause or error}. Name a directory that this user can write to."
        ) from error
