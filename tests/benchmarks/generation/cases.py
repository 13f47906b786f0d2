"""The benchmark's cases: a model, and the cache modes that it is timed in."""

from dataclasses import dataclass
from typing import NamedTuple

from tests.benchmarks import models


class Mode(NamedTuple):
    capacity: int | None = None
    """Of the buffer that past and present share. None for a growing cache."""
    batch_size: int = 1

    @property
    def label(self):
        cache = "growing" if self.capacity is None else f"buffer {self.capacity}"
        return cache if self.batch_size == 1 else f"{cache}, batch {self.batch_size}"


GROWING = Mode()


@dataclass(frozen=True)
class Case:
    model: str
    head_size: int
    modes: tuple[Mode, ...] = (GROWING, Mode(1024))
    float_model: str | None = None
    """The oracle for the logits. Its directory has the tokenizer. Without one, the tokens are random."""


def get_model_path(model):
    return models.MODEL_DIRECTORY / model / "model.onnx"


SMOLLM2_FLOAT = "smollm2_fp32"
CASES = {
    "smollm2": Case("smollm2_int4", 64, (GROWING, Mode(1024), Mode(4096), Mode(8192)), SMOLLM2_FLOAT),
    "smollm2-batches": Case("smollm2_int4", 64, tuple(Mode(1024, size) for size in (1, 2, 4, 8, 16)), SMOLLM2_FLOAT),
    "smollm2-int8": Case("smollm2_int8", 64, float_model=SMOLLM2_FLOAT),
    "smollm2-float16": Case("smollm2_fp16", 64, float_model=SMOLLM2_FLOAT),
    "smollm2-optimum": Case("smollm2_optimum", 64, (GROWING,), SMOLLM2_FLOAT),
    "random-1b": Case("random_1b_int4", 128),
    "random-experts": Case("random_experts_int4", 64),
}
