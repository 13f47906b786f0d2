"""Serializes plain data into an entry. It uses `pickle`, so a new field of a plan needs no code here.

Arrays become blocks, which load as views of the mapping. Loading runs code, so the entry must be trusted.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenonrt._cache.entry_file import BlockReference, EntryReader, EntryWriter
from tenonrt._config.logging import get_session_logger
from tenonrt._config.settings import SessionSettings
from tenonrt._memory.device import HOST, Device
from tenonrt._plugins.executable import BaseExecutable
from tenonrt._plugins.lazy_registry import load_registry
from tenonrt._plugins.provider import Provider
from tenonrt._shapes.symbolic import Atom, Dim, Expr, Monomial, Symbol, UnbackedSymbol

_HOST_ID = "host"
_SETTINGS_ID = "settings"
_GRAPH_PACKAGES = ("onnx", "onnx_ir", "llvmlite")


class StartedProviders(NamedTuple):
    """Providers that loading starts again. What is pickled after this object may refer to them and their devices."""

    providers: Mapping[str, Provider]
    requests: Mapping[str, Mapping[str, str]]


class _ProviderId(NamedTuple):
    name: str
    options: dict[str, str]
    is_device: bool


def dump_object(writer: EntryWriter, value: object) -> BlockReference:
    """Raises `pickle.PicklingError`, or another exception of `pickle`, if `value` is not plain data."""
    stream = io.BytesIO()
    _Pickler(stream, writer).dump(value)
    return writer.add_block(np.frombuffer(stream.getvalue(), np.uint8))


def load_object(reader: EntryReader, reference: BlockReference, settings: SessionSettings | None = None) -> Any:
    """`settings` replaces each `SessionSettings` in the object."""
    return _Unpickler(io.BytesIO(reader.get_block(reference).data), reader, settings).load()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, writer: EntryWriter) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._writer = writer
        self._provider_ids: dict[int, _ProviderId] = {}

    def persistent_id(self, value: Any) -> object:
        if type(value) is np.ndarray and value.flags.c_contiguous and not value.dtype.hasobject:
            return self._writer.add_block(value.reshape(-1).view(np.uint8)), value.dtype, value.shape
        if value is HOST:
            return _HOST_ID
        if isinstance(value, StartedProviders):
            for name, provider in value.providers.items():
                options = dict(value.requests.get(name, {}))
                self._provider_ids[id(provider)] = _ProviderId(name, options, is_device=False)
                self._provider_ids[id(provider.device)] = _ProviderId(name, options, is_device=True)
        return _SETTINGS_ID if isinstance(value, SessionSettings) else self._provider_ids.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Expr | Atom):
            return _reduce_dim(value)
        if isinstance(value, np.dtype) and value == np.dtype(value.type):
            return np.dtype, (value.type,)  # NumPy's own pickle makes a copy, which fails the fast identity tests.
        if isinstance(value, BaseExecutable):
            data = value.serialize()
            if data is not None:
                return type(value).deserialize, (data,)
        is_graph_object = any(base.__module__.partition(".")[0] in _GRAPH_PACKAGES for base in type(value).__mro__)
        if is_graph_object and self._provider_ids:  # Starting those providers imports onnx-ir anyway.
            from tenonrt._memory.weights import Weight

            if isinstance(value, Weight):
                return Weight.from_forms, (value.export_forms(), value.name)
        if is_graph_object or isinstance(value, BaseExecutable | Device):
            raise pickle.PicklingError(f"a {type(value).__name__} cannot be serialized")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, reader: EntryReader, settings: SessionSettings | None) -> None:
        super().__init__(stream)
        self._reader = reader
        self._singletons = {_HOST_ID: HOST, _SETTINGS_ID: settings}
        self._settings = settings
        self._providers: dict[str, Provider] = {}

    def persistent_load(self, identifier: Any) -> Any:
        if isinstance(identifier, str):
            return self._singletons[identifier]
        if isinstance(identifier, _ProviderId):
            if identifier.name not in self._providers:
                self._providers[identifier.name] = self._start_provider(identifier)
            provider = self._providers[identifier.name]
            return provider.device if identifier.is_device else provider
        reference, dtype, shape = identifier
        return self._reader.get_block(reference).view(dtype).reshape(shape)

    def _start_provider(self, identifier: _ProviderId) -> Provider:
        from tenonrt._plugins.provider_factory import ProviderSettings

        assert self._settings is not None
        settings = ProviderSettings(identifier.options, self._settings, get_session_logger(self._settings))
        return load_registry().providers[identifier.name].start(settings)


def _reduce_dim(value: Expr | Atom) -> Any:
    """Dims are constructed again, since their hashes and an unbacked symbol's serial number belong to one process."""
    if isinstance(value, Atom):
        if value.op == "symbol":
            return _get_atom, (value.symbol,)
        return _create_call_atom, (value.op, value.args, vars(value))
    if type(value) is Symbol:
        return Symbol, (value.name, value.extent)
    if type(value) is UnbackedSymbol:
        return UnbackedSymbol, (value.name, *_get_atom(value).upper_bounds)
    if type(value) is Expr:
        return _create_polynomial, (list(value.terms.items()),)
    raise pickle.PicklingError(f"a {type(value).__name__} cannot be serialized")


def _get_atom(symbol: Symbol) -> Atom:
    ((atom,),) = symbol.terms
    return atom


def _create_call_atom(op: str, args: tuple[Dim, ...], attributes: dict[str, Any]) -> Atom:
    atom = Atom(f"{op}{args}")
    vars(atom).update(attributes)
    return atom


def _create_polynomial(terms: Sequence[tuple[Monomial, int]]) -> Expr:
    return Expr({tuple(sorted(monomial)): coefficient for monomial, coefficient in terms})
