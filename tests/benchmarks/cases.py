"""The benchmark's cases. A feed generator is a function from a NumPy random generator to one set of feeds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np


@dataclass(frozen=True)
class Case:
    model: str
    generate_feeds: Callable
    is_neural: bool = True
    unquantized_model: str | None = None
    """The float model against which the accuracy of a quantized `model` is measured."""
    generate_padded_feeds: Callable | None = None
    """Generates feeds that are checked for accuracy, and not timed."""
    make_resized_generator: Callable | None = None
    """Maps a sequence length to a feed generator, to time the first run at a new length."""

    def generate_feed_sets(self, rng, count):
        return [self.generate_feeds(rng) for _ in range(count)]


def make_float_generator(name, *shape):
    return lambda rng: {name: rng.standard_normal(shape, np.float32)}


def generate_token_ids(rng, batch_size, length):
    return rng.integers(1000, 20000, (batch_size, length))


def make_token_id_generator(batch_size, length):
    return lambda rng: {"input_ids": generate_token_ids(rng, batch_size, length)}


def make_token_generator(batch_size, length):
    def generate_feeds(rng):
        ids = generate_token_ids(rng, batch_size, length)
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    return generate_feeds


def generate_padded_tokens(rng, valid_lengths, length, second_segment_starts):
    """Each row is padded on the right to `length`. Its valid tokens have type 1 from its second segment's start."""
    positions = np.arange(length)
    mask = (positions < valid_lengths[:, None]).astype(np.int64)
    return {
        "input_ids": generate_token_ids(rng, len(valid_lengths), length) * mask,
        "attention_mask": mask,
        "token_type_ids": np.where(positions >= np.reshape(second_segment_starts, (-1, 1)), mask, 0),
    }


def make_padded_token_generator(batch_size, length):
    """The valid lengths decrease from `length` to 0. The second half of each valid range has token type 1."""
    valid_lengths = np.linspace(length, 0, batch_size).round()
    return lambda rng: generate_padded_tokens(rng, valid_lengths, length, valid_lengths // 2)


def make_pair_generator(batch_size, min_length, max_length):
    """Query and passage pairs. Their lengths are evenly spaced, and in random order."""
    valid_lengths = np.linspace(min_length, max_length, batch_size).round()
    return lambda rng: generate_padded_tokens(rng, rng.permutation(valid_lengths), max_length, min_length // 2)


def make_decode_generator(past_length):
    def generate_feeds(rng):
        kv_cache = {f"past_{index}": rng.standard_normal((1, 12, past_length, 64), np.float32) for index in range(12)}
        return {"input_ids": generate_token_ids(rng, 1, 1), **kv_cache}

    return generate_feeds


def make_phoneme_generator(length):
    """The noise scales are 0, so that the output is deterministic."""
    constant_feeds = {"input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}
    return lambda rng: {"input": rng.integers(14, 60, (1, length)), **constant_feeds}


def generate_t5_feeds(rng):
    return {"input_ids": generate_token_ids(rng, 1, 24), "memory": rng.standard_normal((1, 70, 512), np.float32)}


def make_text_case(model, batch_size, length, **fields):
    generate_feeds = make_token_generator(batch_size, length)
    return Case(model, generate_feeds, generate_padded_feeds=make_padded_token_generator(4, 37), **fields)


generate_image_feeds = make_float_generator("x", 1, 3, 224, 224)

MAIN_SUITE = {
    "mlp-1": Case("mlp", make_float_generator("X", 1, 30), is_neural=False),
    "lightgbm-1": Case("lightgbm", make_float_generator("X", 1, 30), is_neural=False),
    "lightgbm-10k": Case("lightgbm", make_float_generator("X", 10000, 30), is_neural=False),
    "lstm-100": Case("lstm", make_float_generator("x", 100, 1, 64)),
    "mobilenetv2-1": Case("mobilenetv2", generate_image_feeds),
    "resnet18-1": Case("resnet18", generate_image_feeds),
    "resnet50-1": Case("resnet50", generate_image_feeds),
    "minilm-1x16": make_text_case("minilm", 1, 16, make_resized_generator=partial(make_token_generator, 1)),
    "minilm-8x128": make_text_case("minilm", 8, 128, make_resized_generator=partial(make_token_generator, 8)),
    "minilm_int8-1x16": make_text_case("minilm_int8", 1, 16, unquantized_model="minilm"),
    "minilm_int8-8x128": make_text_case("minilm_int8", 8, 128, unquantized_model="minilm"),
    "whisper_encoder-1": Case("whisper_encoder", make_float_generator("x", 1, 80, 3000)),
    "gpt2_step-256": Case("gpt2_step", make_decode_generator(256)),
    "gpt2_step_q4-256": Case("gpt2_step_q4", make_decode_generator(256), unquantized_model="gpt2_step"),
}
FIRST_SUITE = {
    "detector-1": Case("detector", make_float_generator("x", 1, 3, 416, 416)),
    "unet-1": Case("unet", make_float_generator("x", 1, 3, 160, 160)),
    "piper-60": Case("piper", make_phoneme_generator(60)),
    "t5_decoder-1x24": Case("t5_decoder", generate_t5_feeds),
    "resnet18_qdq-1": Case("resnet18_qdq", generate_image_feeds, unquantized_model="resnet18"),
    "vit-2": Case("vit", make_float_generator("x", 2, 3, 224, 224)),
    "random_forest-1k": Case("random_forest", make_float_generator("X", 1000, 30), is_neural=False),
}
SECOND_SUITE = {
    "convnext-1": Case("convnext", generate_image_feeds),
    "swin-1": Case("swin", generate_image_feeds),
    "wav2vec2-1": Case("wav2vec2", make_float_generator("x", 1, 32000)),
    "llama-1x90": Case("llama", make_token_id_generator(1, 90)),
    "regnet-3": Case("regnet", make_float_generator("x", 3, 3, 224, 224)),
    "segformer-1": Case("segformer", make_float_generator("x", 1, 3, 256, 256)),
}
THIRD_SUITE = {
    "levit_scaled-4": Case("levit_scaled", make_float_generator("x", 4, 3, 224, 224)),
    "focalnet-1": Case("focalnet", generate_image_feeds),
    "convbert-2x96": Case("convbert", make_token_id_generator(2, 96)),
    "encodec_decoder-1x75": Case("encodec_decoder", make_float_generator("x", 1, 128, 75)),
    "patchtst-8": Case("patchtst", make_float_generator("x", 8, 512, 7)),
    "esrgan-1": Case("esrgan", make_float_generator("x", 1, 3, 48, 48)),
}
TEXT_SUITE = {
    "reranker-32x200": Case(
        "reranker", make_pair_generator(32, 30, 200), generate_padded_feeds=make_padded_token_generator(4, 37)
    ),
    "bert_base_int8-1x128": make_text_case("bert_base_int8", 1, 128, unquantized_model="bert_base"),
}
ILL_CONDITIONED_SUITE = {"levit-4": Case("levit", make_float_generator("x", 4, 3, 224, 224))}
"""These fail the accuracy check. onnxruntime's own optimization levels differ on them by a relative error of 0.2."""
SUITES = {
    "main": MAIN_SUITE,
    "first": FIRST_SUITE,
    "second": SECOND_SUITE,
    "third": THIRD_SUITE,
    "text": TEXT_SUITE,
    "ill_conditioned": ILL_CONDITIONED_SUITE,
}
CASES = {name: case for suite in SUITES.values() for name, case in suite.items()}
NEW_LENGTHS = np.random.default_rng(0).permutation(range(3, 151, 3)).tolist()
"""There are enough that one preempted run does not dominate the mean. No case is timed at one of these lengths."""


def expand_suites(names):
    """Replaces each suite's name with the names of its cases."""
    return [case_name for name in names for case_name in SUITES.get(name, [name])]
