"""The PyTorch architectures that are exported, at small size and with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from torch import nn

from tests.integration.exporters import torch_networks as networks
from tests.integration.exporters.torch_networks import Network

DYNAMO = "dynamo"
TORCHSCRIPT = "torchscript"
ALL_EXPORTERS = (DYNAMO, TORCHSCRIPT)


@dataclass(frozen=True)
class Architecture:
    build_network: Callable
    make_inputs: Callable
    """Makes inputs from a batch size and a second size. Every axis that these change is exported as dynamic."""
    exporters: tuple[str, ...] = ALL_EXPORTERS


def make_tokens(batch, size):
    lengths = torch.linspace(size, 2, batch)[:, None]
    return torch.randint(3, 100, (batch, size)), (torch.arange(size) < lengths).long()


def make_encoder_decoder_tokens(batch, size):
    return *make_tokens(batch, size), torch.randint(3, 100, (batch, size - 2))


def make_time_series(batch, size):
    return (torch.randn(batch, size, 8),)


def make_images(batch, size):
    return (torch.randn(batch, 3, 8 * size, 4 * size + 16),)


def make_fixed_shape_generator(*shape):
    return lambda batch, size: (torch.randn(batch, *shape),)


def define_transformers_architecture(
    model_type, make_inputs, input_names, head="AutoModel", exporters=ALL_EXPORTERS, **config
):
    """Wraps an architecture of the transformers library, which receives its inputs as the keywords `input_names`."""

    def build_network():
        model = getattr(transformers, head).from_config(transformers.AutoConfig.for_model(model_type, **config))
        return Network(lambda net, *values: net.model(**dict(zip(input_names, values)))[0], model=model)

    return Architecture(build_network, make_inputs, exporters)


SMALL_CONFIG = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
VOCABULARY_CONFIG = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
TEXT_INPUT_NAMES = ["input_ids", "attention_mask", "decoder_input_ids"]
ENCODER_DECODER_CONFIG = {"d_model": 32} | {
    f"{stack}_{key}": value
    for stack in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}


def define_encoder(model_type, **config):
    return define_transformers_architecture(
        model_type, make_tokens, TEXT_INPUT_NAMES, **SMALL_CONFIG, **VOCABULARY_CONFIG, **config
    )


def define_decoder(model_type, **config):
    return define_encoder(model_type, head="AutoModelForCausalLM", **config)


def define_vision_model(model_type, make_inputs=make_images, head="AutoModelForImageClassification", **config):
    return define_transformers_architecture(model_type, make_inputs, ["pixel_values"], head, num_labels=7, **config)


def define_scripted(module):
    return Architecture(lambda: torch.jit.script(module()), make_time_series, (TORCHSCRIPT,))


ARCHITECTURES = {
    "bert": define_encoder("bert"),
    "mpnet": define_encoder("mpnet"),
    "deberta": define_encoder("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8),
    "gpt2": define_decoder("gpt2"),
    "llama": define_decoder("llama", num_key_value_heads=2),
    "bloom": define_decoder("bloom"),
    "t5": define_transformers_architecture(
        "t5",
        make_encoder_decoder_tokens,
        TEXT_INPUT_NAMES,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=1,
        num_heads=4,
        **VOCABULARY_CONFIG,
    ),
    "bart": define_transformers_architecture(
        "bart", make_encoder_decoder_tokens, TEXT_INPUT_NAMES, **ENCODER_DECODER_CONFIG, **VOCABULARY_CONFIG
    ),
    "whisper": define_transformers_architecture(
        "whisper",
        lambda batch, size: (torch.randn(batch, 10, 24), make_tokens(batch, size)[0]),
        ["input_features", "decoder_input_ids"],
        exporters=(DYNAMO,),  # TorchScript cannot export the `diff` in its mask.
        num_mel_bins=10,
        max_source_positions=12,
        **ENCODER_DECODER_CONFIG,
        **VOCABULARY_CONFIG,
    ),
    "wav2vec2": define_transformers_architecture(
        "wav2vec2",
        lambda batch, size: (torch.randn(batch, 50 * size),),
        ["input_values"],
        conv_dim=(8, 8),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=4,
        **SMALL_CONFIG,
    ),
    "vit": define_vision_model(
        "vit", make_fixed_shape_generator(3, 32, 32), image_size=32, patch_size=8, **SMALL_CONFIG
    ),
    "swin": define_vision_model(
        "swin",
        make_fixed_shape_generator(3, 32, 32),
        image_size=32,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 4],
        window_size=4,
    ),
    "resnet": define_vision_model("resnet", embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1]),
    "convnext": define_vision_model(
        "convnext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=1.0
    ),
    "mobilenet": define_vision_model("mobilenet_v1", depth_multiplier=0.125, tf_padding=False),
    "regnet": define_vision_model("regnet", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], groups_width=8),
    "unet": Architecture(networks.build_unet, make_images),
    "super_resolution": Architecture(networks.build_super_resolution, make_images),
    "video": Architecture(networks.build_video_classifier, lambda batch, size: (torch.randn(batch, 3, size, 9, 10),)),
    "optical_flow_warp": Architecture(networks.build_optical_flow_warp, make_images),
    "detection_head": Architecture(networks.build_detection_head, make_images),
    "wavenet": Architecture(networks.build_wavenet, make_time_series),
    "lstm": Architecture(
        partial(networks.build_recurrent, nn.LSTM, num_layers=2, bidirectional=True), make_time_series
    ),
    "gru": Architecture(partial(networks.build_recurrent, nn.GRU), make_time_series),
    # dynamo unrolls this one over a fixed length.
    "elman": Architecture(
        partial(networks.build_recurrent, nn.RNN, nonlinearity="relu"), make_time_series, (TORCHSCRIPT,)
    ),
    "recommender": Architecture(networks.build_recommender, make_tokens),
    "mixture_of_experts": Architecture(networks.build_mixture_of_experts, make_time_series),
    "traced_branch": Architecture(networks.build_traced_branch, make_time_series, (DYNAMO,)),
    "scripted_recurrence": define_scripted(networks.ScriptedRecurrence),
    "scripted_halving": define_scripted(networks.ScriptedHalving),
}
