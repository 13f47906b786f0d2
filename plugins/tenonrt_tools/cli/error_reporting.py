"""Turns an expected exception into one line on stderr and an exit code."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from tenonrt_tools.errors import CommandError, ExitCode
from tenonrt_tools.terminal import escape_unprintable, print_to_stderr


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_unprintable(f"{record.levelname.capitalize()}: {record.getMessage()}")


@contextmanager
def report_errors() -> Iterator[None]:
    """Decorates a command. An exception of any other class is a bug in tenonrt, and keeps its traceback."""
    from tenonrt import errors

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may have characters that stdout cannot encode.
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    logger = logging.getLogger("tenonrt")
    logger.addHandler(handler)
    try:
        yield
    except BrokenPipeError:
        raise  # Typer exits without a message.
    except (CommandError, errors.Error, OSError, MemoryError) as error:
        print_to_stderr(f"Error: {_format_error(error)}")
        raise typer.Exit(_get_exit_code(error)) from None
    finally:
        logger.removeHandler(handler)


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return f"There is not enough memory. {error}" if isinstance(error, MemoryError) else str(error)


def _get_exit_code(error: Exception) -> ExitCode:
    from tenonrt import errors

    match error:
        case CommandError():
            return error.exit_code
        case errors.InvalidArgument() | errors.NoSuchFile() | OSError():
            return ExitCode.BAD_INPUT
        case errors.InvalidProtobuf() | errors.InvalidGraph():
            return ExitCode.BAD_MODEL
    return ExitCode.FAILED
