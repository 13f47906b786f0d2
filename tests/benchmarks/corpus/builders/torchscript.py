"""Architectures from torchvision, timm and transformers, through PyTorch's TorchScript exporter."""

import numpy as np

from tests.benchmarks.corpus.registry import register_model
from tests.benchmarks.corpus.samples import load_image_batch, load_normalized_batch
from tests.benchmarks.other_models import create_transformers_model


def export_classifier(path, model, **options):
    from tests.benchmarks.corpus.torch_export import export_image_model, export_with_torchscript

    return export_image_model(export_with_torchscript, path, model, **options)


def export_static_model(path, model, call, feeds):
    import torch

    from tests.benchmarks.corpus.torch_export import CallWrapper, export_with_torchscript, randomize_batch_norm

    wrapper = CallWrapper(model, call)
    randomize_batch_norm(wrapper, lambda: wrapper(*map(torch.from_numpy, feeds.values())))
    export_with_torchscript(path, wrapper, feeds, {})
    return [feeds]


@register_model("torch")
def build_densenet121(path):
    from torchvision.models import densenet121

    return export_classifier(path, densenet121())


@register_model("torch")
def build_shufflenet_v2(path):
    from torchvision.models import shufflenet_v2_x1_0

    return export_classifier(path, shufflenet_v2_x1_0())


@register_model("torch")
def build_squeezenet(path):
    from torchvision.models import squeezenet1_1

    return export_classifier(path, squeezenet1_1())


@register_model("torch")
def build_googlenet(path):
    from torchvision.models import googlenet

    return export_classifier(path, googlenet(aux_logits=False, init_weights=False))


@register_model("torch")
def build_ghostnet(path):
    import timm

    return export_classifier(path, timm.create_model("ghostnetv2_100"))


@register_model("torch")
def build_lraspp(path):
    """Semantic segmentation, with dilated convolutions and bilinear upsampling."""
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    model = lraspp_mobilenet_v3_large(weights_backbone=None)
    return export_classifier(path, model, size=320, call=lambda model, images: model(images)["out"])


@register_model("torch")
def build_raft(path):
    """Optical flow, with a correlation pyramid and GridSample."""
    from torchvision.models.optical_flow import raft_small

    def estimate_flow(model, first, second):
        return model(first, second, num_flow_updates=3)[-1]

    image = load_image_batch(128, 192)[:1] * 2 - 1
    feeds = {"first": image, "second": np.roll(image, 3, axis=3)}
    return export_static_model(path, raft_small(), estimate_flow, feeds)


@register_model("torch")
def build_s3d(path):
    """Video classification, with 3-D convolutions and pooling."""
    from torchvision.models.video import s3d

    model = s3d()
    model.avgpool.kernel_size = (2, 3, 3)  # For frames of 96 x 96 pixels.
    panorama = load_normalized_batch(96, 128)[:1]
    clip = np.stack([panorama[..., offset : offset + 96] for offset in range(0, 32, 2)], axis=2)
    return export_static_model(path, model, lambda model, clip: model(clip), {"clip": clip})


@register_model("torch")
def build_deberta_v3(path):
    """Four layers of DeBERTa-v3-xsmall, whose attention gathers relative positions."""
    from tests.benchmarks.corpus.torch_export import export_text_encoder, export_with_torchscript

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6, "num_hidden_layers": 4}
    attention = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256}
    model = create_transformers_model("deberta-v2", vocab_size=16000, share_att_key=True, **sizes, **attention)
    return export_text_encoder(export_with_torchscript, path, model)
