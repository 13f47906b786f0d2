"""Rounds that damage a file: ONNX's bytes, its fields, a `.ort` file, or a data file and what refers to it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import tenonrt
from tenonrt_testing.node_cases import REFERENCE
from tests.integration.fuzz.corpus import choose_seed_model
from tests.integration.fuzz.models import mutate_any_field
from tests.integration.fuzz.outcomes import call_or_catch, classify_outcome
from tests.integration.fuzz.values import TEXTS, draw_integer

_CASES = 30
_WORDS = [bytes(4), b"\xff" * 4, b"\xff\xff\xff\x7f", b"\4\0\0\0", b"\x80" * 9 + b"\1", b"\xff" * 9 + b"\1"]
_LOCATIONS = ["data", "./data", ".", "model.onnx", "absent", "data/", "data/x", "loop", "../data", *TEXTS]


def fuzz_onnx_file(rng, directory, record_case):
    model, feeds = choose_seed_model(rng)
    record_case(model)
    for _ in range(_CASES):
        if rng.random() < 0.5:
            source = corrupt_bytes(rng, model.SerializeToString())
        else:
            mutate_any_field(rng, changed := onnx.ModelProto.FromString(model.SerializeToString()))
            source = changed.SerializeToString()
        record_case(source)
        yield ".onnx", _load_and_run(source, feeds)


def fuzz_ort_file(rng, directory, record_case):
    model, feeds = choose_seed_model(rng)
    record_case(model)
    options = tenonrt.SessionOptions(optimized_model_filepath=directory / "model.ort", log_severity_level=4)
    if isinstance(
        call_or_catch(lambda: tenonrt.InferenceSession(model.SerializeToString(), options, [REFERENCE])), Exception
    ):
        return
    original = (directory / "model.ort").read_bytes()
    for _ in range(_CASES):
        source = corrupt_bytes(rng, original)
        record_case(source)
        yield ".ort", _load_and_run(source, feeds)


def fuzz_external_data(rng, directory, record_case):
    if not (directory / "loop").is_symlink():
        (directory / "loop").symlink_to("loop")
    (directory / "data").write_bytes(bytes(rng.choice([0, 31, 32, 32, 32, 64])))
    for _ in range(_CASES):
        model = _add_external_tensor(rng)
        record_case(model)
        (directory / "model.onnx").write_bytes(model.SerializeToString())
        yield "external data", _load_and_run(directory / "model.onnx", {})


def _add_external_tensor(rng):
    tensor = numpy_helper.from_array(np.zeros((2, 3), np.float32), "w")
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    entries = {"location": "data", "offset": "8", "length": "24"}
    for key in rng.choices([*entries, "checksum", "basepath"], k=rng.choice([0, 1, 1, 2])):
        entries[key] = rng.choice(_LOCATIONS if key == "location" else [*TEXTS, *[str(draw_integer(rng, 16))] * 20])
    for key, value in entries.items():
        if rng.random() < 0.9:
            tensor.external_data.add(key=key, value=value)
    if rng.random() < 0.4:
        mutate_any_field(rng, tensor)
    inline = rng.random() < 0.3
    node = helper.make_node("Constant", [], ["y"], value=tensor) if inline else helper.make_node("Neg", ["w"], ["y"])
    graph = helper.make_graph([node], "external", [], [onnx.ValueInfoProto(name="y")], [] if inline else [tensor])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def corrupt_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        offset = rng.randrange(len(data) or 1)
        other = rng.randrange(len(data) or 1)
        word = rng.choice(_WORDS)
        edits = [
            (offset, offset + 1, bytes([rng.randrange(256)])),
            (offset, offset + 1, bytes(byte ^ 1 << rng.randrange(8) for byte in data[offset : offset + 1])),
            (offset & ~3, (offset & ~3) + len(word), word),
            (offset, offset + 8, data[other : other + 8]),
            (offset, offset + rng.randrange(3), word[: rng.randrange(3)]),
            (offset, len(data), b""),
        ]
        start, stop, new = rng.choices(edits, [6, 10, 4, 2, 1, 1])[0]
        data[start:stop] = new
    return bytes(data)


def _load_and_run(source, feeds):
    def action():
        session = tenonrt.InferenceSession(source, tenonrt.SessionOptions(log_severity_level=4), [REFERENCE])
        session.get_modelmeta()
        return session.run(None, {arg.name: feeds.get(arg.name) for arg in session.get_inputs()})

    return classify_outcome(call_or_catch(action))
