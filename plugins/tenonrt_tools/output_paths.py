"""Validates an output path before a command starts to compute."""

from collections.abc import Sequence
from pathlib import Path

from tenonrt.errors import InvalidArgument, NoSuchFile


def validate_output_path(path: Path | None, source: Path, suffixes: Sequence[str] = ()) -> None:
    """`source` is the input file or directory, which must stay unchanged. Empty `suffixes` allow any name."""
    if path is None:
        return
    if suffixes and path.suffix.lower() not in suffixes:
        raise InvalidArgument(f"The name {str(path)!r} must end in {' or '.join(suffixes)}.")
    target = path.resolve() if path.is_symlink() else path
    if not target.parent.is_dir():
        raise NoSuchFile(f"There is no directory {str(target.parent)!r} to write {target.name!r} in.")
    if target.is_dir():
        raise InvalidArgument(f"{str(path)!r} is a directory. Name a file.")
    if source.exists() and _is_part_of(path, source):
        raise InvalidArgument(f"Writing {str(path)!r} would change the input {str(source)!r}. Name another file.")


def _is_part_of(path: Path, source: Path) -> bool:
    if path.exists() and path.samefile(source):
        return True
    # A symbolic link inside a source directory is part of the data set, wherever it points.
    locations = (path.resolve(), path.parent.resolve())
    return any(location.is_relative_to(source.resolve()) for location in locations)
