"""Parses and formats the provider options, whose values are strings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tenonrt.plugin import ArenaExtendStrategy, InvalidArgument, OrtArenaCfg

_BOOLEANS = {"0": False, "1": True, "False": False, "True": True, "false": False, "true": True}
_STRATEGIES = {name: strategy for strategy in ArenaExtendStrategy for name in (strategy.name, str(strategy.value))}


class CudaOptions(NamedTuple):
    """onnxruntime's other CUDA options tune its own kernels, so they are accepted and ignored."""

    device_id: int
    arena: OrtArenaCfg
    user_compute_stream: int
    enable_cuda_graph: bool | None
    """None selects automatic capture."""
    use_tf32: bool

    @classmethod
    def from_strings(cls, options: Mapping[str, str]) -> CudaOptions:
        memory_limit = min(_parse_unsigned(options, "gpu_mem_limit"), 1 << 63)
        strategy = _parse_choice(options, "arena_extend_strategy", _STRATEGIES) or 0
        enable_cuda_graph = _parse_choice(options, "enable_cuda_graph", _BOOLEANS)
        return cls(
            device_id=_parse_unsigned(options, "device_id"),
            arena=OrtArenaCfg({"max_mem": memory_limit, "arena_extend_strategy": strategy}),
            user_compute_stream=_parse_unsigned(options, "user_compute_stream"),
            enable_cuda_graph=None if enable_cuda_graph is None else bool(enable_cuda_graph),
            use_tf32=bool(_parse_choice(options, "use_tf32", _BOOLEANS)),
        )

    def to_strings(self) -> dict[str, str]:
        """The inverse of `from_strings`. onnxruntime has no value for automatic capture, so that is omitted."""
        values = {
            "device_id": self.device_id,
            "gpu_mem_limit": self.arena.resolve_defaults().max_mem,
            "arena_extend_strategy": ArenaExtendStrategy(self.arena.arena_extend_strategy).name,
            "user_compute_stream": self.user_compute_stream,
            "use_tf32": int(self.use_tf32),
        }
        if self.enable_cuda_graph is not None:
            values["enable_cuda_graph"] = int(self.enable_cuda_graph)
        return {name: str(value) for name, value in values.items()}


def _parse_unsigned(options: Mapping[str, str], name: str) -> int:
    text = options.get(name, "0")
    if not text.isdecimal() or int(text) >= 1 << 64:
        raise InvalidArgument(f"The CUDA provider's {name} must be a nonnegative integer, not {text!r}.")
    return int(text)


def _parse_choice(options: Mapping[str, str], name: str, choices: Mapping[str, int]) -> int | None:
    if name not in options:
        return None
    if options[name] not in choices:
        raise InvalidArgument(f"The CUDA provider's {name} must be one of {list(choices)}, not {options[name]!r}.")
    return choices[options[name]]
