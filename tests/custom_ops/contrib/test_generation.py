"""BeamSearch, WhisperBeamSearch, GreedySearch and Sampling on tiny subgraphs, with onnxruntime as the oracle."""

import logging
from contextvars import ContextVar
from unittest import mock

import numpy as np
import onnx
import pytest

import tenonrt
from tenonrt import errors
from tenonrt._runtime.executor import Executor
from tenonrt.plugin import NUMPY, Unknown
from tenonrt_contrib.generation.greedy_search import GreedySearch
from tenonrt_contrib.generation.row_operations import find_smallest_keys
from tenonrt_contrib.generation.scores import to_descending_keys
from tenonrt_loops.tracing.namespace import TracingNamespace
from tests.support import models
from tests.support.compiler import CPU, REFERENCE, build_options, generate_floats
from tests.support.generation_models import (
    BUFFER_INPUTS,
    FEATURE_COUNT,
    PAD,
    START,
    VOCAB_SIZE,
    build_cross_attention_decoder,
    build_encoder,
    build_gpt_decoder,
    build_search_model,
    generate_weights,
    to_feeds,
)
from tests.support.models import create_onnxruntime_session

WEIGHTS = generate_weights(eos_bias=2.0)
PROMPTS = [[PAD, PAD, 5, 6], [7, 8, 9, 7], [PAD, 30, 40, PAD], [11, 12, 11, 50]]
BATCH_SIZE = len(PROMPTS)
MAX_LENGTH = 14
BEAM_OUTPUTS = ("sequences", "sequences_scores", "scores")
GREEDY_INPUTS = {"input_ids": PROMPTS, "max_length": MAX_LENGTH, "min_length": 0}
BEAM_INPUTS = GREEDY_INPUTS | {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 1.0}
WHISPER_INPUTS = BEAM_INPUTS | {"input_ids": 2 * generate_floats(BATCH_SIZE, FEATURE_COUNT, 5)}
GPT = {"decoder": build_gpt_decoder(WEIGHTS)}
TIMESTAMP_IDS = {
    "eos_token_id": 12,
    "decoder_start_token_id": 13,
    "translate_token_id": 14,
    "transcribe_token_id": 15,
    "start_of_lm_token_id": 16,
    "no_timestamps_token_id": 17,
    "beginning_timestamp_token_id": 20,
}


current_provider = ContextVar("current_provider")


@pytest.fixture(autouse=True, params=[REFERENCE, pytest.param(CPU, marks=pytest.mark.full)])
def select_provider(request):
    """Runs each test on NumPy and in generated code."""
    current_provider.set(request.param)


def create_session(model, settings=None):
    return models.create_session(model, [current_provider.get()], settings)


only_compiled = pytest.mark.parametrize("select_provider", [CPU], indirect=True)
only_reference = pytest.mark.parametrize("select_provider", [REFERENCE], indirect=True)


def build_encoder_decoder(is_whisper=False, has_logits=True, weights=WEIGHTS, **decoder_options):
    return {
        "encoder": build_encoder(weights, is_whisper, has_logits),
        "decoder": build_cross_attention_decoder(weights, is_whisper, **decoder_options),
        "model_type": 2 if is_whisper else 1,
        "decoder_start_token_id": START,
    }


def mark_full(*cases):
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.full) for case in cases]


def generate_mask(*shape):
    return np.random.default_rng(shape).integers(0, 2, shape)


T5 = build_encoder_decoder()
WHISPER = build_encoder_decoder(is_whisper=True)
SEARCHES = {
    "greedy": ("GreedySearch", GREEDY_INPUTS, GPT),
    "sampling": ("Sampling", GREEDY_INPUTS | {"seed": 7}, GPT | {"top_p": 0.8}),
    "gpt": ("BeamSearch", BEAM_INPUTS, GPT),
    "t5": ("BeamSearch", BEAM_INPUTS, T5),
    "whisper": ("WhisperBeamSearch", WHISPER_INPUTS, WHISPER),
}
SHARED_OPTIONS = {
    "defaults": ({}, {}),
    "min_length": ({"min_length": 9}, {}),
    "repetition_penalty": ({"repetition_penalty": 1.7, "min_length": 9}, {}),
    "vocab_mask": ({"vocab_mask": generate_mask(VOCAB_SIZE)}, {}),
    "prefix_vocab_mask": ({"prefix_vocab_mask": generate_mask(BATCH_SIZE, VOCAB_SIZE)}, {}),
    "unigrams": ({"min_length": 9}, {"no_repeat_ngram_size": 1}),
    "bigrams": ({"min_length": 12}, {"no_repeat_ngram_size": 2}),
    "trigrams": ({}, {"no_repeat_ngram_size": 3, "eos_token_id": -1}),
}


def build_case(search, inputs=None, attributes=None, outputs=None):
    """Returns the model and the feeds of `SEARCHES[search]`, with overrides. None removes an input or an attribute."""
    op_type, default_inputs, default_attributes = SEARCHES[search]
    inputs, attributes = (
        {name: value for name, value in (defaults | (overrides or {})).items() if value is not None}
        for defaults, overrides in ((default_inputs, inputs), (default_attributes, attributes))
    )
    feeds = to_feeds(**inputs)
    outputs = outputs or (BEAM_OUTPUTS if "Beam" in op_type else ["sequences"])
    return build_search_model(op_type, feeds, outputs, **attributes), feeds


def run_case(*arguments, **keywords):
    model, feeds = build_case(*arguments, **keywords)
    options = build_options()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = create_session(model, options)
    results = session.run(None, feeds)
    assert {assignment.provider for assignment in session.get_assignments()} - {None} == {current_provider.get()}
    return results


def run_oracle(*arguments, **keywords):
    model, feeds = build_case(*arguments, **keywords)
    return run_each_entry(create_onnxruntime_session(model), feeds)


def run_each_entry(oracle, feeds):
    """Runs a beam search on one batch entry at a time, since onnxruntime's entries affect when the others stop."""
    if "num_beams" not in feeds or feeds["input_ids"].ndim < 2:
        return oracle.run(None, feeds)
    batch_feeds = {name: array for name, array in feeds.items() if array.ndim > 1 and name != "cross_qk_layer_head"}
    entry_results = [
        oracle.run(None, feeds | {name: array[[entry]] for name, array in batch_feeds.items()})
        for entry in range(len(feeds["input_ids"]))
    ]
    return [np.concatenate(results, 1 if results[0].ndim == 4 else 0) for results in zip(*entry_results)]


def assert_same_results(actual, expected, prompt_length=4):
    """onnxruntime leaves the steps after the last one unwritten, in `scores` and in a rank-2 `sequences`."""
    sequences, expected_sequences = actual[0], expected[0].copy()
    if sequences.ndim == 2:
        is_finished = (expected_sequences[:, prompt_length:] == PAD).all(axis=0)
        expected_sequences[:, prompt_length:][:, np.logical_or.accumulate(is_finished)] = PAD
    np.testing.assert_array_equal(sequences, expected_sequences, strict=True)
    if len(expected) > 1:
        np.testing.assert_allclose(actual[1], expected[1], rtol=1e-4, strict=True)
    if len(expected) > 2:
        assert actual[2].shape == expected[2].shape
        has_run = actual[2].any(axis=(2, 3))
        assert has_run[0].all()
        np.testing.assert_allclose(actual[2][has_run], expected[2][has_run], rtol=1e-4, atol=1e-4, strict=True)


def assert_case_matches(*arguments, **keywords):
    actual = run_case(*arguments, **keywords)
    assert_same_results(actual, run_oracle(*arguments, **keywords))
    return actual


@pytest.mark.parametrize("option", SHARED_OPTIONS)
@pytest.mark.parametrize("search", ["greedy", *mark_full("sampling", "gpt", "t5", "whisper")])
def test_each_logits_processor_matches_onnxruntime(search, option):
    assert_case_matches(search, *SHARED_OPTIONS[option])


@pytest.mark.parametrize("search", ["greedy", *mark_full("gpt", "t5")])
def test_an_attention_mask_replaces_the_mask_of_pad_tokens(search):
    mask = [[1, 0, 1, 1], [0, 1, 1, 1], [1, 1, 0, 1], [1, 1, 1, 1]]
    assert_case_matches(search, {"attention_mask": mask, "min_length": 9})


@pytest.mark.parametrize("early_stopping", [0, *mark_full(1)])
@pytest.mark.parametrize("search", ["gpt", *mark_full("t5")])
def test_beams_finish_and_rank_as_in_onnxruntime(search, early_stopping):
    model, feeds = build_case(search, attributes={"early_stopping": early_stopping})
    session = create_session(model)
    oracle = create_onnxruntime_session(model)
    rng = np.random.default_rng(0)
    for beam_count, length_penalty in [(1, 1.0), (2, 0.0), (2, 1.0), (3, 2.0), (4, -1.0), (5, 0.6)]:
        feeds |= to_feeds(
            input_ids=rng.integers(4, VOCAB_SIZE, (6, 4)),
            num_beams=beam_count,
            num_return_sequences=beam_count,
            length_penalty=length_penalty,
        )
        assert_same_results(session.run(None, feeds), run_each_entry(oracle, feeds))


def test_a_beam_search_entry_does_not_depend_on_the_other_entries():
    prompts = np.random.default_rng(0).integers(4, VOCAB_SIZE, (24, 4))
    model, feeds = build_case("gpt", {"input_ids": prompts, "num_beams": 2, "length_penalty": 2.0})
    session = create_session(model)
    actual = session.run(None, feeds)
    sequences, sequences_scores, scores = run_each_entry(session, feeds)
    np.testing.assert_array_equal(actual[0], sequences)
    np.testing.assert_allclose(actual[1], sequences_scores, rtol=1e-5)
    np.testing.assert_allclose(actual[2], scores, rtol=1e-5, atol=1e-5)
    assert not np.array_equal(create_onnxruntime_session(model).run(None, feeds)[0], sequences)


@pytest.mark.parametrize("search", ["gpt", *mark_full("greedy", "sampling")])
def test_init_decoder_runs_the_first_step(search):
    init_decoder = build_gpt_decoder(WEIGHTS | {"head": -WEIGHTS["head"]}, "init_decoder")
    sequences, *_ = assert_case_matches(search, attributes={"init_decoder": init_decoder})
    assert not np.array_equal(sequences, run_case(search)[0])


@pytest.mark.full
def test_a_decoder_with_a_static_row_count_gets_a_row_for_each_beam():
    decoder = build_gpt_decoder(WEIGHTS)
    row_count = BATCH_SIZE * BEAM_INPUTS["num_beams"]
    decoder.input[0].type.tensor_type.shape.dim[0].dim_value = row_count
    decoder.initializer.append(onnx.numpy_helper.from_array(np.array([row_count, -1]), "ids_shape"))
    decoder.node[0].input[1] = "reshaped_ids"
    decoder.node.insert(0, onnx.helper.make_node("Reshape", ["input_ids", "ids_shape"], ["reshaped_ids"]))
    model, feeds = build_case("gpt", attributes={"decoder": decoder})
    assert_same_results(create_session(model).run(None, feeds), run_oracle("gpt"))


@pytest.mark.parametrize("search", ["greedy", *mark_full("gpt")])
def test_logits_beyond_vocab_size_are_ignored(search):
    decoder = build_gpt_decoder(generate_weights(eos_bias=2.0, logits_width=VOCAB_SIZE + 8))
    actual = run_case(search, attributes={"decoder": decoder, "vocab_size": VOCAB_SIZE})
    assert_same_results(actual, run_oracle(search))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"has_logits": False},
        {"optional_inputs": ["encoder_input_ids", "encoder_hidden_states"]},
        *mark_full(
            {"optional_inputs": ["encoder_input_ids"]},
            {"optional_inputs": ["encoder_hidden_states"]},
            {"takes_sequence": True},
        ),
    ],
    ids=str,
)
def test_each_t5_signature_matches_onnxruntime(options):
    assert_case_matches("t5", attributes=build_encoder_decoder(**options))


@pytest.mark.parametrize(
    ("search", "input_count"),
    [("t5", 3), *mark_full(("greedy", 1), ("gpt", 1), ("gpt", 3), ("t5", 1), ("whisper", 1), ("whisper", 3))],
)
def test_fixed_capacity_pasts_give_the_results_of_growing_ones(search, input_count):
    buffer_inputs = list(BUFFER_INPUTS)[:input_count]
    if search in ("greedy", "gpt"):
        attributes = {"decoder": build_gpt_decoder(WEIGHTS, buffer_inputs=buffer_inputs)}
    else:
        attributes = build_encoder_decoder(search == "whisper", optional_inputs=buffer_inputs)
    inputs = {"max_length": 8, "min_length": 7}
    assert_same_results(run_case(search, inputs, attributes), run_oracle(search, inputs))


@pytest.mark.full
def test_subgraphs_read_initializers_and_feeds_of_the_outer_graph():
    model, feeds = build_case("t5")
    for attribute in model.graph.node[0].attribute:
        if attribute.HasField("g"):
            attribute.g.ClearField("initializer")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(x, name) for name, x in WEIGHTS.items() if name != "head"
    )
    model.graph.input.append(onnx.helper.make_tensor_value_info("head", onnx.TensorProto.FLOAT, WEIGHTS["head"].shape))
    assert_same_results(create_session(model).run(None, feeds | {"head": WEIGHTS["head"]}), run_oracle("t5"))


@pytest.mark.full
def test_an_encoder_with_logits_can_generate_a_single_token():
    expected = run_oracle("t5", {"max_length": 2}, build_encoder_decoder(has_logits=False))
    assert_same_results(run_case("t5", {"max_length": 2}), expected)


@pytest.mark.parametrize(
    "inputs",
    [
        {"decoder_input_ids": [[START, 9, 4], [START, 8, 5], [START, 7, 6], [START, 9, 9]]},
        {"temperature": 0.6},
        {"extra_decoding_ids": [[9]] * BATCH_SIZE, "cross_qk_layer_head": [[0, 1]]},
    ],
    ids=lambda inputs: next(iter(inputs)),
)
def test_whispers_own_inputs_match_onnxruntime(inputs):
    assert_case_matches("whisper", inputs)


@pytest.mark.full
def test_beam_search_runs_a_whisper_model():
    assert_case_matches("t5", WHISPER_INPUTS, WHISPER)


@pytest.mark.parametrize("prompt", [[13], *mark_full([13, 15, 22], [13, 22, 5, 30])], ids=str)
def test_timestamp_rules_match_onnxruntime(prompt):
    head_bias = np.where(np.arange(VOCAB_SIZE) < 20, 1.0, -np.arange(VOCAB_SIZE) / 40).astype(np.float32)
    attributes = build_encoder_decoder(is_whisper=True, weights=WEIGHTS | {"head_bias": head_bias}) | TIMESTAMP_IDS
    inputs = {"logits_processor": 1, "decoder_input_ids": [prompt] * BATCH_SIZE}
    sequences, *_ = assert_case_matches("whisper", inputs, attributes)
    generated = sequences[..., len(prompt) :]
    assert (generated >= 20).any()
    assert (generated < 12).any()


def test_non_speech_probs_is_the_probability_of_the_no_speech_token_in_the_first_step():
    outputs = ["sequences", "", "", "", "non_speech_probs"]
    _, probabilities = run_case("whisper", attributes={"no_speech_token_id": 5}, outputs=outputs)
    _, _, scores = run_oracle("whisper")
    np.testing.assert_allclose(probabilities, np.exp(scores[0, :, 0, 5]), rtol=1e-4, strict=True)


@pytest.mark.full
def test_float16_penalties_give_float16_scores():
    _, feeds = build_case("gpt")
    feeds["length_penalty"] = np.float16([1])
    actual = create_session(build_search_model("BeamSearch", feeds, BEAM_OUTPUTS[:2], **GPT)).run(None, feeds)
    sequences, scores, _ = run_oracle("gpt")
    np.testing.assert_array_equal(actual[0], sequences)
    np.testing.assert_allclose(actual[1], scores.astype(np.float16), rtol=1e-3, strict=True)


@pytest.mark.parametrize(
    "attributes",
    [
        {"top_p": 0.5, "temperature": 1.8},
        {"top_p": 0.7, "custom": 1},
        *mark_full({"top_p": 1.0}, {"top_p": 0.01, "min_tokens_to_keep": 4}, {"top_p": 0.3, "filter_value": 0.5}),
    ],
    ids=str,
)
def test_sampling_draws_the_tokens_that_onnxruntime_does(attributes):
    model, feeds = build_case("sampling", {"min_length": 10}, attributes)
    session = create_session(model)
    oracle = create_onnxruntime_session(model)
    for seed in (0, 12345, 2**31 - 1):
        feeds |= to_feeds(seed=seed)
        assert_same_results(session.run(None, feeds), oracle.run(None, feeds))


def test_sampling_repeats_for_a_seed_whose_default_is_0():
    model, feeds = build_case("sampling")
    session = create_session(model)
    first, other, repeated = (session.run(None, feeds | to_feeds(seed=seed))[0] for seed in (0, 99, 0))
    np.testing.assert_array_equal(repeated, first)
    np.testing.assert_array_equal(run_case("sampling", {"seed": None})[0], first)
    assert not np.array_equal(other, first)


def test_sampling_follows_the_penalized_and_filtered_distribution():
    sample_count = 4000
    logits = np.full(VOCAB_SIZE, -30, np.float32)
    logits[10:14] = 2 * np.log([0.5, 0.3, 0.15, 0.05])
    logits[11] += 2 * 3
    presence_mask = np.zeros([sample_count, VOCAB_SIZE], int)
    presence_mask[:, 11] = 1
    decoder = build_gpt_decoder(WEIGHTS | {"head": 0 * WEIGHTS["head"], "head_bias": logits})
    sequences, filtered_logits = run_case(
        "sampling",
        {"input_ids": [[5]] * sample_count, "max_length": 2, "presence_mask": presence_mask},
        {"decoder": decoder, "temperature": 2.0, "presence_penalty": 3.0, "top_p": 0.9},
        ["sequences", "filtered_logits"],
    )
    expected = np.zeros(VOCAB_SIZE)
    expected[10:13] = np.array([0.5, 0.3, 0.15]) / 0.95
    np.testing.assert_allclose(np.exp(filtered_logits[0]) / 0.95, expected, rtol=1e-5)
    counts = np.bincount(sequences[:, 1], minlength=VOCAB_SIZE)
    standard_deviations = np.sqrt(sample_count * expected * (1 - expected))
    assert (np.abs(counts - sample_count * expected) <= 4 * standard_deviations).all()


def test_sampling_with_a_top_p_of_0_is_greedy():
    assert_same_results(run_case("sampling", attributes={"top_p": 0.0}), run_oracle("greedy"))


@pytest.mark.full
@pytest.mark.parametrize(("search", "shape"), [("greedy", ()), ("sampling", ()), ("gpt", (2,)), ("t5", (2,))])
def test_an_empty_batch_gives_no_sequences(search, shape):
    sequences, *_ = run_case(search, {"input_ids": np.zeros([0, 4], int)})
    assert sequences.shape == (0, *shape, MAX_LENGTH)


@pytest.mark.parametrize(("width", "k"), [(2, 2), (7, 6), (1000, 8), (1000, 256)])
@only_reference
def test_top_k_equals_a_stable_sort(width, k):
    scores = np.random.default_rng(0).integers(0, 50, (3, width)).astype(np.float32)
    scores[0, 1:] = -np.inf
    scores[1, :2] = [-0.0, np.nan]
    actual = find_smallest_keys(NUMPY, to_descending_keys(NUMPY, scores), k)
    np.testing.assert_array_equal(actual, np.argsort(-scores, axis=1, kind="stable")[:, :k])


@pytest.mark.parametrize("search", ["gpt", *mark_full("greedy", "sampling", "t5", "whisper")])
@only_compiled
def test_a_search_is_one_compiled_partition_for_all_runs(search, caplog):
    model, feeds = build_case(search)
    oracle = create_onnxruntime_session(model)
    runs = [feeds, feeds | to_feeds(max_length=20, min_length=18), feeds | {"input_ids": feeds["input_ids"][:1]}]
    with caplog.at_level(logging.INFO):
        session = create_session(model, build_options(log_severity_level=1))
        for run_feeds in runs:
            assert_same_results(session.run(None, run_feeds), run_each_entry(oracle, run_feeds))
    assert caplog.text.count(f"{CPU} runs") == 1
    assert f"{REFERENCE} runs" not in caplog.text


@pytest.mark.parametrize("search", ["sampling", *mark_full("greedy", "gpt", "t5", "whisper")])
def test_onnxruntime_runs_a_search_that_was_saved_as_ort(search, tmp_path):
    model, feeds = build_case(search)
    path = tmp_path / "search.ort"
    tenonrt.save_model(tenonrt.load_model(model.SerializeToString()), path)
    assert_same_results(create_session(path).run(None, feeds), run_each_entry(create_onnxruntime_session(path), feeds))


@pytest.mark.parametrize("search", ["t5", *mark_full("gpt", "whisper")])
def test_onnxruntime_runs_a_search_that_was_saved_optimized(search, tmp_path):
    model, feeds = build_case(search)
    path = tmp_path / "search.onnx"
    actual = create_session(model, settings=build_options(optimized_model_filepath=str(path))).run(None, feeds)
    assert_same_results(actual, run_each_entry(create_onnxruntime_session(path), feeds))


@only_reference
def test_terminate_stops_a_search_before_its_next_step():
    model, feeds = build_case("greedy", {"min_length": MAX_LENGTH})
    session = create_session(model)
    options = tenonrt.RunOptions()
    select_tokens = GreedySearch.select_tokens

    def request_termination(*arguments):
        options.terminate = True
        return select_tokens(*arguments)

    with (
        mock.patch.object(GreedySearch, "select_tokens", autospec=True, side_effect=request_termination) as selection,
        pytest.raises(errors.Fail, match="terminate flag"),
    ):
        session.run(None, feeds, options)
    assert selection.call_count == 1
    assert_same_results(session.run(None, feeds), create_onnxruntime_session(model).run(None, feeds))


def remove_last_input(graph):
    result = onnx.GraphProto()
    result.CopyFrom(graph)
    removed = result.input.pop()
    result.initializer.append(onnx.numpy_helper.from_array(np.zeros([2, 1, 2, 0, 4], np.float32), removed.name))
    return result


REFUSED_BY_BOTH = [
    ("greedy", {"max_length": 4}, {}, "prompt has length 4, but its input 'max_length' allows at most 3"),
    ("greedy", {"max_length": 20000}, {}, r"'max_length' is 20000, but must be in \[1, 16384\]"),
    ("greedy", {"max_length": [8, 9]}, {}, r"'max_length' has shape \[2\], but must have exactly one element"),
    (
        "greedy",
        {"input_ids": [5, 6]},
        {},
        r"'input_ids' has shape \[2\], but must have \[batch_size, sequence_length\]",
    ),
    ("greedy", {"repetition_penalty": 0.0}, {}, "'repetition_penalty' must be positive"),
    ("greedy", {"vocab_mask": [1, 0]}, {}, r"'vocab_mask' has shape \[2\], but must have \[vocab_size=80\]"),
    ("greedy", {"prefix_vocab_mask": [[1] * 80]}, {}, r"'prefix_vocab_mask' .* \[batch_size=4, vocab_size=80\]"),
    ("greedy", {"attention_mask": [[1]]}, {}, r"'attention_mask' .* \[batch_size=4, sequence_length=4\]"),
    ("greedy", {"input_ids": [[5, 80]]}, {}, "Gather.* 80"),
    ("greedy", {}, {"vocab_size": 81}, "'vocab_size' is 81, but its decoder has only 80 logits"),
    ("greedy", {}, T5, "model_type is 1, but must be one of 0"),
    ("greedy", {}, {"decoder": remove_last_input(GPT["decoder"])}, "'decoder' has 4 inputs, but must have 5"),
    ("sampling", {"seed": -1}, {}, "'seed' is -1"),
    ("sampling", {"presence_mask": [[1]]}, {}, r"'presence_mask' has shape \[1, 1\]"),
    ("sampling", {}, {"min_tokens_to_keep": 80}, r"'min_tokens_to_keep' is 80, but must be in \[0, 80\)"),
    ("gpt", {"num_beams": 0}, {}, r"'num_beams' is 0, but must be in \[1, 128\]"),
    ("gpt", {"num_beams": 129}, {}, "'num_beams' is 129"),
    ("gpt", {"num_return_sequences": 4}, {}, r"'num_return_sequences' is 4, but must be in \[1, 3\]"),
    ("gpt", {"logits_processor": -1}, {}, "'logits_processor' is -1"),
    ("gpt", {"input_ids": [[5.0]]}, {}, "'input_ids' is float32, but model_type 0 takes int32 tokens"),
    ("gpt", {}, {"model_type": 3}, "model_type is 3, but must be one of 0, 1, 2"),
    ("t5", {}, {"encoder": None}, "'encoder' is required"),
    ("t5", {}, {"decoder_start_token_id": -1}, "'decoder_start_token_id' is -1"),
    ("t5", {}, {"encoder": WHISPER["encoder"]}, "'encoder' has 10 outputs, but must have 4"),
    ("whisper", {"input_ids": [[1.0]]}, {}, r"'input_ids' .* \[batch_size, feature_size, frame_count\]"),
    ("whisper", {"logits_processor": 1}, {}, "'beginning_timestamp_token_id' is -1"),
    ("whisper", {}, {"decoder_output_cross_qk": 1}, "'decoder_output_cross_qk' is set, which onnxruntime's CPU"),
]


@pytest.mark.parametrize(("search", "inputs", "attributes", "pattern"), REFUSED_BY_BOTH, ids=lambda x: str(x)[:24])
def test_what_onnxruntime_refuses_gets_an_error_that_names_the_cause(search, inputs, attributes, pattern):
    with pytest.raises(errors.Error, match=pattern):
        run_case(search, inputs, attributes)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_oracle(search, inputs, attributes)


@pytest.mark.parametrize(
    ("search", "inputs", "attributes", "pattern"),
    [
        ("greedy", {"input_ids": np.zeros([2, 0], int)}, {}, "its prompt has length 0"),
        ("whisper", {"decoder_input_ids": [[START]]}, {}, r"'decoder_input_ids' .* \[batch_size=4, sequence_length\]"),
        ("whisper", {"decoder_input_ids": [START]}, {}, r"'decoder_input_ids' has shape \[1\]"),
        ("sampling", {"vocab_mask": [0] * 80}, {"temperature": 0.5}, "no token has a finite score"),
    ],
)
def test_an_input_without_a_defined_result_is_refused(search, inputs, attributes, pattern):
    with pytest.raises(errors.InvalidArgument, match=pattern):
        run_case(search, inputs, attributes)


@only_compiled
@pytest.mark.parametrize("search", ["greedy", *mark_full("gpt")])
def test_only_a_run_without_options_takes_the_fast_path_of_an_uncompiled_searchs_decoder(search, monkeypatch):
    monkeypatch.setattr(TracingNamespace, "loop", mock.Mock(side_effect=Unknown("the test refuses loops")))
    model, feeds = build_case(search)
    session = create_session(model)
    expected = session.run(None, feeds, tenonrt.RunOptions())
    session.run(None, feeds)
    with mock.patch.object(Executor, "run", autospec=True, side_effect=Executor.run) as run_executor:
        assert_same_results(session.run(None, feeds), expected)
        assert run_executor.call_count == 1
        session.run(None, feeds, tenonrt.RunOptions())
        assert run_executor.call_count > 3
