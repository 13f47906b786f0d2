"""Models like GPT-2: `input_ids, position_ids, attention_mask, *pasts` give `logits, *presents`."""

from collections.abc import Sequence

import numpy as np

from tenonrt.plugin import Array, Dim, InvalidArgument, Namespace, Subgraph, unknown_dim
from tenonrt_contrib.generation.kv_cache import (
    CacheLayout,
    count_buffer_inputs,
    make_buffer_input_types,
    make_empty_past,
)
from tenonrt_contrib.generation.language_model import LanguageModel, Prediction, Subgraphs, select_last_logits
from tenonrt_contrib.generation.parameters import SearchAttributes, SearchInputs
from tenonrt_contrib.generation.row_operations import compute_cumulative_sums, count_true, repeat_rows
from tenonrt_contrib.generation.subgraph_signature import get_declared_dim, make_input_type, require_count

_FIRST_PAST_INDEX = 3
_PAST_ROW_AXIS = 1  # A past is [2, rows, heads, length, head_size], with the keys before the values.


class DecoderOnlyModel(LanguageModel):
    """Its state is the attention mask and the pasts."""

    def __init__(self, subgraphs: Subgraphs, attributes: SearchAttributes) -> None:
        super().__init__(subgraphs, attributes)
        self._layer_count = len(subgraphs.decoder.graph.outputs) - 1
        if self._layer_count < 1:
            raise InvalidArgument("its subgraph 'decoder' must output the logits and at least one present")
        self._buffer_input_count = count_buffer_inputs(subgraphs.decoder)
        self._validate_signature("decoder", subgraphs.decoder)
        if subgraphs.init_decoder:
            self._validate_signature("init_decoder", subgraphs.init_decoder)

    def _validate_signature(self, attribute: str, subgraph: Subgraph) -> None:
        graph = subgraph.graph
        require_count(attribute, "outputs", graph.outputs, 1 + self._layer_count, "the logits and each layer's present")
        input_count = _FIRST_PAST_INDEX + self._layer_count + self._buffer_input_count
        layout = "input_ids, position_ids, attention_mask and each layer's past"
        require_count(attribute, "inputs", graph.inputs, input_count, layout)

    def declare_input_types(self) -> None:
        decoder, _, init_decoder = self._subgraphs
        self._declare_subgraph_types(decoder, is_single_token=init_decoder is not None)
        if init_decoder:
            self._declare_subgraph_types(init_decoder, is_single_token=False)

    def _declare_subgraph_types(self, subgraph: Subgraph, is_single_token: bool) -> None:
        row_count = unknown_dim()
        past_length = unknown_dim()
        token_count = 1 if is_single_token else unknown_dim()
        ids, positions, mask, *others = subgraph.graph.inputs
        subgraph.declare_input_types(
            make_input_type(ids, [row_count, token_count], is_int32=True),
            make_input_type(positions, [row_count, token_count], is_int32=True),
            make_input_type(mask, [row_count, None], is_int32=True),
            *(make_input_type(past, [2, row_count, None, past_length, None]) for past in others[: self._layer_count]),
            *make_buffer_input_types(others[self._layer_count :]),
        )

    def read_prompt(self, xp: Namespace, inputs: SearchInputs) -> Array:
        inputs.read_tensor("input_ids", batch_size=None, sequence_length=None)
        inputs.read_tensor("attention_mask", batch_size=inputs.batch_size, sequence_length=inputs.input_ids.shape[1])
        return inputs.input_ids

    def prefill(
        self, xp: Namespace, inputs: SearchInputs, prompt: Array, beam_count: Dim, max_length: Dim
    ) -> Prediction:
        subgraph = self._subgraphs.init_decoder or self._subgraphs.decoder
        graph = subgraph.graph
        batch_size = prompt.shape[0]
        self._cache = CacheLayout(_PAST_ROW_AXIS, self._buffer_input_count, max_length, batch_size, beam_count)
        is_token = ~xp.equal(prompt, self._attributes.pad_token_id)
        positions = xp.where(is_token, compute_cumulative_sums(xp, xp.cast(is_token, np.int32)) - 1, 0)
        mask = xp.cast(is_token if inputs.attention_mask is None else inputs.attention_mask, np.int32)
        self._pad_counts = repeat_rows(xp, count_true(xp, ~is_token), beam_count)

        # An entry's beams start equal, so one row computes them all, unless the subgraph needs a row for each.
        needs_all_rows = self._buffer_input_count > 1 or get_declared_dim(graph.inputs[0], 0) is not None
        input_repeats = beam_count if needs_all_rows else 1
        ids, positions, input_mask = (repeat_rows(xp, x, input_repeats) for x in (prompt, positions, mask))
        past_values = zip(graph.inputs[_FIRST_PAST_INDEX:], graph.outputs[1:])
        empty_pasts = [make_empty_past(xp, past, present, [2, ids.shape[0]]) for past, present in past_values]
        arguments = [ids, positions, input_mask, *self._cache.to_pasts(xp, empty_pasts)]
        logits, pasts = self._run_subgraph(xp, subgraph, arguments, xp.constant([0], np.int64))
        if input_repeats != beam_count:
            logits = repeat_rows(xp, logits, beam_count)
            pasts = self._cache.select_rows(xp, pasts, repeat_rows(xp, xp.arange(batch_size), beam_count))
        return Prediction(logits, [repeat_rows(xp, mask, beam_count), *pasts])

    def decode(
        self, xp: Namespace, state: Sequence[Array], source_rows: Array | None, tokens: Array, past_length: Array
    ) -> Prediction:
        past_mask, *pasts = state
        mask = xp.concatenate([past_mask, xp.broadcast_to(xp.constant(1, np.int32), tokens.shape)], 1)
        positions = xp.cast(past_length - self._pad_counts, np.int32)
        arguments = [tokens, positions, mask, *self._cache.select_rows(xp, pasts, source_rows)]
        logits, pasts = self._run_subgraph(xp, self._subgraphs.decoder, arguments, past_length)
        return Prediction(logits, [mask, *pasts])

    def _run_subgraph(
        self, xp: Namespace, subgraph: Subgraph, arguments: Sequence[Array], past_length: Array
    ) -> tuple[Array, list[Array]]:
        """Returns the last logits and the next pasts."""
        logits, *presents = subgraph(*arguments, *self._cache.build_buffer_inputs(xp, past_length))
        return select_last_logits(xp, logits, arguments[0].shape[0]), self._cache.to_pasts(xp, presents)
