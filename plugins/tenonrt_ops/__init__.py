"""The standard operators. Each is a shape rule and an array function, which every provider shares."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING

from tenonrt.plugin import GraphOptimizationLevel, hookimpl

if TYPE_CHECKING:
    from tenonrt.plugin import Operator, Pass

TENONRT_CONTRACT = 1
_ENCODERS = ("CategoryMapper", "LabelEncoder", "OneHotEncoder")


@hookimpl
def tenonrt_operators() -> list[Operator]:
    from tenonrt.plugin import operators_in

    names = [module.name for module in pkgutil.walk_packages(__path__, f"{__name__}.")]
    return operators_in(*map(importlib.import_module, names))


@hookimpl
def tenonrt_passes() -> list[Pass]:
    """Gradient cannot run without its pass, so it is enabled at every optimization level and runs first."""
    from tenonrt.plugin import Pass
    from tenonrt_ops.internal.lookup_extraction import extract_lookups
    from tenonrt_ops.internal.sequence_elimination import SEQUENCE_SOURCES, eliminate_sequences
    from tenonrt_ops.internal.string_interning import intern_strings
    from tenonrt_ops.internal.text_fusion import fuse_text_vectorizers
    from tenonrt_ops.training.gradient import GRADIENT, extract_gradients

    level = GraphOptimizationLevel.ORT_DISABLE_ALL
    return [
        Pass("GradientExtraction", extract_gradients, level, order=0, lowers=(GRADIENT,)),
        Pass("SequenceElimination", eliminate_sequences, order=89, internal_for=SEQUENCE_SOURCES),
        Pass("TextVectorizerFusion", fuse_text_vectorizers, order=90, internal_for=("TfIdfVectorizer",)),
        Pass("LookupExtraction", extract_lookups, order=91, internal_for=_ENCODERS),
        Pass("StringInterning", intern_strings, order=92, internal_for=(*_ENCODERS, "ArrayFeatureExtractor")),
    ]
