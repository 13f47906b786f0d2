"""The fields of the session and run options, and their validation. `tenonrt.options` is the public module."""

from __future__ import annotations

import copy
import os
import posixpath
from array import array
from collections.abc import Buffer, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tenonrt._config.config_entries import parse_option_entry, validate_entry
from tenonrt.errors import BindingError, InvalidArgument


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


_NONNEGATIVE = range(1 << 31), "0 or more"
_INT32 = range(-(1 << 31), 1 << 31), "a 32-bit integer"
_BOOLEAN_OPTIONS = """use_per_session_threads enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse enable_profiling
    use_deterministic_compute terminate only_execute_path_to_fetches training_mode"""
_ALLOWED: dict[str, tuple[Sequence[Any], str]] = {
    "intra_op_num_threads": _INT32,
    "inter_op_num_threads": _INT32,
    "dimension override": (range(1 << 62), "0 or more"),
    "execution_mode": (tuple(ExecutionMode), "an ExecutionMode"),
    "execution_order": (tuple(ExecutionOrder), "an ExecutionOrder"),
    "graph_optimization_level": (tuple(GraphOptimizationLevel), "a GraphOptimizationLevel"),
    "max_num_graph_transformation_steps": (range(1001), "0 to 1000"),
    "log_severity_level": (range(-1, 5), "-1 to 4"),
    "log_verbosity_level": _NONNEGATIVE,
    "default severity": (range(5), "0 to 4"),
    **dict.fromkeys(_BOOLEAN_OPTIONS.split(), ((False, True), "True or False")),
}
_STRING_OPTIONS = {"logid": str, "optimized_model_filepath": os.PathLike, "profile_file_prefix": os.PathLike}


def validate_option(name: str, value: Any) -> Any:
    """Returns `value` in the form that the option `name` stores. Raises `InvalidArgument` if it is not allowed."""
    if name in _STRING_OPTIONS:
        if not isinstance(value, (str, _STRING_OPTIONS[name])):
            raise InvalidArgument(f"The option {name} must be a string, not {value!r}.")
        return _validate_text(name, os.fsdecode(value))
    if name not in _ALLOWED:
        return value
    allowed, description = _ALLOWED[name]
    if not _is_integer(value) or int(value) not in allowed:
        raise InvalidArgument(f"The option {name} must be {description}, not {value!r}.")
    return allowed[allowed.index(int(value))]


def _validate_text(name: str, text: str) -> str:
    """Rejects text that cannot be part of a file name."""
    with suppress(UnicodeEncodeError):
        if b"\0" not in os.fsencode(text):
            return text
    raise InvalidArgument(f"The option {name} must be text with no NUL or lone surrogate, not {text!r}.")


def _is_integer(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.ndim == 0 and value.dtype.kind in "biu"
    return hasattr(value, "__index__")


class DataFileBuffer(NamedTuple):
    """The contents of a data file. It holds no view, which would prevent the caller from closing a memory map."""

    buffer: Buffer
    length: int

    def create_view(self) -> memoryview:
        return memoryview(self.buffer).cast("B")[: self.length]


class Adapter(Protocol):
    @property
    def parameters(self) -> Mapping[str, NDArray[Any]]: ...


@dataclass(slots=True, kw_only=True, init=False, eq=False, repr=False)
class _Options:
    """Its dicts are replaced and never changed, so a shallow copy is a snapshot."""

    logid: str = ""
    log_severity_level: int = -1
    """0 verbose, 1 info, 2 warning, 3 error, 4 fatal. -1 leaves it to the logger named "tenonrt"."""
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def config_entries(self) -> Mapping[str, str]:
        return self._entries

    def get_config_entry(self, key: str, default: str = "") -> str:
        return self._entries.get(key, default)

    def _add_entry(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"A config entry's key and value are strings, not {key!r} and {value!r}.")
        validate_entry(key, _validate_text(key, value))
        if isinstance(self, SessionSettings):
            for name, setting in parse_option_entry(key, value).items():
                setattr(self, name, setting)
        self._entries = self._entries | {key: value}

    def _require_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} does not have configuration with key: {key}")
        return self._entries[key]

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, validate_option(name, value))

    def __setstate__(self, state: tuple[Mapping[str, Any] | None, Mapping[str, Any]]) -> None:
        """A field that is newer than the pickle gets its default."""
        instance_attributes, slot_values = state
        for option in fields(self):
            default = option.default if option.default_factory is MISSING else option.default_factory()
            object.__setattr__(self, option.name, default)
        for name, value in {**(instance_attributes or {}), **slot_values}.items():
            object.__setattr__(self, name, value)


@dataclass(slots=True, kw_only=True)
class SessionSettings(_Options):
    """`SessionOptions` without the operator libraries, which need the plugin registry."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    max_num_graph_transformation_steps: int = 5
    optimized_model_filepath: str = ""
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    intra_op_num_threads: int = 0
    """The maximum number of threads for one kernel, including the caller. 0 means every available core."""
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    """If false, providers get the global pool sizes instead of the two thread counts."""
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "tenonrt_profile"
    use_deterministic_compute: bool = False
    sizes_by_name: Mapping[str, int] = field(default_factory=dict, repr=False)
    sizes_by_denotation: Mapping[str, int] = field(default_factory=dict, repr=False)
    initializers: Mapping[str, NDArray[Any]] = field(default_factory=dict, repr=False, compare=False)
    external_initializers: Mapping[str, NDArray[Any]] = field(default_factory=dict, repr=False, compare=False)
    data_files: Mapping[str, DataFileBuffer] = field(default_factory=dict, repr=False, compare=False)
    """By normalized location."""

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Sets an option by name. docs/config-entries.md lists the keys, and those that are refused."""
        self._add_entry(key, value)

    def get_session_config_entry(self, key: str) -> str:
        return self._require_entry(key)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """Fixes each input dim that is named `name`."""
        self.sizes_by_name = {**self.sizes_by_name, name: validate_option("dimension override", value)}

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        """Fixes each input dim that has `denotation`, ignoring case."""
        self.sizes_by_denotation = {
            **self.sizes_by_denotation,
            denotation.lower(): validate_option("dimension override", value),
        }

    @property
    def shares_weights(self) -> bool:
        return self.get_config_entry("session.share_weights") == "1"

    def add_initializer(self, name: str, value: Any) -> None:
        """Uses the `OrtValue` or array `value` for the initializer `name`. It is not copied, so do not modify it."""
        self.initializers = _add_tensors(self.initializers, [name], [value])

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Supplies initializers that the model keeps in data files, which then need not exist."""
        self.external_initializers = _add_tensors(self.external_initializers, names, values)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Buffer], lengths: Sequence[int]
    ) -> None:
        """Supplies the contents of the model's data files `names`. A session copies them when it is created."""
        if not len(names) == len(buffers) == len(lengths):
            raise BindingError(f"There are {len(names)} names, {len(buffers)} buffers and {len(lengths)} lengths.")
        data_files = dict(self.data_files)
        for name, buffer, length in zip(names, buffers, lengths):
            location = posixpath.normpath(name)
            if location in data_files:
                raise BindingError(f"A data file {name!r} has already been added to these options.")
            _validate_data_file(name, buffer, length)
            data_files[location] = DataFileBuffer(buffer, int(length))
        self.data_files = data_files


def _validate_data_file(name: str, buffer: Buffer, length: int) -> None:
    if not isinstance(buffer, Buffer):
        raise BindingError(f"The data file {name!r} must be a bytes-like object, not {type(buffer).__name__}.")
    with memoryview(buffer) as view:
        if not view.c_contiguous:
            raise BindingError(f"The buffer of the data file {name!r} must be contiguous.")
        if not _is_integer(length) or not 0 <= length <= view.nbytes:
            raise BindingError(f"The length of the data file {name!r} is {length!r}, but it has {view.nbytes} bytes.")


def _add_tensors(existing: Mapping[str, Any], names: Sequence[str], values: Sequence[Any]) -> dict[str, NDArray[Any]]:
    if len(names) != len(values):
        raise InvalidArgument(f"{len(names)} names of initializers were given, but {len(values)} values.")
    tensors = dict(existing)
    for name, value in zip(names, values):
        if name in tensors:
            raise InvalidArgument(f"An initializer {name!r} has already been added to these options.")
        if not hasattr(value, "__array__"):
            raise InvalidArgument(f"The initializer {name!r} must be an OrtValue or array, not {type(value).__name__}.")
        tensors[name] = np.asarray(value)
    return tensors


@dataclass(slots=True, kw_only=True)
class RunOptions(_Options):
    """The options of a run. Another thread may set `terminate` during it."""

    stop_word: array[int] = field(default_factory=lambda: array("q", [0]), init=False, repr=False)
    """The cancellation flag for native code. Clearing `terminate` replaces it, so a cancelled run stays cancelled."""
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    training_mode: bool = False
    active_adapters: tuple[Adapter, ...] = field(default=(), init=False, repr=False)

    def add_active_adapter(self, adapter: Adapter) -> None:
        """Feeds the parameters of the `LoraAdapter` to each run. They replace feeds of the same names."""
        if not isinstance(getattr(adapter, "parameters", None), Mapping):
            raise TypeError(f"adapter must be a LoraAdapter, not {type(adapter).__name__}.")
        self.active_adapters = (*self.active_adapters, adapter)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Sets an option by name. docs/config-entries.md lists the keys, and those that are refused."""
        self._add_entry(key, value)

    def get_run_config_entry(self, key: str) -> str:
        return self._require_entry(key)

    def __setattr__(self, name: str, value: Any) -> None:
        _Options.__setattr__(self, name, value)
        if name == "terminate" and self.terminate:
            self.stop_word[0] = 1
        elif name == "terminate" and self.stop_word[0]:
            self.stop_word = array("q", [0])

    def __copy__(self) -> RunOptions:
        shared_objects = {id(self.active_adapters): self.active_adapters}
        return copy.deepcopy(self, shared_objects)


for _public_class in (GraphOptimizationLevel, ExecutionMode, ExecutionOrder, RunOptions):
    _public_class.__module__ = "tenonrt.options"  # Pickles store this name, so it must not follow the private layout.
