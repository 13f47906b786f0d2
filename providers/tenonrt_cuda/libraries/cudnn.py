"""Bindings to cuDNN, through the graph API of its frontend."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import cudnn
import numpy as np

from tenonrt_cuda.libraries.problem import MAX_SCRATCH_BYTES, Algorithm, AlgorithmCandidates, Precision, TensorLayout

_TYPE_NAMES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT"}
_VECTOR_BYTES = 16
_MIN_QUERY_COUNT = 16
"""cuDNN compiles for each new shape, which a decoder with a growing KV cache would trigger at every step."""


class Cudnn:
    """Any error other than "not supported" propagates to the caller, because it indicates a failure of cuDNN."""

    def __init__(self) -> None:
        self._handle = cudnn.create_handle()
        self._version = f"cuDNN {cudnn.backend_version()}"

    def list_convolutions(
        self,
        layouts: Mapping[str, TensorLayout],
        precision: Precision,
        *,
        pads: tuple[int, ...],
        strides: tuple[int, ...],
        dilations: tuple[int, ...],
        relu: bool,
    ) -> AlgorithmCandidates:
        """cuDNN derives the group count from the channel counts of `x` and `w`."""
        layouts = {role: _to_nchw_axis_order(layout) for role, layout in layouts.items()}
        if len(pads) == 1:  # `_to_nchw_axis_order` has added a spatial axis of size 1.
            pads = (0, *pads)
            strides = (1, *strides)
            dilations = (1, *dilations)
        graph, tensors = self._create_graph(layouts)
        y = graph.conv_fprop(
            image=tensors["x"], weight=tensors["w"], padding=list(pads), stride=list(strides), dilation=list(dilations)
        )
        for role in ("residual", "bias"):  # The order of cuDNN's precompiled fusions.
            if role in tensors:
                y = graph.add(a=y, b=tensors[role])
        if relu:
            y = graph.relu(input=y)
        return self._list_candidates(graph, y, layouts, precision)

    def list_attentions(
        self, layouts: Mapping[str, TensorLayout], precision: Precision, *, scale: float
    ) -> AlgorithmCandidates:
        byte_strides = [stride * layout.dtype.itemsize for layout in layouts.values() for stride in layout.strides[:-1]]
        has_aligned_strides = all(stride != 0 and stride % _VECTOR_BYTES == 0 for stride in byte_strides)
        if layouts["y"].shape[2] < _MIN_QUERY_COUNT or not has_aligned_strides:
            return AlgorithmCandidates(self._version, [])
        graph, tensors = self._create_graph(layouts)
        y, _ = graph.sdpa(
            q=tensors["queries"], k=tensors["keys"], v=tensors["values"], attn_scale=scale, generate_stats=False
        )
        return self._list_candidates(graph, y, layouts, precision)

    def _create_graph(self, layouts: Mapping[str, TensorLayout]) -> tuple[Any, dict[str, Any]]:
        io_type = getattr(cudnn.data_type, _TYPE_NAMES[layouts["y"].dtype.name])
        compute_type = cudnn.data_type.FLOAT
        graph = cudnn.pygraph(
            io_data_type=io_type,
            intermediate_data_type=compute_type,
            compute_data_type=compute_type,
            handle=self._handle,
        )
        return graph, {
            role: graph.tensor(dim=[*layout.shape], stride=[*layout.strides], data_type=io_type, uid=uid)
            for uid, (role, layout) in enumerate(layouts.items(), 1)
            if role != "y"
        }

    def _list_candidates(
        self, graph: Any, y: Any, layouts: Mapping[str, TensorLayout], precision: Precision
    ) -> AlgorithmCandidates:
        if any(layout.alignment < _VECTOR_BYTES for layout in layouts.values()):
            return AlgorithmCandidates(self._version, [])
        uids = {role: uid for uid, role in enumerate(layouts, 1)}
        output_layout = layouts["y"]
        y.set_output(True).set_dim([*output_layout.shape]).set_stride([*output_layout.strides]).set_uid(uids["y"])
        excluded_notes = ["REDUCED_PRECISION_REDUCTION"]
        if precision.deterministic:
            excluded_notes.append("NONDETERMINISTIC")
        if output_layout.dtype == np.float32 and not precision.tf32:
            excluded_notes += ["TENSOR_CORE", "DOWN_CONVERT_INPUTS"]
        try:
            graph.validate()
            graph.build_operation_graph()
            graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
            graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in excluded_notes])
            graph.deselect_workspace_greater_than(MAX_SCRATCH_BYTES)
            graph.check_support()
        except cudnn.cudnnGraphNotSupportedError:
            return AlgorithmCandidates(self._version, [])
        indices = range(graph.get_execution_plan_count())
        return AlgorithmCandidates(
            self._version, [partial(self._build_algorithm, graph, uids, index) for index in indices]
        )

    def _build_algorithm(self, graph: Any, uids: Mapping[str, int], index: int) -> Algorithm | None:
        try:
            graph.build_plan_at_index(index)
        except cudnn.cudnnGraphNotSupportedError:  # Deselected plans also raise this.
            return None
        scratch_bytes = graph.get_workspace_size_plan_at_index(index)

        def execute(addresses: Mapping[str, int], scratch: int, stream: int) -> None:
            cudnn.set_stream(handle=self._handle, stream=stream)
            pointers = {uid: addresses[role] for role, uid in uids.items()}
            graph.execute_plan_at_index(pointers, scratch, index, handle=self._handle)

        return Algorithm(scratch_bytes, execute) if scratch_bytes <= MAX_SCRATCH_BYTES else None


def _to_nchw_axis_order(layout: TensorLayout) -> TensorLayout:
    """cuDNN lists the channel axis second, whatever the strides, and requires at least two spatial axes."""
    shape = layout.shape
    strides = layout.strides
    if len(shape) == 3:
        shape = (shape[0], 1, *shape[1:])
        strides = (strides[0], *strides)
    return layout._replace(shape=(shape[0], shape[-1], *shape[1:-1]), strides=(strides[0], strides[-1], *strides[1:-1]))
