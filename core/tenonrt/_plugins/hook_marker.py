"""The decorator of a plugin's hooks. A cached plan imports its provider's package, so this module avoids pluggy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload


@overload
def hookimpl[Hook: Callable[..., object]](function: Hook, **options: Any) -> Hook: ...
@overload
def hookimpl[Hook: Callable[..., object]](function: None = None, **options: Any) -> Callable[[Hook], Hook]: ...
def hookimpl(function: Any = None, **options: Any) -> Any:
    """Marks a hook. It is equivalent to `pluggy.HookimplMarker("tenonrt")`, and takes the same `options`."""
    if function is None or options:
        import pluggy

        return pluggy.HookimplMarker("tenonrt")(function, **options)
    function.tenonrt_impl = {"specname": None}  # pluggy gives the other options their defaults.
    return function
