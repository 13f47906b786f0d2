"""Validates config entries, and translates those that stand for an option or for a list of passes.

An onnxruntime key that can change a result or the files read is honoured or refused. docs/config-entries.md lists them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tenonrt.errors import InvalidArgument

MIN_EXTERNAL_BYTES = "session.optimized_model_external_initializers_min_size_in_bytes"


class UnsupportedEntry(NamedTuple):
    accepted_values: tuple[str, ...]
    """The values, other than the empty string, that ask for nothing. ("0",) marks a switch."""
    reason: str

    def accepts_value(self, value: str) -> bool:
        """As in onnxruntime, only "1" turns a switch on."""
        is_switch = self.accepted_values == ("0",)
        return value != "1" if is_switch else value in ("", *self.accepted_values)


_NO_CONTEXT_MODELS = UnsupportedEntry(
    ("0",), "No precompiled model is written; machine code is kept in the code cache."
)
_NO_PLACEMENT = UnsupportedEntry((), "Nodes are assigned by the order of `providers` alone.")
_NO_OFFLOAD = UnsupportedEntry(("disabled",), "Mixture-of-experts weights are not offloaded.")

UNSUPPORTED_ENTRIES = {
    "optimization.enable_gelu_approximation": UnsupportedEntry(
        ("0",), "Gelu is computed as the model defines it. Export it with approximate='tanh'."
    ),
    "optimization.enable_cast_chain_elimination": UnsupportedEntry(
        ("0",), "A Cast that changes values is never removed. Remove it from the model."
    ),
    "session.enable_quant_qdq_cleanup": UnsupportedEntry(
        ("0",), "A QuantizeLinear and DequantizeLinear pair that rounds is never removed. Remove it from the model."
    ),
    "mlas.qnbit.force_fp32": UnsupportedEntry(
        ("0",), "Set the accuracy_level attribute of each MatMulNBits node to 0 instead."
    ),
    "session.gqa_value_layout": UnsupportedEntry(("BNSH",), "The value cache of GroupQueryAttention is always BNSH."),
    "session.moe.offload.*": _NO_OFFLOAD,
    "session.moe_expert_counter_state_file": UnsupportedEntry((), "Expert usage is not counted."),
    "session.layer_assignment_settings": _NO_PLACEMENT,
    "session.name_based_layer_assignment": _NO_PLACEMENT,
    "session.node_partition_config_file": _NO_PLACEMENT,
    "session.resource_cuda_partitioning_settings": _NO_PLACEMENT,
    "session.collect_node_memory_stats_to_file": UnsupportedEntry(
        (), "Use enable_profiling, or get_allocator().statistics()."
    ),
    "optimization.memory_optimizer_config": UnsupportedEntry((), "It configures training, which is not implemented."),
    "ep.context_enable": _NO_CONTEXT_MODELS,
    "session.compile_only": _NO_CONTEXT_MODELS,
    "ep.cudaexecutionprovider.*": UnsupportedEntry((), "Pass the CUDA provider's options in provider_options."),
    "qnn.lora_config": UnsupportedEntry((), "Use RunOptions.add_active_adapter."),
    "external_device_graph_capture": UnsupportedEntry(("0",), "Use the CUDA provider's option enable_cuda_graph."),
}
"""By key. A final "*" matches any suffix."""

_BOOLEANS = {"0": False, "1": True, "false": False, "true": True}
_OPTION_CHOICES: dict[str, Mapping[str, int]] = {
    "enable_cpu_mem_arena": _BOOLEANS,
    "enable_mem_pattern": _BOOLEANS,
    "use_per_session_threads": _BOOLEANS,
    "use_deterministic_compute": _BOOLEANS,
    "execution_mode": {"sequential": 0, "parallel": 1, "ort_sequential": 0, "ort_parallel": 1},
    "graph_optimization_level": {
        "disable_all": 0,
        "enable_basic": 1,
        "enable_extended": 2,
        "enable_layout": 3,
        "enable_all": 99,
    },
}
_INTEGER_OPTIONS = ("intra_op_num_threads", "inter_op_num_threads", "log_severity_level", "log_verbosity_level")
_STRING_OPTIONS = {"log_id": "logid", "optimized_model_filepath": "optimized_model_filepath"}
_PASSES_DISABLED_BY = {
    "session.disable_quant_qdq": ("QDQPropagationTransformer", "QDQSelectorActionTransformer"),
    "session.disable_double_qdq_remover": ("DoubleQDQPairsRemover",),
}
"""onnxruntime's names for the passes, which a `Pass` has among its aliases."""


def validate_entry(key: str, value: str) -> None:
    if key == MIN_EXTERNAL_BYTES:
        _parse_integer(key, value, minimum=0)
    for pattern, entry in UNSUPPORTED_ENTRIES.items():
        is_match = key.startswith(pattern[:-1]) if pattern.endswith("*") else key == pattern
        if is_match and not entry.accepts_value(value):
            raise InvalidArgument(f"The config entry {key!r} is not supported with the value {value!r}. {entry.reason}")


def parse_option_entry(key: str, value: str) -> dict[str, Any]:
    """Returns the attributes of `SessionOptions` that the entry sets. For most keys there are none."""
    area, _, name = key.partition(".")
    if area != "session":
        return {}
    if name in _OPTION_CHOICES:
        return {name: _parse_choice(key, value, _OPTION_CHOICES[name])}
    if name in _INTEGER_OPTIONS:
        return {name: _parse_integer(key, value, minimum=-1)}
    if name in _STRING_OPTIONS:
        return {_STRING_OPTIONS[name]: value}
    if name == "enable_profiling":
        return {name: True, "profile_file_prefix": value} if value else {name: False}
    return {}


def list_disabled_passes(get_entry: Callable[[str], str]) -> list[str]:
    """Returns the names of the passes that a session's config entries turn off."""
    names = re.split(r"\s*[,;]\s*", get_entry("optimization.disable_specified_optimizers"))
    for key, pass_names in _PASSES_DISABLED_BY.items():
        if get_entry(key) == "1":
            names += pass_names
    return names


def _parse_choice(key: str, value: str, choices: Mapping[str, int]) -> int:
    if value not in choices:
        raise InvalidArgument(f"The config entry {key!r} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return choices[value]


def _parse_integer(key: str, value: str, minimum: int) -> int:
    if not re.fullmatch("-?[0-9]{1,18}", value) or int(value) < minimum:
        raise InvalidArgument(f"The config entry {key!r} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)
