"""`tenonrt explain --dump-ir`. The providers write the files; this checks the directory and reports the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenonrt_loops.dump import DumpDirectory
from tenonrt_tools.terminal import print_to_stderr


@contextmanager
def report_ir_dump(directory: Path | None) -> Iterator[None]:
    if directory is None:
        yield
        return
    DumpDirectory(directory)  # Raises for an unusable directory before the model is compiled.
    previous_entries = set(directory.iterdir())
    yield
    new_names = sorted(path.name for path in set(directory.iterdir()) - previous_entries)
    if new_names:
        print_to_stderr(f"Wrote the compiler stages to {directory}, from {new_names[0]} on.")
    else:
        print_to_stderr(f"Wrote nothing to {directory}, as neither the CPU nor the CUDA provider compiled a node.")
