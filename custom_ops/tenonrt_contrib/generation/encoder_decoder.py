"""Models like T5 and Whisper.

The encoder takes its own inputs and `decoder_input_ids`, and gives `logits, encoder_hidden_states, *self_presents,
*cross_presents`. Or it takes only its own inputs and gives only `*cross_presents`, and the decoder runs the first step.
The decoder takes `input_ids, *encoder_values, *self_pasts, *cross_pasts`, and gives `logits, *self_presents`.
"""

from collections.abc import Sequence

import numpy as np

from tenonrt.plugin import Array, Dim, InvalidArgument, Namespace, unknown_dim
from tenonrt_contrib.generation.kv_cache import (
    CacheLayout,
    count_buffer_inputs,
    make_buffer_input_types,
    make_empty_past,
)
from tenonrt_contrib.generation.language_model import LanguageModel, Prediction, Subgraphs, select_last_logits
from tenonrt_contrib.generation.parameters import ModelType, SearchAttributes, SearchInputs
from tenonrt_contrib.generation.row_operations import compute_cumulative_sums, repeat_rows
from tenonrt_contrib.generation.subgraph_signature import (
    count_leading_int32,
    get_declared_dim,
    make_input_type,
    require_count,
)

_IDS = "encoder_input_ids"
_MASK = "encoder_attention_mask"
_HIDDEN_STATES = "encoder_hidden_states"
_PAST_ROW_AXIS = 0  # A past is [rows, heads, length, head_size], and holds keys or values.


class EncoderDecoderModel(LanguageModel):
    """Its state is the self-attention pasts, and then the tokens so far if the decoder takes them all."""

    def __init__(self, subgraphs: Subgraphs, attributes: SearchAttributes) -> None:
        super().__init__(subgraphs, attributes)
        if subgraphs.encoder is None:
            raise InvalidArgument(f"its model_type is {attributes.model_type}, so its attribute 'encoder' is required")
        self._encoder = subgraphs.encoder
        self._decoder = subgraphs.decoder
        self._is_whisper = attributes.model_type == ModelType.WHISPER
        self._encoder_input_names = [_IDS] if self._is_whisper else [_IDS, _MASK]
        self._encoder_has_logits = len(self._encoder.graph.inputs) != len(self._encoder_input_names)
        self._present_count = len(self._decoder.graph.outputs) - 1
        self._buffer_input_count = count_buffer_inputs(self._decoder)
        self._encoder_value_names = self._list_encoder_values()
        self._first_past_index = 1 + len(self._encoder_value_names)
        self._validate_signatures()
        self._takes_all_tokens = get_declared_dim(self._decoder.graph.inputs[0], 1) != 1

    def _list_encoder_values(self) -> list[str]:
        """Returns the inputs and outputs of the encoder that the decoder takes before its pasts."""
        values = self._decoder.graph.inputs[1:]
        names = []
        if not self._is_whisper:
            names += [_IDS, _MASK] if count_leading_int32(values) > 1 else [_MASK]
        float_input_count = len(values) - len(names) - self._buffer_input_count
        if self._encoder_has_logits and float_input_count % 2:  # The pasts come in pairs.
            names.append(_HIDDEN_STATES)
        return names

    def _validate_signatures(self) -> None:
        if self._present_count < 2 or self._present_count % 2:
            raise InvalidArgument("its subgraph 'decoder' must output the logits, and a key and a value for each layer")
        input_count = self._first_past_index + 2 * self._present_count + self._buffer_input_count
        leading_names = ", ".join(["input_ids", *self._encoder_value_names])
        layout = f"{leading_names}, and each layer's self-attention and cross-attention pasts"
        require_count("decoder", "inputs", self._decoder.graph.inputs, input_count, layout)

        graph = self._encoder.graph
        if self._encoder_has_logits:
            input_names = [*self._encoder_input_names, "decoder_input_ids"]
            require_count("encoder", "inputs", graph.inputs, len(input_names), ", ".join(input_names))
            layout = f"the logits, {_HIDDEN_STATES}, and each layer's self-attention and cross-attention presents"
            require_count("encoder", "outputs", graph.outputs, 2 + 2 * self._present_count, layout)
        else:
            layout = "each layer's cross-attention presents"
            require_count("encoder", "outputs", graph.outputs, self._present_count, layout)

    def declare_input_types(self) -> None:
        self._declare_encoder_types()
        self._declare_decoder_types()

    def _declare_encoder_types(self) -> None:
        batch_size = unknown_dim()
        encoder_length = unknown_dim()
        values = self._encoder.graph.inputs
        if self._is_whisper:
            input_types = [make_input_type(values[0], [batch_size, None, None])]
        else:
            input_types = [make_input_type(value, [batch_size, encoder_length], is_int32=True) for value in values[:2]]
        if self._encoder_has_logits:
            input_types.append(make_input_type(values[-1], [batch_size, None], is_int32=True))
        self._encoder.declare_input_types(*input_types)

    def _declare_decoder_types(self) -> None:
        row_count = unknown_dim()
        past_length = unknown_dim()
        encoder_length = unknown_dim()
        ids, *values = self._decoder.graph.inputs
        input_types = [make_input_type(ids, [row_count, None], is_int32=True)]
        for name, value in zip(self._encoder_value_names, values):
            if name == _HIDDEN_STATES:
                input_types.append(make_input_type(value, [row_count, None, None]))
            else:
                input_types.append(make_input_type(value, [row_count, encoder_length], is_int32=True))
        for length in (past_length, encoder_length):
            pasts = self._decoder.graph.inputs[len(input_types) :][: self._present_count]
            input_types += [make_input_type(past, [row_count, None, length, None]) for past in pasts]
        input_types += make_buffer_input_types(self._decoder.graph.inputs[len(input_types) :])
        self._decoder.declare_input_types(*input_types)

    def read_prompt(self, xp: Namespace, inputs: SearchInputs) -> Array:
        if self._is_whisper:
            inputs.read_tensor("input_ids", batch_size=None, feature_size=None, frame_count=None)
            prompt = inputs.read_tensor("decoder_input_ids", batch_size=inputs.batch_size, sequence_length=None)
            if prompt is not None:
                return prompt
        else:
            inputs.read_tensor("input_ids", batch_size=None, sequence_length=None)
            length = inputs.input_ids.shape[1]
            inputs.read_tensor("attention_mask", batch_size=inputs.batch_size, sequence_length=length)
        start_token_id = self._attributes.decoder_start_token_id
        if start_token_id < 0:
            raise InvalidArgument(f"its attribute 'decoder_start_token_id' is {start_token_id}, but must be a token id")
        return xp.broadcast_to(xp.constant(start_token_id, np.int32), [inputs.batch_size, 1])

    def prefill(
        self, xp: Namespace, inputs: SearchInputs, prompt: Array, beam_count: Dim, max_length: Dim
    ) -> Prediction:
        batch_size = prompt.shape[0]
        encoder_values = {_IDS: inputs.input_ids}
        if not self._is_whisper:
            encoder_values[_MASK] = self._build_encoder_mask(xp, inputs)
        self._cache = CacheLayout(_PAST_ROW_AXIS, self._buffer_input_count, max_length, batch_size, beam_count)
        ids = repeat_rows(xp, prompt, beam_count)
        if not self._encoder_has_logits:
            self._expand_to_beams(xp, encoder_values, self._encoder(*encoder_values.values()), beam_count)
            graph = self._decoder.graph
            past_values = zip(graph.inputs[self._first_past_index :], graph.outputs[1:])
            empty_pasts = [make_empty_past(xp, past, present, [ids.shape[0]]) for past, present in past_values]
            return self._run_decoder(xp, ids, self._cache.to_pasts(xp, empty_pasts), xp.constant([0], np.int64))
        logits, hidden_states, *presents = self._encoder(*encoder_values.values(), prompt)
        encoder_values[_HIDDEN_STATES] = hidden_states
        self._expand_to_beams(xp, encoder_values, presents[self._present_count :], beam_count)
        self_presents = [repeat_rows(xp, present, beam_count) for present in presents[: self._present_count]]
        last_logits = repeat_rows(xp, select_last_logits(xp, logits, batch_size), beam_count)
        return Prediction(last_logits, self._build_state(xp, self_presents, ids))

    def _build_encoder_mask(self, xp: Namespace, inputs: SearchInputs) -> Array:
        """By default only left padding is masked, since a tokenizer may end its text with the pad token."""
        if inputs.attention_mask is not None:
            return inputs.attention_mask
        is_token = ~xp.equal(inputs.input_ids, self._attributes.pad_token_id)
        return xp.cast(compute_cumulative_sums(xp, xp.cast(is_token, np.int32)) > 0, np.int32)

    def _expand_to_beams(
        self, xp: Namespace, encoder_values: dict[str, Array], cross_pasts: list[Array], beam_count: Dim
    ) -> None:
        """Stores the decoder inputs that are equal for all beams of an entry, and in all steps."""
        self._encoder_values = [repeat_rows(xp, encoder_values[name], beam_count) for name in self._encoder_value_names]
        self._cross_pasts = [repeat_rows(xp, past, beam_count) for past in cross_pasts]

    def decode(
        self, xp: Namespace, state: Sequence[Array], source_rows: Array | None, tokens: Array, past_length: Array
    ) -> Prediction:
        state = self._cache.select_rows(xp, state, source_rows)
        ids = xp.concatenate([state[-1], tokens], 1) if self._takes_all_tokens else tokens
        return self._run_decoder(xp, ids, state[: self._present_count], past_length)

    def _run_decoder(self, xp: Namespace, ids: Array, pasts: Sequence[Array], past_length: Array) -> Prediction:
        buffer_inputs = self._cache.build_buffer_inputs(xp, past_length)
        logits, *presents = self._decoder(ids, *self._encoder_values, *pasts, *self._cross_pasts, *buffer_inputs)
        return Prediction(select_last_logits(xp, logits, ids.shape[0]), self._build_state(xp, presents, ids))

    def _build_state(self, xp: Namespace, presents: Sequence[Array], ids: Array) -> list[Array]:
        pasts = self._cache.to_pasts(xp, presents)
        return [*pasts, ids] if self._takes_all_tokens else pasts
