"""Logging. Everything goes to the logger "tenonrt", through a child for each session or run."""

from __future__ import annotations

import logging

from tenonrt._config.settings import RunOptions, SessionSettings, validate_option

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)
_ROOT = logging.getLogger("tenonrt")
_SESSIONS = logging.getLogger("tenonrt.session")
_default_verbosity = 0


class _UnregisteredLogger(logging.Logger):
    """It is not registered with the logging module, so it is freed with its session."""

    def isEnabledFor(self, level: int) -> bool:
        """The inherited answer is cached, and `setLevel` clears the caches of registered loggers only."""
        return level >= self.getEffectiveLevel() and level > self.manager.disable


def set_default_logger_severity(severity: int) -> None:
    """0 verbose, 1 info, 2 warning, 3 error, 4 fatal. It is the level of the logger "tenonrt"."""
    _set_severity(_ROOT, validate_option("default severity", severity))


def set_default_logger_verbosity(verbosity: int) -> None:
    global _default_verbosity
    _default_verbosity = validate_option("log_verbosity_level", verbosity)


def get_session_logger(options: SessionSettings) -> logging.Logger:
    return get_child_logger(_SESSIONS, options)


def get_child_logger(parent: logging.Logger, options: SessionSettings | RunOptions) -> logging.Logger:
    """A child of `parent` if the options have a name or a severity of their own, or else `parent` itself."""
    if not options.logid and options.log_severity_level < 0:
        return parent
    log = _UnregisteredLogger(f"{parent.name}.{options.logid}" if options.logid else parent.name)
    log.parent = parent
    if options.log_severity_level >= 0:
        _set_severity(log, options.log_severity_level)
    return log


def get_verbosity(session: SessionSettings, run: RunOptions) -> int:
    return run.log_verbosity_level or session.log_verbosity_level or _default_verbosity


def _set_severity(log: logging.Logger, severity: int) -> None:
    log.setLevel(_LEVELS[severity])
    if _LEVELS[severity] < logging.WARNING and not log.hasHandlers():  # Python's last resort shows only warnings.
        log.addHandler(logging.StreamHandler())
