"""The status line of a long load."""

import io
import sys
import time

import pytest

from tenonrt_tools import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_an_escaped_line_that_is_erased_after_an_error(monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0.001)
    with pytest.raises(KeyError), progress.show_elapsed_time("a\nb"):
        while not terminal.getvalue():
            time.sleep(0.001)
        raise KeyError
    *lines, blank_line, remainder = terminal.getvalue().split("\r")
    assert lines[0] == r"a\nb: 0 s"
    assert (blank_line, remainder) == (" " * len(lines[-1]), "")


def test_a_pipe_gets_nothing(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0.001)
    with progress.show_elapsed_time("model"):
        time.sleep(0.05)
    assert capsys.readouterr().err == ""
