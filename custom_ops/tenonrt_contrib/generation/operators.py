"""BeamSearch, WhisperBeamSearch, GreedySearch and Sampling. Functions declare the inputs, and rules the attributes.

No rule reads the value of `max_length` or `num_beams`. The session would specialize its plan on them, and each such
plan would compile the subgraphs again.
"""

from functools import partial
from typing import Annotated

import numpy as np

from tenonrt import errors
from tenonrt.plugin import Array, Dim, DType, Namespace, Node, Subgraph, TensorType, require_choice, unknown_dim
from tenonrt_contrib.generation.beam_search import BeamSearch
from tenonrt_contrib.generation.greedy_search import GreedySearch
from tenonrt_contrib.generation.language_model import Subgraphs
from tenonrt_contrib.generation.parameters import ModelType, SearchAttributes, SearchInputs
from tenonrt_contrib.generation.sampling import Sampling
from tenonrt_contrib.generation.search import create_model, run_search
from tenonrt_contrib.schema import Formal, array_operator

TokensOrFeatures = Annotated[Array, Formal("int32 float32 float16")]
Int32 = Annotated[Array, Formal("int32")]
OptionalInt32 = Annotated[Array, Formal("int32", optional=True)]
OptionalFloat = Annotated[Array, Formal("float32 float16", "T", optional=True)]

_search_operator = partial(array_operator, prepare=SearchAttributes.from_mapping, arithmetic=False)
_LENGTH_PENALTY_INDEX = 5
_FILTERED_LOGITS_INDEX = 1
_SCORES_INDEX = 2
_NO_SPEECH_PROBS_INDEX = 4


def _infer_batch_size(
    input_ids: TensorType | None, subgraphs: Subgraphs, attributes: SearchAttributes, *model_types: ModelType
) -> Dim:
    """Also validates the subgraphs, and declares their input types."""
    require_choice("model_type", attributes.model_type, model_types)
    create_model(subgraphs, attributes).declare_input_types()
    return input_ids.shape[0] if input_ids and input_ids.ndim else unknown_dim()


def _get_score_dtype(length_penalty: Array | TensorType | None) -> DType:
    return np.dtype(np.float32) if length_penalty is None else length_penalty.dtype


def _make_beam_search_types(batch_size: Dim, inputs: tuple[TensorType | None, ...]) -> list[TensorType]:
    """Returns the types of `sequences`, `sequences_scores`, `scores`, `cross_qk` and `non_speech_probs`."""
    dtype = _get_score_dtype(inputs[_LENGTH_PENALTY_INDEX] if len(inputs) > _LENGTH_PENALTY_INDEX else None)
    return [
        TensorType(np.int32, [batch_size, unknown_dim(), unknown_dim()]),
        TensorType(dtype, [batch_size, unknown_dim()]),
        TensorType(dtype, [unknown_dim(), batch_size, unknown_dim(), unknown_dim()]),
        TensorType(np.float32, [batch_size, unknown_dim(), 0, 0, 0]),
        TensorType(dtype, [batch_size]),
    ]


def _has_output(node: Node, index: int) -> bool:
    return index < len(node.outputs) and bool(node.outputs[index].name)


def _run_beam_search(
    xp: Namespace, node: Node, subgraphs: Subgraphs, inputs: SearchInputs, attributes: SearchAttributes
) -> tuple[Array, ...]:
    strategy = BeamSearch(
        xp,
        inputs,
        attributes,
        records_scores=_has_output(node, _SCORES_INDEX),
        records_no_speech_probs=_has_output(node, _NO_SPEECH_PROBS_INDEX),
    )
    result = run_search(xp, strategy, subgraphs, inputs, attributes)
    sequences, sequences_scores = strategy.select_best_sequences(xp, result)
    dtype = _get_score_dtype(inputs.length_penalty)
    zero = xp.constant(0, np.float32)
    step_scores = result.records[0] if result.records else xp.broadcast_to(zero, [0, inputs.batch_size, 0, 0])
    return (
        sequences,
        xp.cast(sequences_scores, dtype),
        xp.cast(step_scores, dtype),
        xp.broadcast_to(zero, [*sequences_scores.shape, 0, 0, 0]),
        xp.cast(strategy.no_speech_probs, dtype),
    )


def infer_beam_search_shape(
    *inputs: TensorType | None,
    prepared: SearchAttributes,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
    model_type: int = 0,
    decoder_start_token_id: int = -1,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    early_stopping: int = 0,
) -> list[TensorType]:
    batch_size = _infer_batch_size(inputs[0], Subgraphs(decoder, encoder, init_decoder), prepared, *ModelType)
    return _make_beam_search_types(batch_size, inputs)


@_search_operator("BeamSearch", shape=infer_beam_search_shape, outputs=3)
def beam_search(
    xp: Namespace,
    input_ids: TokensOrFeatures,
    max_length: Int32,
    min_length: OptionalInt32,
    num_beams: Int32,
    num_return_sequences: Int32,
    length_penalty: OptionalFloat,
    repetition_penalty: OptionalFloat,
    vocab_mask: OptionalInt32,
    prefix_vocab_mask: OptionalInt32,
    attention_mask: OptionalInt32,
    decoder_input_ids: OptionalInt32,
    logits_processor: OptionalInt32,
    *,
    node: Node,
    prepared: SearchAttributes,
    decoder: Subgraph,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
) -> tuple[Array, ...]:
    """As in onnxruntime, only a Whisper model reads `decoder_input_ids`."""
    inputs = SearchInputs(
        input_ids,
        max_length,
        min_length,
        repetition_penalty,
        vocab_mask,
        prefix_vocab_mask,
        attention_mask,
        num_beams,
        num_return_sequences,
        length_penalty,
        decoder_input_ids,
        logits_processor,
    )
    return _run_beam_search(xp, node, Subgraphs(decoder, encoder, init_decoder), inputs, prepared)


def infer_whisper_beam_search_shape(
    *inputs: TensorType | None,
    prepared: SearchAttributes,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
    model_type: int = 2,
    decoder_start_token_id: int = -1,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    early_stopping: int = 0,
    beginning_timestamp_token_id: int = -1,
    no_speech_token_id: int = -1,
    no_timestamps_token_id: int = -1,
    start_of_lm_token_id: int = -1,
    transcribe_token_id: int = -1,
    translate_token_id: int = -1,
    decoder_output_cross_qk: int = 0,
) -> list[TensorType]:
    if decoder_output_cross_qk:
        raise errors.NotImplemented(
            "its attribute 'decoder_output_cross_qk' is set, which onnxruntime's CPU provider does not support either. "
            "Export the model without cross-attention outputs"
        )
    batch_size = _infer_batch_size(inputs[0], Subgraphs(decoder, encoder, init_decoder), prepared, ModelType.WHISPER)
    return _make_beam_search_types(batch_size, inputs)


@_search_operator("WhisperBeamSearch", shape=infer_whisper_beam_search_shape, outputs=5)
def whisper_beam_search(
    xp: Namespace,
    input_ids: TokensOrFeatures,
    max_length: Int32,
    min_length: OptionalInt32,
    num_beams: Int32,
    num_return_sequences: Int32,
    length_penalty: OptionalFloat,
    repetition_penalty: OptionalFloat,
    vocab_mask: OptionalInt32,
    prefix_vocab_mask: OptionalInt32,
    attention_mask: OptionalInt32,
    decoder_input_ids: OptionalInt32,
    logits_processor: OptionalInt32,
    cross_qk_layer_head: OptionalInt32,
    extra_decoding_ids: OptionalInt32,
    temperature: OptionalFloat,
    *,
    node: Node,
    prepared: SearchAttributes,
    decoder: Subgraph,
    encoder: Subgraph | None = None,
) -> tuple[Array, ...]:
    """As on onnxruntime's CPU provider, `attention_mask` and the two inputs that serve `cross_qk` have no effect."""
    inputs = SearchInputs(
        input_ids,
        max_length,
        min_length,
        repetition_penalty,
        vocab_mask,
        prefix_vocab_mask,
        attention_mask,
        num_beams,
        num_return_sequences,
        length_penalty,
        decoder_input_ids,
        logits_processor,
        temperature,
    )
    return _run_beam_search(xp, node, Subgraphs(decoder, encoder, None), inputs, prepared)


def infer_greedy_search_shape(
    *inputs: TensorType | None,
    prepared: SearchAttributes,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
    model_type: int = 0,
    decoder_start_token_id: int = -1,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
) -> TensorType:
    batch_size = _infer_batch_size(inputs[0], Subgraphs(decoder, encoder, init_decoder), prepared, ModelType.GPT)
    return TensorType(np.int32, [batch_size, unknown_dim()])


@_search_operator("GreedySearch", shape=infer_greedy_search_shape)
def greedy_search(
    xp: Namespace,
    input_ids: Int32,
    max_length: Int32,
    min_length: OptionalInt32,
    repetition_penalty: OptionalFloat,
    vocab_mask: OptionalInt32,
    prefix_vocab_mask: OptionalInt32,
    attention_mask: OptionalInt32,
    *,
    prepared: SearchAttributes,
    decoder: Subgraph,
    init_decoder: Subgraph | None = None,
) -> Array:
    inputs = SearchInputs(
        input_ids, max_length, min_length, repetition_penalty, vocab_mask, prefix_vocab_mask, attention_mask
    )
    return run_search(xp, GreedySearch(prepared), Subgraphs(decoder, None, init_decoder), inputs, prepared).sequences


def infer_sampling_shape(
    *inputs: TensorType | None,
    prepared: SearchAttributes,
    decoder: Subgraph,
    eos_token_id: int,
    pad_token_id: int,
    encoder: Subgraph | None = None,
    init_decoder: Subgraph | None = None,
    model_type: int = 0,
    decoder_start_token_id: int = -1,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    temperature: float = 1.0,
    presence_penalty: float = 0.0,
    top_p: float = 0.0,
    filter_value: float = -1e20,
    min_tokens_to_keep: int = 0,
    custom: int = 0,
) -> list[TensorType]:
    batch_size = _infer_batch_size(inputs[0], Subgraphs(decoder, encoder, init_decoder), prepared, ModelType.GPT)
    return [TensorType(dtype, [batch_size, unknown_dim()]) for dtype in (np.int32, np.float32)]


@_search_operator("Sampling", shape=infer_sampling_shape, outputs=2)
def sampling(
    xp: Namespace,
    input_ids: Int32,
    max_length: Int32,
    min_length: OptionalInt32,
    repetition_penalty: OptionalFloat,
    vocab_mask: OptionalInt32,
    prefix_vocab_mask: OptionalInt32,
    attention_mask: OptionalInt32,
    presence_mask: OptionalInt32,
    seed: OptionalInt32,
    *,
    node: Node,
    prepared: SearchAttributes,
    decoder: Subgraph,
    init_decoder: Subgraph | None = None,
) -> tuple[Array, ...]:
    inputs = SearchInputs(
        input_ids,
        max_length,
        min_length,
        repetition_penalty,
        vocab_mask,
        prefix_vocab_mask,
        attention_mask,
        presence_mask=presence_mask,
        seed=seed,
    )
    records_logits = _has_output(node, _FILTERED_LOGITS_INDEX)
    strategy = Sampling(xp, inputs, prepared, records_logits=records_logits)
    result = run_search(xp, strategy, Subgraphs(decoder, None, init_decoder), inputs, prepared)
    return result.sequences, strategy.get_filtered_logits(result.state)
