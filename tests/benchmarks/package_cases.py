"""Packages that were written for onnxruntime, used as their documentation says.

A case imports its package, which uses whichever `onnxruntime` the process has, and returns a function that runs the
workload and returns a list of arrays. Every model is passed by path, so that no package downloads from its own host.
"""

import inspect
import json
import tempfile
import textwrap
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

from tests.benchmarks.models import MODEL_DIRECTORY

CASES = {}
SENTENCES = [
    "A tenon is the tongue that fits a mortise.",
    "Glue holds best where long grain meets long grain, so the cheeks of the joint must fit without a gap.",
    "Measure twice.",
    "Oak, ash and elm were the timbers of the wheelwright, each chosen for the strain that it had to bear.",
    "The chisel should be sharp enough to pare end grain.",
]


def register_case(function):
    """Decorates `load_NAME()`, which defines the case NAME."""
    CASES[function.__name__.removeprefix("load_")] = function
    return function


def download_minilm():
    from huggingface_hub import snapshot_download

    return snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "vocab.txt", "onnx/model.onnx"])


def download_voice():
    from huggingface_hub import hf_hub_download

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    hf_hub_download("rhasspy/piper-voices", f"{name}.json")
    return hf_hub_download("rhasspy/piper-voices", name)


def unbind_partial_attributes(base_class):
    """Python 3.14 binds a `functools.partial` class attribute as a method, and optimum calls them without `self`."""
    for name, value in list(vars(base_class).items()):
        if isinstance(value, partial):
            setattr(base_class, name, staticmethod(value))
    for subclass in base_class.__subclasses__():
        unbind_partial_attributes(subclass)


def export_with_optimum(model, task, directory):
    from optimum.exporters.base import ExporterConfig
    from optimum.exporters.onnx import main_export

    import_module("optimum.exporters.onnx.model_configs")  # Defines the subclasses, and optimum imports it lazily.
    unbind_partial_attributes(ExporterConfig)
    main_export(model, directory, task=task, do_validation=False)


def link_smollm2(directory):
    from tests.benchmarks.generation.build import ensure_model  # It imports onnx, which a timed start must not.

    (directory / "files").symlink_to(ensure_model("smollm2_optimum").parent)


def synthesize_speech(directory):
    from scipy.signal import resample_poly

    synthesize_sentences = load_piper()
    sentences = [np.pad(resample_poly(audio, 320, 441), 8000) for audio in synthesize_sentences()]
    np.save(directory / "speech.npy", np.concatenate(sentences).astype(np.float32))


def convert_classifiers(directory):
    from skl2onnx import to_onnx
    from sklearn.datasets import load_iris
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    rows, labels = load_iris(return_X_y=True)
    inputs = {"forest": rows.astype(np.float32), "linear": rows.astype(np.float32), "text": np.array(SENTENCES)}
    models = {
        "forest": RandomForestClassifier(random_state=0).fit(rows, labels),
        "linear": LogisticRegression(max_iter=500).fit(rows, labels),
        "text": make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(SENTENCES, [0, 0, 1, 1, 0]),
    }
    options = {"text": {TfidfVectorizer: {"locale": "C"}}}
    for name, model in models.items():
        converted = to_onnx(model, inputs[name][:1], options=options.get(name))
        (directory / f"{name}.onnx").write_bytes(converted.SerializeToString())
        np.save(directory / f"{name}.npy", inputs[name])


ASSET_BUILDERS = {
    "distilgpt2": partial(export_with_optimum, "distilbert/distilgpt2", "text-generation-with-past"),
    "t5-small": partial(export_with_optimum, "google-t5/t5-small", "text2text-generation-with-past"),
    "smollm2": link_smollm2,
    "speech": synthesize_speech,
    "classifiers": convert_classifiers,
    "minilm": lambda directory: (directory / "files").symlink_to(download_minilm()),
    "voice": lambda directory: (directory / "files").symlink_to(Path(download_voice()).parent),
}
ASSET_DIRECTORY = MODEL_DIRECTORY / "packages"


def build_missing_assets(_):
    """Run it in a worker process with the real onnxruntime, whose tools the exporters need."""
    ASSET_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in reversed(ASSET_BUILDERS):  # "speech" needs "voice".
        if not (ASSET_DIRECTORY / name).exists():
            temporary_directory = Path(tempfile.mkdtemp(dir=ASSET_DIRECTORY))
            ASSET_BUILDERS[name](temporary_directory)
            temporary_directory.rename(ASSET_DIRECTORY / name)


@register_case
def load_fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, specific_model_path=str(ASSET_DIRECTORY / "minilm/files"))
    return lambda: list(model.embed(SENTENCES * 2, batch_size=4))


@register_case
def load_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(ASSET_DIRECTORY / "minilm/files"), backend="onnx", device="cpu")
    return lambda: list(model.encode(SENTENCES * 2, batch_size=4))


@register_case
def load_magika():
    from magika import Magika

    model = Magika()
    code = inspect.getsource(textwrap)
    # The JSON is long, because on mostly padding onnxruntime has an error of 5e-4 from float64, too much for an oracle.
    texts = [code, json.dumps(dict(enumerate(SENTENCES * 20)), indent=2), "\n".join(SENTENCES), f"<html>{code}</html>"]

    def run_workload():
        results = [model.identify_bytes(text.encode()) for text in texts]
        labels = np.array([str(result.dl.label) for result in results])
        return [labels, np.array([result.score for result in results])]

    return run_workload


@register_case
def load_rapidocr():
    import rapidocr
    from PIL import Image, ImageDraw

    page = Image.new("RGB", (800, 320), "white")
    ImageDraw.Draw(page).multiline_text((20, 20), textwrap.fill(" ".join(SENTENCES[:3]), 45), "black", font_size=32)
    model_directory = Path(rapidocr.__file__).parent / "models"
    paths = {}
    for stage in ("Det", "Cls", "Rec"):
        paths[f"{stage}.model_path"] = str(min(model_directory.glob(f"*_{stage.lower()}_*.onnx")))
    engine = rapidocr.RapidOCR(params=paths | {"Global.log_level": "error"})

    def run_workload():
        result = engine(np.array(page))
        return [np.array(result.txts), result.boxes, np.array(result.scores)]

    return run_workload


@register_case
def load_silero_vad():
    import silero_vad
    import torch

    model = silero_vad.load_silero_vad(onnx=True)
    audio = torch.from_numpy(np.load(ASSET_DIRECTORY / "speech/speech.npy"))

    def run_workload():
        spans = [[span["start"], span["end"]] for span in silero_vad.get_speech_timestamps(audio, model)]
        probabilities = [model.audio_forward(audio[:: 16000 // rate], rate).numpy() for rate in (16000, 8000)]
        return [np.array(spans), *probabilities]

    return run_workload


@register_case
def load_piper():
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(min((ASSET_DIRECTORY / "voice/files").glob("*.onnx")))
    config = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # The runtimes draw different random numbers.
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(" ".join(SENTENCES[::2]), config)]


def load_text_generator(name, class_name, prefix, use_io_binding):
    from optimum import onnxruntime as optimum
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(ASSET_DIRECTORY / name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = getattr(optimum, class_name).from_pretrained(ASSET_DIRECTORY / name, use_io_binding=use_io_binding)
    batches = [SENTENCES[:1], SENTENCES[2::2]]
    prompts = [tokenizer([prefix + text for text in texts], padding=True, return_tensors="pt") for texts in batches]
    generation_options = {"max_new_tokens": 12, "pad_token_id": tokenizer.pad_token_id, "do_sample": False}

    def run_workload():
        arrays = []
        for prompt in prompts:
            result = model.generate(**prompt, **generation_options, return_dict_in_generate=True, output_logits=True)
            arrays += [result.sequences.numpy(), result.logits[-1].numpy()]
        return arrays

    return run_workload


for suffix, use_io_binding in (("", False), ("_bound", True)):
    CASES[f"optimum_gpt2{suffix}"] = partial(
        load_text_generator, "distilgpt2", "ORTModelForCausalLM", "", use_io_binding
    )
    CASES[f"optimum_t5{suffix}"] = partial(
        load_text_generator, "t5-small", "ORTModelForSeq2SeqLM", "translate English to German: ", use_io_binding
    )


CASES["optimum_smollm2"] = partial(load_text_generator, "smollm2/files", "ORTModelForCausalLM", "", False)


@register_case
def load_skl2onnx():
    import onnxruntime

    paths = sorted((ASSET_DIRECTORY / "classifiers").glob("*.onnx"))
    sessions = [onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"]) for path in paths]
    inputs = [np.load(path.with_suffix(".npy")) for path in paths]
    feed_sets = [{session.get_inputs()[0].name: x} for session, x in zip(sessions, inputs)]

    def run_workload():
        arrays = []
        for session, feeds in zip(sessions, feed_sets):
            labels, probability_maps = session.run([output.name for output in session.get_outputs()], feeds)
            arrays += [labels, np.array([list(probabilities.items()) for probabilities in probability_maps])]
        return arrays

    return run_workload
