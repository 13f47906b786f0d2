"""The location of the caches on disk, and who may have written them. It is all that a reader needs."""

import os
import stat
import sys

from tenonrt._support.platform import get_user_id

DIRECTORY_VARIABLE = "TENONRT_CACHE_DIR"


def get_cache_root() -> str:
    """Raises `OSError` if no directory is named and the user has no home directory."""
    return os.environ.get(DIRECTORY_VARIABLE) or os.path.join(get_user_cache_directory(), "tenonrt")


def get_user_cache_directory() -> str:
    """As the XDG Base Directory Specification requires, a relative XDG_CACHE_HOME is ignored."""
    directory = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", "")
    if not os.path.isabs(directory):
        directory = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    if not os.path.isabs(directory):
        raise OSError("the user has no home directory")
    return directory


def find_untrusted_reason(status: os.stat_result, *, trusts_root: bool = False) -> str | None:
    """Returns why another user could write the file or directory that has `status`, or None."""
    if status.st_uid != get_user_id() and not (trusts_root and status.st_uid == 0):
        return f"belongs to user {status.st_uid}, not to user {get_user_id()}"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return f"has the mode {stat.S_IMODE(status.st_mode):o}, so other users can write to it"
    return None
