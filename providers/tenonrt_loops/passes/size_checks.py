"""Requires that no offset in a tensor overflows: by a guard, or in each run if its size has unbacked symbols."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from tenonrt.dims import Dim, Symbol, get_unbacked_symbols, total
from tenonrt.limits import require_addressable
from tenonrt_loops.ir.extern import BindSizeParams
from tenonrt_loops.ir.tensor_ir import ExternCall, Tensor, sort_topologically


def add_size_checks(outputs: Sequence[Tensor]) -> None:
    """Each size with unbacked symbols is checked by the binding of the last of them."""
    graph = sort_topologically(outputs)
    unbacked_sizes = require_addressable({tensor.shape for tensor in graph})
    bindings = [
        (tensor, tensor.params)
        for tensor in graph
        if isinstance(tensor, ExternCall) and isinstance(tensor.params, BindSizeParams)
    ]
    binding_indices = {params.symbol: index for index, (_, params) in enumerate(bindings)}
    checked_sizes: dict[Symbol, list[Dim]] = defaultdict(list)
    for size in sorted(unbacked_sizes, key=str):
        checked_sizes[max(get_unbacked_symbols(size), key=binding_indices.__getitem__)].append(size)
    for binding, params in bindings:
        binding.params = dataclasses.replace(params, element_count=total(checked_sizes[params.symbol]))
