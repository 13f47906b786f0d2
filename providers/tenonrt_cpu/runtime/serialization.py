"""Converts a step table to plain data for the plan cache, and back without importing the compiler.

Its attributes are stored as they are, except for the addresses of kernels and weights in its steps' words.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from numpy.typing import NDArray

from tenonrt.platform import request_amx_permission
from tenonrt_cpu.llvm.loaded_functions import LoadedFunctions, ObjectCode
from tenonrt_cpu.runtime.driver_entry import get_driver
from tenonrt_cpu.runtime.elf_loader import UnsupportedObject, load_elf_object

if TYPE_CHECKING:
    from tenonrt_cpu.runtime.step_table import StepTable

_MAX_PLAIN_WORD = 1 << 40
"""Slots, indices and offsets are smaller, and the addresses of mapped memory are larger."""


class _Relocation(NamedTuple):
    step_index: int
    word_index: int
    target_index: int
    """Among the kernels, followed by the weights."""


class SerializedTable(NamedTuple):
    attributes: dict[str, Any]
    driver: ObjectCode
    kernels: Sequence[ObjectCode]
    weights: Sequence[NDArray[Any]]
    relocations: Sequence[_Relocation]
    may_use_amx: bool


def serialize_table(table: StepTable) -> SerializedTable | None:
    """Returns None if the table has an address that is not that of one of its kernels or weights."""
    attributes = {name: value for name, value in vars(table).items() if not name.startswith("_")}
    del attributes["step_addresses"]
    kernels = list({functions[0]: functions for functions in table._functions}.values())
    weights = sorted(table._weights, key=lambda weight: weight.nbytes)  # Of views at one address, the longest wins.
    if not all(weight.flags.c_contiguous and not weight.dtype.hasobject for weight in weights):
        return None
    target_indices = {address: index for index, address in enumerate(_list_addresses(kernels, weights))}
    relocations = []
    for step_index, step in enumerate(table.steps):
        for word_index, word in enumerate(step.words):
            if word in target_indices:
                relocations.append(_Relocation(step_index, word_index, target_indices[word]))
            elif word > _MAX_PLAIN_WORD:
                return None
    if hasattr(table, "cross_compile"):  # Importing `TargetedStepTable` would import the compiler.
        driver, sources = table.cross_compile([functions[0] for functions in kernels])
        return SerializedTable(attributes, driver, sources, weights, relocations, may_use_amx=False)
    sources = [functions.source for functions in kernels]
    driver = get_driver().functions.source
    return SerializedTable(attributes, driver, sources, weights, relocations, request_amx_permission())


def deserialize_table(data: SerializedTable) -> StepTable:
    """The result has the attributes of a `StepTable`, whose class would import the compiler."""
    if data.may_use_amx and not request_amx_permission():
        raise PermissionError("the kernels may use AMX, which this process may not")
    get_driver(lambda: load_object_code(data.driver))
    kernels = list(map(load_object_code, data.kernels))
    table = SimpleNamespace(**data.attributes, _functions=kernels, _weights=data.weights)
    addresses = _list_addresses(kernels, data.weights)
    for step_index, word_index, target_index in data.relocations:
        table.steps[step_index].words[word_index] = addresses[target_index]
    table.step_addresses = array("q", [step.words.buffer_info()[0] for step in table.steps])
    return cast("StepTable", table)


def load_object_code(source: ObjectCode) -> LoadedFunctions:
    try:
        image, addresses = load_elf_object(*source)
    except UnsupportedObject:
        import hashlib

        from tenonrt_cpu.llvm import code_cache

        return code_cache.link_functions(hashlib.sha256(source.code).hexdigest(), source)
    return LoadedFunctions(source, addresses, image)


def _list_addresses(kernels: Sequence[LoadedFunctions], weights: Sequence[NDArray[Any]]) -> list[int]:
    return [*(functions[0] for functions in kernels), *(weight.ctypes.data for weight in weights)]
