"""Models from other families than the main suite's, which test whether the compiler's rules generalize."""

import itertools
import shutil

import numpy as np

from tests.benchmarks.models import (
    calibrate_batch_norm,
    export_batched,
    export_model,
    generate_tabular_data,
    get_model_path,
    register_builder,
)


def create_transformers_model(model_type, **config_fields):
    """Returns a model of the transformers library with seeded random weights."""
    import torch
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    return AutoModel.from_config(AutoConfig.for_model(model_type, **config_fields)).eval()


def export_text_model(path, model):
    import torch

    def run_prefill(model, ids):
        return model(ids, use_cache=False)[0]

    export_model(path, model, run_prefill, {"input_ids": torch.randint(1000, (2, 9))}, [{0: "batch", 1: "length"}])


@register_builder
def build_detector(path):
    """A one-stage detector: split-and-concatenate stages, a pooling pyramid, upsampling, and boxes by softmax."""
    import torch
    from torch import nn

    def make_conv(in_channels, out_channels, kernel_size=1, stride=1):
        layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(out_channels), nn.SiLU())

    class Stage(nn.Module):
        def __init__(self, in_channels, out_channels):
            super().__init__()
            self.input_conv = make_conv(in_channels, out_channels)
            self.output_conv = make_conv(3 * out_channels // 2, out_channels)
            self.bottleneck = nn.Sequential(
                make_conv(out_channels // 2, out_channels // 2, 3), make_conv(out_channels // 2, out_channels // 2, 3)
            )

        def forward(self, x):
            bypass, branch = self.input_conv(x).chunk(2, 1)
            return self.output_conv(torch.cat([bypass, branch, branch + self.bottleneck(branch)], 1))

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = make_conv(3, 16, 3, 2)
            self.pyramid = make_conv(1024, 256)
            widths = (16, 32, 64, 128, 256)
            self.down = nn.ModuleList(
                nn.Sequential(make_conv(in_channels, out_channels, 3, 2), Stage(out_channels, out_channels))
                for in_channels, out_channels in itertools.pairwise(widths)
            )
            self.up = nn.ModuleList([Stage(384, 128), Stage(192, 64)])
            self.heads = nn.ModuleList(
                nn.Sequential(make_conv(in_channels, 64, 3), nn.Conv2d(64, 144, 1)) for in_channels in (256, 128, 64)
            )

        def forward(self, x):
            levels = list(itertools.accumulate(self.down, lambda x, stage: stage(x), initial=self.stem(x)))
            pooled = [levels[4]]
            for _ in range(3):
                pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
            features = [self.pyramid(torch.cat(pooled, 1))]
            for stage, skip in zip(self.up, (levels[3], levels[2])):
                features.append(stage(torch.cat([nn.functional.interpolate(features[-1], scale_factor=2.0), skip], 1)))
            predictions = torch.cat([head(x).flatten(2) for head, x in zip(self.heads, features)], 2)
            boxes, classes = predictions.split([64, 80], 1)
            sides = (boxes.unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0)[:, None]).sum(2)
            return (torch.cat([sides, classes.sigmoid()], 1),)

    export_batched(path, calibrate_batch_norm(Detector()), (3, 416, 416))


@register_builder
def build_unet(path):
    import torch
    from torch import nn

    def make_block(in_channels, out_channels):
        layers = []
        for channels in (in_channels, out_channels):
            layers += [nn.Conv2d(channels, out_channels, 3, padding=1), nn.GroupNorm(8, out_channels), nn.LeakyReLU()]
        return nn.Sequential(*layers)

    class Level(nn.Module):
        def __init__(self, in_channels, out_channels):
            super().__init__()
            self.encoder = make_block(in_channels, out_channels)
            self.decoder = make_block(2 * out_channels, out_channels)
            make_inner = Level if out_channels < 96 else make_block
            inner = make_inner(out_channels, 2 * out_channels)
            self.inner = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * out_channels, out_channels, 2, 2))

        def forward(self, x):
            x = self.encoder(x)
            return self.decoder(torch.cat([x, self.inner(x)], 1))

    model = nn.Sequential(Level(3, 24), nn.Conv2d(24, 5, 1))
    export_model(path, model, lambda model, x: model(x), {"x": torch.randn(2, 3, 160, 160)}, [{0: "batch"}])


@register_builder
def build_piper(path):
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), path)


@register_builder
def build_t5_decoder(path):
    import torch

    example = {"input_ids": torch.randint(1000, (2, 9)), "memory": torch.randn(2, 7, 512)}
    dynamic_axes = [{0: "batch", 1: "length"}, {0: "batch", 1: "source"}]

    def run_decoder(model, ids, memory):
        return model(input_ids=ids, encoder_hidden_states=memory, use_cache=False)[0]

    export_model(path, create_transformers_model("t5").decoder, run_decoder, example, dynamic_axes)


@register_builder
def build_resnet18_qdq(path):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    images = iter({"x": np.random.default_rng(seed).standard_normal((1, 3, 224, 224), np.float32)} for seed in range(4))

    class ImageReader(CalibrationDataReader):
        def get_next(self):
            return next(images, None)

    quantize_static(get_model_path("resnet18"), path, ImageReader(), per_channel=True)


@register_builder
def build_vit(path):
    export_batched(
        path, create_transformers_model("vit", hidden_size=384, num_attention_heads=6, intermediate_size=1536)
    )


@register_builder
def build_random_forest(path):
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    rows, labels = generate_tabular_data()
    # An odd tree count avoids tied votes, for which onnxruntime's rounding picks another label than scikit-learn.
    model = RandomForestClassifier(61, random_state=0).fit(rows, labels)
    path.write_bytes(to_onnx(model, rows[:1], options={"zipmap": False}).SerializeToString())


@register_builder
def build_convnext(path):
    export_batched(path, create_transformers_model("convnext", layer_scale_init_value=0.5))


@register_builder
def build_swin(path):
    export_batched(path, create_transformers_model("swin"))


@register_builder
def build_wav2vec2(path):
    export_batched(path, create_transformers_model("wav2vec2", num_hidden_layers=3), (32000,))


@register_builder
def build_llama(path):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 6, "vocab_size": 20000}
    export_text_model(path, create_transformers_model("llama", num_attention_heads=9, num_key_value_heads=3, **sizes))


@register_builder
def build_regnet(path):
    sizes = {"hidden_sizes": [64, 128, 320, 768], "depths": [1, 3, 8, 2], "groups_width": 16}
    export_batched(path, calibrate_batch_norm(create_transformers_model("regnet", **sizes)))


@register_builder
def build_segformer(path):
    export_batched(path, create_transformers_model("segformer"), (3, 256, 256))


@register_builder
def build_levit(path):
    export_batched(path, calibrate_batch_norm(create_transformers_model("levit")))


@register_builder
def build_levit_scaled(path):
    """LeViT with its residual branches scaled by 0.1, so that it does not amplify rounding errors."""
    model = create_transformers_model("levit")
    for name, layer in model.named_modules():
        if name.endswith(("module.projection.batch_norm", "module.linear_down.batch_norm")):
            layer.weight.data.fill_(0.1)
    export_batched(path, calibrate_batch_norm(model))


@register_builder
def build_focalnet(path):
    export_batched(path, create_transformers_model("focalnet"))


@register_builder
def build_convbert(path):
    sizes = {"hidden_size": 256, "embedding_size": 128, "intermediate_size": 1024, "num_attention_heads": 4}
    export_text_model(path, create_transformers_model("convbert", **sizes))


@register_builder
def build_encodec_decoder(path):
    import torch

    decoder = create_transformers_model("encodec").decoder
    example = {"x": torch.randn(1, 128, 75)}
    torch.onnx.export(decoder, tuple(example.values()), path, input_names=list(example), dynamo=False)


@register_builder
def build_patchtst(path):
    sizes = {"num_input_channels": 7, "context_length": 512, "patch_length": 16, "patch_stride": 8}
    export_batched(path, create_transformers_model("patchtst", **sizes), (512, 7))


@register_builder
def build_esrgan(path):
    """A super-resolution generator: residual dense blocks, then two stages of upsampling."""
    import torch
    from torch import nn

    def make_conv(in_channels, out_channels):
        return nn.Sequential(nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.LeakyReLU(0.2))

    class DenseBlock(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(make_conv(64 + 32 * index, 32) for index in range(4))
            self.output_conv = nn.Conv2d(192, 64, 3, padding=1)

        def forward(self, x):
            features = [x]
            for layer in self.layers:
                features.append(layer(torch.cat(features, 1)))
            return x + 0.2 * self.output_conv(torch.cat(features, 1))

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 64, 3, padding=1), *(DenseBlock() for _ in range(3))]
    for _ in range(2):
        layers += [nn.Upsample(scale_factor=2.0), make_conv(64, 64)]
    model = nn.Sequential(*layers, nn.Conv2d(64, 3, 3, padding=1))
    export_model(path, model, lambda model, x: model(x), {"x": torch.randn(2, 3, 48, 48)}, [{0: "batch"}])


def export_masked_encoder(path, model):
    import torch

    def run_encoder(model, ids, mask, token_types):
        return model(input_ids=ids, attention_mask=mask, token_type_ids=token_types)[0]

    example = {
        "input_ids": torch.randint(1000, (2, 9)),
        "attention_mask": (torch.arange(9) < torch.tensor([[9], [5]])).long(),
        "token_type_ids": torch.zeros(2, 9, dtype=torch.int64),
    }
    export_model(path, model, run_encoder, example, [{0: "batch", 1: "length"}] * len(example))


@register_builder
def build_reranker(path):
    from transformers import AutoModelForSequenceClassification

    export_masked_encoder(
        path, AutoModelForSequenceClassification.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    )


@register_builder
def build_bert_base(path):
    from transformers import AutoModel

    export_masked_encoder(path, AutoModel.from_pretrained("google-bert/bert-base-uncased"))


@register_builder
def build_bert_base_int8(path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(get_model_path("bert_base"), path)
