"""The direct call of a partition: one `struct.pack` and one native call, for runs with little work.

The driver's `run_inline` takes the frame from the packed bytes, and keeps the workspace in the thread's scratch buffer.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tenonrt.dims import floordiv, format_dim, get_symbols
from tenonrt.plugin import AllocatingCall, DirectCall, Symbol, TensorType
from tenonrt_cpu.abi import ENTRY_FRAME_WORDS, ENTRY_WORKSPACE_BYTES, FIRST_OPERAND_SLOT
from tenonrt_cpu.runtime.driver_entry import get_driver

if TYPE_CHECKING:
    from tenonrt_cpu.runtime.step_table import StepTable

_FACTORY_SOURCE = """\
def create_call(run_inline, pack, header, trailer):
    def run_direct_call({parameters}):
        return not run_inline(pack({pack_arguments}))
    return run_direct_call
"""

_ALLOCATING_FACTORY_SOURCE = """\
def create_call(run_inline, pack, header, trailer, capacities):
    def run_allocating_call({parameters}):
        {allocations}
        template = pack({pack_arguments})
        if run_inline(template): return None
        [{symbols}] = unpack_symbols(template)
        return [{results}]
    return run_allocating_call
"""


def fits_inline(word_count: int, workspace_bytes: int) -> bool:
    """Returns whether `run_inline` supports a frame of `word_count` slots and that workspace."""
    return word_count <= ENTRY_FRAME_WORDS and workspace_bytes <= ENTRY_WORKSPACE_BYTES


def count_array_slots(table: StepTable) -> int:
    return len(table.input_indices) + table.output_count


def create_direct_call(table: StepTable, input_count: int, trailer_words: Sequence[int]) -> DirectCall:
    """The call returns False if the driver stops early. It is valid for as long as `table` lives.

    `trailer_words` holds the slots after the arrays, with an offset in place of each region's address.
    """
    create_call = _generate_call_factory(input_count, tuple(table.input_indices), table.output_count)
    return create_call(*_prepare_template(table, trailer_words))


class AllocatingCallFactory:
    """Creates the calls of a partition whose outputs have unbacked symbols.

    `run_inline` cannot pause for an allocation, so each such output is computed in a buffer of its upper bound, and
    then copied to an array of its actual shape.
    """

    def __init__(
        self, table: StepTable, input_count: int, output_types: Sequence[TensorType], slots: Mapping[Symbol, int]
    ) -> None:
        """`slots` has the frame slot of each symbol in the shapes of `output_types`."""
        self._table = table
        scope: dict[str, Any] = {"empty": np.empty, "ndarray": np.ndarray, "floordiv": floordiv}
        allocations = []
        results = [f"y{index}" for index in range(len(output_types))]
        read_slots: set[int] = set()
        for index, tensor in enumerate(output_types):
            if not tensor.unbacked_symbols:
                continue
            scope[f"dtype{index}"] = tensor.dtype
            read_slots.update(slots[symbol] for symbol in get_symbols(*tensor.shape))
            dims = [format_dim(dim, lambda symbol: f"slot{slots[symbol]}") for dim in tensor.shape]
            allocations.append(f"y{index} = empty(capacities[{index}], dtype{index})")
            results[index] = f"ndarray([{', '.join(dims)}], dtype{index}, y{index}).copy()"
        slot_formats = ["q" if slot in read_slots else "8x" for slot in range(max(read_slots, default=0) + 1)]
        scope["unpack_symbols"] = struct.Struct("=" + "".join(slot_formats)).unpack_from
        source = _ALLOCATING_FACTORY_SOURCE.format(
            allocations="; ".join(allocations),
            symbols=", ".join(f"slot{slot}" for slot in sorted(read_slots)),
            results=", ".join(results),
            **_format_operands(input_count, table.input_indices, table.output_count),
        )
        exec(source, scope)
        self._create_call: Callable[..., AllocatingCall] = scope.pop("create_call")

    def create_call(self, trailer_words: Sequence[int], capacities: Sequence[int]) -> AllocatingCall:
        """`capacities` has the element count of each output's buffer."""
        return self._create_call(*_prepare_template(self._table, trailer_words), capacities)


def _prepare_template(table: StepTable, trailer_words: Sequence[int]) -> tuple[Any, ...]:
    """Returns `run_inline`, the function that packs its template, and the template's bytes around the arrays."""
    array_count = count_array_slots(table)
    word_count = FIRST_OPERAND_SLOT + array_count + len(trailer_words)
    temporary_slots = [region.address_slot for region in table.dynamic_regions if region.output_index is None]
    header_words = [word_count, array_count, table.workspace.region_count, *table.step_addresses.buffer_info()]
    header_words += [min(temporary_slots, default=0), len(temporary_slots)]
    header = _pack_words(header_words + [0] * (FIRST_OPERAND_SLOT - len(header_words)))
    trailer = _pack_words(trailer_words)
    pack = struct.Struct(f"={len(header)}s{array_count}q{len(trailer)}s").pack
    return get_driver().run_inline, pack, header, trailer


@cache
def _generate_call_factory(
    input_count: int, input_indices: tuple[int, ...], output_count: int
) -> Callable[..., DirectCall]:
    scope: dict[str, Any] = {}
    exec(_FACTORY_SOURCE.format(**_format_operands(input_count, input_indices, output_count)), scope)
    return scope["create_call"]


def _format_operands(input_count: int, input_indices: Sequence[int], output_count: int) -> dict[str, str]:
    """Named parameters are faster than `*arrays`. The frame holds only the inputs at `input_indices`."""
    inputs = [f"x{index}" for index in range(input_count)]
    outputs = [f"y{index}" for index in range(output_count)]
    arrays = [*(inputs[index] for index in input_indices), *outputs]
    return {
        "parameters": ", ".join([*inputs, *outputs]),
        "pack_arguments": ", ".join(["header", *(f"id({name})" for name in arrays), "trailer"]),
    }


def _pack_words(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)
