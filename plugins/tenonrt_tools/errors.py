"""The exit codes of the `tenonrt` command, and the exception that carries one."""

from enum import IntEnum


class ExitCode(IntEnum):
    CHECK_FAILED = 1
    """The command completed, and found an error in the model or a mismatch between outputs."""
    BAD_INPUT = 2
    """An option, a file or a feed is invalid. Typer's usage errors have this code too."""
    BAD_MODEL = 3
    """The file is not a model, or violates the ONNX specification."""
    FAILED = 4
    """No installed plugin can run the model, or the command failed at run time."""


class CommandError(Exception):
    """An error that is printed as one line. `message` names the subject, the cause and the remedy."""

    def __init__(self, message: str, exit_code: ExitCode = ExitCode.BAD_INPUT) -> None:
        super().__init__(message)
        self.exit_code = exit_code
