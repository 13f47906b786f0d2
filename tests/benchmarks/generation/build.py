"""Builds the models that are not cached. An exporter runs under its own interpreter, as their requirements conflict."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.benchmarks.generation.cases import get_model_path
from tests.benchmarks.generation.random_decoder import DecoderConfig, write_random_decoder

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OPTIMUM_SCRIPT = """
import sys
from tests.benchmarks.package_cases import export_with_optimum
export_with_optimum(sys.argv[1], "text-generation-with-past", sys.argv[2])
"""


def download_smollm2():
    from huggingface_hub import snapshot_download

    return snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def run_exporter(interpreter_variable, *arguments):
    interpreter = os.environ.get(interpreter_variable, sys.executable)
    if subprocess.run([interpreter, *map(str, arguments)], stdout=sys.stderr, check=False).returncode:
        raise SystemExit(f"The export failed under {interpreter}. Set {interpreter_variable} to one with the exporter.")


def build_with_genai(precision, path):
    # For the CPU, the builder writes float16 without GroupQueryAttention, and onnxruntime fails to decode with it.
    target = "cuda" if precision == "fp16" else "cpu"
    with tempfile.TemporaryDirectory() as cache_directory:
        arguments = ["-i", download_smollm2(), "-o", path.parent, "-c", cache_directory, "-p", precision, "-e", target]
        arguments += ["--extra_options", "hf_token=false"]
        run_exporter("GENAI_PYTHON", "-m", "onnxruntime_genai.models.builder", *arguments)


def build_with_optimum(path):
    run_exporter("OPTIMUM_PYTHON", "-c", _OPTIMUM_SCRIPT, download_smollm2(), path.parent)


RANDOM_1B = DecoderConfig(
    layer_count=20, head_count=16, kv_head_count=4, head_size=128, intermediate_size=5632, vocabulary_size=32000
)
RANDOM_EXPERTS = DecoderConfig(
    layer_count=12,
    head_count=16,
    kv_head_count=8,
    head_size=64,
    intermediate_size=512,
    vocabulary_size=32000,
    expert_count=32,
    experts_per_token=8,
)
BUILDERS = {
    **{f"smollm2_{precision}": partial(build_with_genai, precision) for precision in ("fp32", "fp16", "int8", "int4")},
    "smollm2_optimum": build_with_optimum,
    "random_1b_int4": partial(write_random_decoder, config=RANDOM_1B),
    "random_experts_int4": partial(write_random_decoder, config=RANDOM_EXPERTS),
}


def ensure_model(model):
    """Returns the model's path. An interrupted build leaves no directory."""
    path = get_model_path(model)
    if not path.exists():
        path.parent.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent.parent) as directory:
            output_directory = Path(directory, model)
            output_directory.mkdir()
            BUILDERS[model](output_directory / path.name)
            output_directory.rename(path.parent)
    return path
