"""Tiny GPT-2, T5 and Whisper models with random weights, as the subgraphs of the text generation operators."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

VOCAB_SIZE = 80
HIDDEN_SIZE = 8
FEATURE_COUNT = 3
PAD = 1
EOS = 2
START = 3
LAYERS = range(2)
BUFFER_INPUTS = {"past_sequence_length": "int32[1]", "beam_width": "int32[1]", "cache_indirection": "int32[N, K, P]"}
_ATTENTION = "com.microsoft.MultiHeadAttention<num_heads = 2"
_SELF_CACHES = [f"{kind}_self_{layer}" for layer in LAYERS for kind in ("key", "value")]
_CROSS_CACHES = [f"{kind}_cross_{layer}" for layer in LAYERS for kind in ("key", "value")]
_BEAM_INPUTS = (
    "input_ids max_length min_length num_beams num_return_sequences length_penalty repetition_penalty vocab_mask "
    "prefix_vocab_mask attention_mask decoder_input_ids logits_processor"
)
_GREEDY_INPUTS = "input_ids max_length min_length repetition_penalty vocab_mask prefix_vocab_mask attention_mask"
_INPUT_NAMES = {
    "BeamSearch": _BEAM_INPUTS,
    "WhisperBeamSearch": f"{_BEAM_INPUTS} cross_qk_layer_head extra_decoding_ids temperature",
    "GreedySearch": _GREEDY_INPUTS,
    "Sampling": f"{_GREEDY_INPUTS} presence_mask seed",
}


def generate_weights(eos_bias=3.0, logits_width=VOCAB_SIZE):
    """A larger `eos_bias` ends sequences sooner."""
    rng = np.random.default_rng(0)
    shapes = {
        "tokens": (VOCAB_SIZE, HIDDEN_SIZE),
        "positions": (64, HIDDEN_SIZE),
        "feature_projection": (FEATURE_COUNT, HIDDEN_SIZE),
        "head": (HIDDEN_SIZE, VOCAB_SIZE),
    }
    for layer in LAYERS:
        shapes[f"qkv{layer}"] = (HIDDEN_SIZE, 3 * HIDDEN_SIZE)
        shapes[f"qkv_bias{layer}"] = (3 * HIDDEN_SIZE,)
        for name in ("wq", "wk", "wv", "w_key_cross_", "w_value_cross_"):
            shapes[f"{name}{layer}"] = (HIDDEN_SIZE, HIDDEN_SIZE)
    weights = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    weights["head"] = np.pad(weights["head"], [(0, 0), (0, logits_width - VOCAB_SIZE)], "reflect")
    weights["head_bias"] = np.zeros(logits_width, np.float32)
    weights["head_bias"][EOS] = eos_bias
    weights["head_bias"][PAD] = -20
    return weights


def _build_subgraph(name, inputs, outputs, statements, weights):
    graph = onnx.parser.parse_graph(
        f"{name} ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(statements)} }}"
    )
    used = {name for node in graph.node for name in node.input}
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items() if name in used)
    return graph


def _declare_logits(weights):
    return f"float[B, S, {weights['head_bias'].size}] logits"


def _declare_caches(prefix, names, length):
    return [f"float[B, 2, {length}, 4] {prefix}_{name}" for name in names]


def _format_head(reads_hidden_states=False):
    statements = [f"activated = Tanh(x{len(LAYERS)})"]
    if reads_hidden_states:
        statements.append("mean = ReduceMean(encoder_hidden_states, axes) shifted = Add(activated, mean)")
    head_input = "shifted" if reads_hidden_states else "activated"
    return [*statements, f"product = MatMul({head_input}, head) logits = Add(product, head_bias)"]


def _declare_buffer_inputs(names):
    return [f"{declaration} {name}" for name, declaration in BUFFER_INPUTS.items() if name in names]


def _format_buffer_arguments(names):
    return "".join(f", {name}" for name in ("past_sequence_length", "cache_indirection") if name in names)


def _format_gpt_attention(i, buffer_inputs):
    """With `buffer_inputs`, the same attention is written with MultiHeadAttention, which takes fixed-capacity pasts."""
    if not buffer_inputs:
        return (
            f"mixed{i}, present_{i} = com.microsoft.Attention<num_heads = 2, unidirectional = 1>"
            f"(x{i}, qkv{i}, qkv_bias{i}, attention_mask, past_{i})"
        )
    return f"""
        packed{i} = MatMul(x{i}, qkv{i})
        q{i}, k{i}, v{i} = Split<axis = 2, num_outputs = 3>(packed{i})
        stacked_key{i}, stacked_value{i} = Split<num_outputs = 2>(past_{i})
        axes{i} = Constant<value_ints = [0]>()
        past_key{i} = Squeeze(stacked_key{i}, axes{i})
        past_value{i} = Squeeze(stacked_value{i}, axes{i})
        mixed{i}, key{i}, value{i} = {_ATTENTION}, unidirectional = 1>(
            q{i}, k{i}, v{i}, qkv_bias{i}, attention_mask, "", past_key{i}, past_value{i}
            {_format_buffer_arguments(buffer_inputs)}
        )
        new_key{i} = Unsqueeze(key{i}, axes{i})
        new_value{i} = Unsqueeze(value{i}, axes{i})
        present_{i} = Concat<axis = 0>(new_key{i}, new_value{i})
    """


def build_gpt_decoder(weights, name="decoder", buffer_inputs=()):
    inputs = ["int32[B, S] input_ids", "int32[B, S] position_ids", "int32[B, T] attention_mask"]
    outputs = [_declare_logits(weights)]
    statements = [
        "words = Gather(tokens, input_ids) offsets = Gather(positions, position_ids) x0 = Add(words, offsets)"
    ]
    for i in LAYERS:
        inputs.append(f"float[2, B, 2, P, 4] past_{i}")
        outputs.append(f"float[2, B, 2, Q, 4] present_{i}")
        statements += [_format_gpt_attention(i, buffer_inputs), f"x{i + 1} = Add(x{i}, mixed{i})"]
    inputs += _declare_buffer_inputs(buffer_inputs)
    return _build_subgraph(name, inputs, outputs, [*statements, *_format_head()], weights)


def _format_decoder_layers(ids, mask, is_first_step, buffer_inputs=""):
    """`mask` is the name of the encoder's attention mask, or `""`."""
    cross_prefix = "present" if is_first_step else "past"
    statements = [f"x0 = Gather(tokens, {ids})"]
    for i in LAYERS:
        pasts = "" if is_first_step else f', "", "", "", past_key_self_{i}, past_value_self_{i}{buffer_inputs}'
        statements += [f"{name}{i} = MatMul(x{i}, w{name}{i})" for name in "qkv"]
        statements.append(
            f"mixed{i}, present_key_self_{i}, present_value_self_{i} = "
            f"{_ATTENTION}, unidirectional = {int(is_first_step)}>(q{i}, k{i}, v{i}{pasts}) "
            f"residual{i} = Add(x{i}, mixed{i}) "
            f"context{i} = {_ATTENTION}>"
            f'(residual{i}, {cross_prefix}_key_cross_{i}, {cross_prefix}_value_cross_{i}, "", {mask}) '
            f"x{i + 1} = Add(residual{i}, context{i})"
        )
    return statements


def _format_cross_caches():
    statements = ["head_shape = Constant<value_ints = [0, 0, 2, 4]>()"]
    for name in _CROSS_CACHES:
        statements.append(
            f"flat_{name} = MatMul(encoder_hidden_states, w_{name}) split_{name} = Reshape(flat_{name}, head_shape) "
            f"present_{name} = Transpose<perm = [0, 2, 1, 3]>(split_{name})"
        )
    return statements


def build_encoder(weights, is_whisper=False, has_logits=True):
    """With `has_logits`, the encoder also runs the decoder's first step."""
    if is_whisper:
        inputs = [f"float[B, {FEATURE_COUNT}, E] encoder_input_ids"]
        statements = [
            "frames = Transpose<perm = [0, 2, 1]>(encoder_input_ids)",
            "encoder_hidden_states = MatMul(frames, feature_projection)",
        ]
    else:
        inputs = ["int32[B, E] encoder_input_ids", "int32[B, E] encoder_attention_mask"]
        statements = ["encoder_hidden_states = Gather(tokens, encoder_input_ids)"]
    statements += _format_cross_caches()
    outputs = []
    if has_logits:
        inputs.append("int32[B, S] decoder_input_ids")
        outputs += [_declare_logits(weights), f"float[B, E, {HIDDEN_SIZE}] encoder_hidden_states"]
        outputs += _declare_caches("present", _SELF_CACHES, "S")
        statements += _format_decoder_layers(
            "decoder_input_ids", '""' if is_whisper else "encoder_attention_mask", True
        )
        statements += _format_head()
    outputs += _declare_caches("present", _CROSS_CACHES, "E")
    return _build_subgraph("encoder", inputs, outputs, statements, weights)


def build_cross_attention_decoder(weights, is_whisper=False, optional_inputs=(), takes_sequence=False):
    """`optional_inputs` names the inputs that a decoder may omit. With `takes_sequence` it gets all tokens so far."""
    leading_inputs = {
        "encoder_input_ids": "int32[B, E]",
        "encoder_attention_mask": "int32[B, E]",
        "encoder_hidden_states": f"float[B, E, {HIDDEN_SIZE}]",
    }
    present = {*optional_inputs, *([] if is_whisper else ["encoder_attention_mask"])}
    inputs = [
        f"int32[B, {'L' if takes_sequence else 1}] input_ids",
        *(f"{declaration} {name}" for name, declaration in leading_inputs.items() if name in present),
        *_declare_caches("past", _SELF_CACHES, "P"),
        *_declare_caches("past", _CROSS_CACHES, "E"),
        *_declare_buffer_inputs(present),
    ]
    statements = [
        f"axes = Constant<value_ints = [1]>() vocabulary = Constant<value_int = {VOCAB_SIZE}>()",
        "modulus = Cast<to = 6>(vocabulary)",
    ]
    id_sources = ["input_ids", *present.intersection(["encoder_input_ids"])]
    statements += [f"{name}_sum = ReduceSum({name}, axes)" for name in id_sources]
    statements.append(f"total = Add(input_ids_sum, {id_sources[-1]}_sum) ids = Mod(total, modulus)")
    ids = "ids" if takes_sequence or len(id_sources) > 1 else "input_ids"
    buffer_inputs = _format_buffer_arguments(present)
    statements += _format_decoder_layers(ids, '""' if is_whisper else "encoder_attention_mask", False, buffer_inputs)
    statements += _format_head("encoder_hidden_states" in present)
    outputs = [_declare_logits(weights), *_declare_caches("present", _SELF_CACHES, "T")]
    return _build_subgraph("decoder", inputs, outputs, statements, weights)


def to_feeds(**values):
    """Converts integers to int32 and floats to float32, and gives scalars the shape [1]."""
    arrays = {name: np.atleast_1d(value) for name, value in values.items()}
    return {name: array.astype(np.float32 if array.dtype.kind == "f" else np.int32) for name, array in arrays.items()}


def build_search_model(op_type, feeds, outputs=("sequences",), **attributes):
    """Returns a model of one node, whose inputs are those in `feeds`. An empty name omits an output."""
    input_names = [name if name in feeds else "" for name in _INPUT_NAMES[op_type].split()]
    attributes = {"eos_token_id": EOS, "pad_token_id": PAD} | attributes
    node = helper.make_node(op_type, input_names, outputs, "search", domain="com.microsoft", **attributes)
    # Exporters write the encoder first, so passes rename the decoder's inputs that have a name of the encoder's.
    node.attribute.reverse()
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
        for name, array in feeds.items()
    ]
    score_dtype = helper.np_dtype_to_tensor_dtype(feeds.get("length_penalty", np.float32(1)).dtype)
    graph_outputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.INT32 if name == "sequences" else score_dtype, None)
        for name in filter(None, outputs)
    ]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(
        helper.make_graph([node], "search", inputs, graph_outputs), opset_imports=opsets, ir_version=10
    )
