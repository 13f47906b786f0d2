"""The library in the onnxruntime-extensions wheel, with onnxruntime as the oracle in the same process."""

import base64
import gc
import json
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import files
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import tenonrt
from tenonrt_native.ffi import get_handle_count
from tests.support.models import assert_same
from tests.support.plugin_installation import run_python

# Importing the package would import torch, where that is installed.
LIBRARY = next(str(file.locate()) for file in files("onnxruntime-extensions") if file.match("_extensions_pydll.*.so"))
STRING, INT64, INT32, FLOAT, BOOL = (
    getattr(onnx.TensorProto, name) for name in ("STRING", "INT64", "INT32", "FLOAT", "BOOL")
)


def to_strings(*strings):
    return np.array(strings, object)


class Case(NamedTuple):
    op_type: str
    inputs: list
    outputs: list
    attributes: dict = {}  # noqa: RUF012

    @property
    def feeds(self):
        return {f"x{index}": np.asarray(x) for index, x in enumerate(self.inputs)}

    @property
    def model(self):
        names = [f"y{index}" for index in range(len(self.outputs))]
        node = helper.make_node(self.op_type, self.feeds, names, "it", domain="ai.onnx.contrib", **self.attributes)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
            for name, x in self.feeds.items()
        ]
        outputs = [helper.make_tensor_value_info(name, type_code, None) for name, type_code in zip(names, self.outputs)]
        imports = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.contrib", 1)]
        graph = helper.make_graph([node], "g", inputs, outputs)
        return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()


def create_session(runtime, model, library=LIBRARY):
    options = runtime.SessionOptions()
    options.register_custom_ops_library(library)
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def build_bpe_attributes(end=""):
    """A byte-level vocabulary with a few merges, in GPT-2's byte-to-character encoding."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]
    merges = ["h e", "l l", "he ll", f"hell o{end}", "o r"]
    tokens = [*letters, *(x + end for x in letters), *(pair.replace(" ", "") for pair in merges)]
    tokens += ["<|endoftext|>", "<|startoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>"]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    return {"vocab": json.dumps(vocabulary), "merges": "\n".join(["#version: 0.2", *merges])}


def build_sentencepiece_model():
    """A unigram model as protobuf. Its scores make it an attribute that is not valid UTF-8."""
    pieces = [("<unk>", 2), ("<s>", 3), ("</s>", 3), *((text, 1) for text in ["▁hello", "▁wor", "▁", *"helowrd"])]
    fields = [
        bytes([10, len(text.encode()), *text.encode(), 21, *struct.pack("<f", -1.5 - index), 24, type_code])
        for index, (text, type_code) in enumerate(pieces)
    ]
    return b"".join(bytes([10, len(field)]) + field for field in fields)


TEXTS = to_strings("hello world", "", "  Grüße, 世界! ", "Hello, unwanted worlds 🙂")
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] hello world ##s un ##want ##ed , ! 世 界".split()
BERT = {"vocab_file": "\n".join(WORDS), "do_lower_case": 1}
FALSE = np.array([False])
TRUE = np.array([True])
SENTENCEPIECE_INPUTS = [TEXTS, [0], np.float32([0]), TRUE, TRUE, FALSE]
CASES = [
    Case("StringUpper", [TEXTS[[0, 1, 0, 1]].reshape(2, 2)], [STRING]),
    Case("StringLower", [TEXTS], [STRING]),
    Case("StringLower", [to_strings()], [STRING]),
    Case("StringStrip", [TEXTS], [STRING]),
    Case("StringLength", [TEXTS], [INT64]),
    Case("StringConcat", [TEXTS, TEXTS[::-1]], [STRING]),
    Case("StringEqual", [TEXTS, to_strings("")], [BOOL]),
    Case("StringJoin", [TEXTS.reshape(2, 2), to_strings(";"), [1]], [STRING]),
    Case("StringSplit", [TEXTS, to_strings(" "), TRUE], [INT64, STRING, INT64]),
    Case("StringToHashBucket", [TEXTS, [1000]], [INT64]),
    Case("StringToHashBucketFast", [TEXTS, [1000]], [INT64]),
    Case("StringRegexReplace", [TEXTS, to_strings(r"(w\w+)"), to_strings(r"<\1>")], [STRING], {"global_replace": 1}),
    Case("StringECMARegexReplace", [TEXTS, to_strings("l+"), to_strings("L")], [STRING], {"ignore_case": 1}),
    Case("StringRegexSplitWithOffsets", [TEXTS, to_strings(r"\s"), to_strings("")], [STRING, INT64, INT64, INT64]),
    Case("StringMapping", [TEXTS], [STRING], {"map": "hello world\tgreeting"}),
    Case("StringToVector", [TEXTS], [INT64], {"map": "hello world\t1 2", "unk": "0 0"}),
    Case("VectorToString", [[[1, 2], [3, 4]]], [STRING], {"map": "a\t1 2", "unk": "?"}),
    Case("MaskedFill", [TEXTS, [True, False, True, True]], [STRING]),
    Case("BasicTokenizer", [TEXTS[2:3]], [STRING]),
    Case("BertTokenizer", [TEXTS[3:]], [INT64] * 3, BERT),
    Case("BertTokenizer", [TEXTS[[0, 2]]], [INT64] * 4, BERT),
    Case("HfBertTokenizer", [TEXTS[[0, 3]]], [INT64] * 3, BERT),
    Case(
        "BertTokenizerDecoder",
        [[2, 5, 6, 7, 3], np.empty((0, 2), np.int64)],
        [STRING],
        {"vocab_file": "\n".join(WORDS)},
    ),
    Case("GPT2Tokenizer", [TEXTS], [INT64] * 2, build_bpe_attributes()),
    Case("GPT2Tokenizer", [TEXTS], [INT64], build_bpe_attributes() | {"padding_length": 8}),
    Case("RobertaTokenizer", [TEXTS], [INT64] * 2, build_bpe_attributes()),
    Case("CLIPTokenizer", [TEXTS], [INT64] * 2, build_bpe_attributes("</w>")),
    # One row, since the library never writes the offsets of padding.
    Case("RobertaTokenizer", [TEXTS[:1]], [INT64] * 3, build_bpe_attributes()),
    Case("CLIPTokenizer", [TEXTS[:1]], [INT64] * 3, build_bpe_attributes("</w>")),
    Case("SentencepieceTokenizer", SENTENCEPIECE_INPUTS, [INT32, INT64], {"model": build_sentencepiece_model()}),
    Case(
        "SentencepieceTokenizer",
        SENTENCEPIECE_INPUTS,
        [INT32, INT64],
        {"model": base64.b64encode(build_sentencepiece_model())},
    ),
    Case("SentencepieceDecoder", [[3, 4, 12, 8]], [STRING], {"model": build_sentencepiece_model()}),
    Case("TrieTokenizer", [to_strings("abab", "ba")], [INT64], {"vocab": "1 'a' 1\n2 'b' 1\n3 'ab' 2"}),
    Case("NegPos", [np.float32([[1, -2], [-3, 4]])], [FLOAT, FLOAT]),
    Case("SegmentSum", [np.float32([[1, 2], [3, 4], [5, 6]]), [0, 0, 1]], [FLOAT]),
    Case("Inverse", [np.float32([[1, 2], [3, 4]])], [FLOAT]),
]
CASES_BY_OP_TYPE = {case.op_type: case for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op_type)
def test_outputs_match_onnxruntime(case):
    session = create_session(tenonrt, case.model)
    oracle = create_session(onnxruntime, case.model)
    for _ in range(2):
        assert_same(session.run(None, case.feeds), oracle.run(None, case.feeds))


def test_a_tokenizer_feeds_compiled_code():
    model = onnx.load_from_string(CASES_BY_OP_TYPE["HfBertTokenizer"].model)
    table = np.random.default_rng(0).standard_normal((len(WORDS), 8), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    model.graph.node.extend(
        [helper.make_node("Gather", ["table", "y0"], ["e"]), helper.make_node("Tanh", ["e"], ["z"])]
    )
    model.graph.output.append(helper.make_tensor_value_info("z", FLOAT, None))
    session, oracle = (create_session(runtime, model.SerializeToString()) for runtime in (tenonrt, onnxruntime))
    for pair in ([0, 3], [2, 0], [3, 3]):
        assert_same(session.run(None, {"x0": TEXTS[pair]}), oracle.run(None, {"x0": TEXTS[pair]}))


@pytest.mark.parametrize("name", ["StringLower", "GPT2Tokenizer", "BertTokenizer"])
def test_threads_share_a_session(name):
    session, oracle = (create_session(runtime, CASES_BY_OP_TYPE[name].model) for runtime in (tenonrt, onnxruntime))
    feeds = [{"x0": to_strings("hello " * (index % 17 + 1), f"World {index}")} for index in range(200)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda feed: session.run(None, feed), feeds))
    assert_same(actual, [oracle.run(None, feed) for feed in feeds])


@pytest.mark.parametrize("name", ["StringSplit", "GPT2Tokenizer"])
def test_runs_leak_no_handles_or_memory(name):
    session = create_session(tenonrt, CASES_BY_OP_TYPE[name].model)
    feeds = CASES_BY_OP_TYPE[name].feeds

    def measure_footprint(run_count):
        for index in range(run_count):
            session.run(None, feeds | {"x0": to_strings(*["hello world"] * (1 + index % 7), "a " * (index % 90))})
        gc.collect()
        sys._clear_internal_caches()  # The type attribute cache keeps a varying number of names alive.
        return get_handle_count(), sys.getallocatedblocks()

    handles, blocks = measure_footprint(700)
    later_handles, later_blocks = measure_footprint(1000)
    assert later_handles == handles
    assert later_blocks - blocks < 200


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Case("StringJoin", [TEXTS, to_strings(";"), [5]], [STRING]), "axis"),
        (Case("StringRegexReplace", [TEXTS, to_strings(""), to_strings("")], [STRING]), "pattern"),
        (Case("GPT2Tokenizer", [TEXTS], [INT64]), "vocab"),
        (Case("BertTokenizer", [TEXTS[:1]], [INT64] * 3), "vocab"),
        (Case("StringLower", [[1]], [STRING]), r"input 0 is tensor\(int64\), but must be tensor\(string\)"),
    ],
)
def test_a_failure_names_the_node_and_the_library(case, cause):
    with pytest.raises(
        tenonrt.errors.Error, match=rf"(?s){case.op_type} 'it', from the plugin .*_extensions_pydll.*{cause}"
    ):
        create_session(tenonrt, case.model).run(None, case.feeds)


def test_without_onnxruntime_its_operators_run_and_the_process_ends_cleanly(tmp_path):
    (tmp_path / "model.onnx").write_bytes(Case("StringUpper", [TEXTS], [STRING]).model)
    script = """
import sys
sys.modules["onnxruntime"] = None
import tenonrt

options = tenonrt.SessionOptions()
options.register_custom_ops_library(sys.argv[1])
session = tenonrt.InferenceSession("model.onnx", options)
print(*session.run(None, {"x0": ["abc", "de"]})[0])
"""
    assert run_python("-c", script, LIBRARY, cwd=tmp_path) == "ABC DE\n"
