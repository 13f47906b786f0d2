"""Makes `import onnxruntime` resolve to tenonrt, on request."""

import sys
from pathlib import Path

SITE = Path(__file__).with_name("site")
"""A directory with a package named onnxruntime and its metadata. On PYTHONPATH, it applies to every new process."""


def install() -> None:
    """From now on `onnxruntime` is tenonrt, in this process and in those that `multiprocessing` starts from it."""
    imported = sys.modules.get("onnxruntime")
    if imported is not None and Path(getattr(imported, "__file__", None) or "").parent.parent != SITE:
        raise RuntimeError(
            f"{imported!r} is imported already, and whatever imported it would keep it. "
            "Call tenonrt_compat.install() before any other import, or run `python -m tenonrt_compat script.py`."
        )
    sys.path[:] = [str(SITE), *(entry for entry in sys.path if entry != str(SITE))]
