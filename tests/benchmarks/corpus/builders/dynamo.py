"""Architectures from timm and transformers, through PyTorch's Dynamo exporter."""

import numpy as np

from tests.benchmarks.corpus.registry import register_model
from tests.benchmarks.models import export_model
from tests.benchmarks.other_models import create_transformers_model

ENCODER_SIZES = {"hidden_size": 384, "intermediate_size": 1152, "num_hidden_layers": 4}


def export_timm_model(path, name, size=224, **options):
    import timm

    from tests.benchmarks.corpus.torch_export import export_image_model, export_with_dynamo

    model = timm.create_model(name, **options)
    model.get_classifier().reset_parameters()  # Some architectures initialize it to 0.
    return export_image_model(export_with_dynamo, path, model, size)


def export_encoder(path, model_type, **config_fields):
    from tests.benchmarks.corpus.torch_export import export_text_encoder, export_with_dynamo

    model = create_transformers_model(model_type, num_attention_heads=6, **ENCODER_SIZES, **config_fields)
    return export_text_encoder(export_with_dynamo, path, model)


def export_fixed_length_model(path, model, length, **call_options):
    import torch

    ids = np.random.default_rng(0).integers(5, model.config.vocab_size, (1, length))
    export_model(path, model, lambda model, ids: model(ids, **call_options)[0], {"ids": torch.from_numpy(ids)}, [{}])
    return [{"ids": ids}]


@register_model("torch")
def build_mobilevit(path):
    return export_timm_model(path, "mobilevit_xxs", 256)


@register_model("torch")
def build_poolformer(path):
    return export_timm_model(path, "poolformerv2_s12")


@register_model("torch")
def build_edgenext(path):
    return export_timm_model(path, "edgenext_xx_small", 256, ls_init_value=0.5)


@register_model("torch")
def build_mlp_mixer(path):
    return export_timm_model(path, "mixer_s32_224")


@register_model("torch")
def build_modernbert(path):
    return export_encoder(path, "modernbert", local_attention=32)


@register_model("torch")
def build_clip_text(path):
    return export_encoder(path, "clip_text_model")


@register_model("torch")
def build_fnet(path):
    """Fourier transforms replace attention."""
    return export_fixed_length_model(path, create_transformers_model("fnet", **ENCODER_SIZES), 64)


@register_model("torch")
def build_mamba(path):
    """A state-space model. The exporter unrolls its recurrence."""
    model = create_transformers_model("mamba", hidden_size=384, num_hidden_layers=2, vocab_size=16000)
    return export_fixed_length_model(path, model, 16, use_cache=False)
