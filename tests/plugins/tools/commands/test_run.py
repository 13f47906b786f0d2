import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests.plugins.tools.cli_runner import (
    run_command,
    run_for_error,
    run_for_json,
    run_for_lines,
    write_model,
)

ROW = [[1, 2, 3, 4]]
EXPECTED_OUTPUTS = {"y": [[6.0, 7.5, 9.0]]}
TWO_INPUT_MODEL = "g (float[n] a, int64[n] b) => (y, z) { y = Neg(a)  z = Abs(b) }"


def write_identity_model(value_type):
    write_model(f"g ({value_type} x) => ({value_type} y) {{ y = Identity(x) }}")


@pytest.mark.parametrize(
    "source", ["x.npy", "x=x.npy", "all.npz", "all.json", "x.json", "x=x.json", "x=[[1,2,3,4]]", "-"]
)
def test_every_input_source_gives_the_same_outputs(source):
    write_model()
    np.save("x.npy", np.array(ROW, float))
    np.savez_compressed("all.npz", x=np.float32(ROW))
    Path("all.json").write_text(json.dumps({"x": ROW}))
    Path("x.json").write_text(json.dumps(ROW))
    assert run_for_json(f"run model.onnx -p reference -i {source}", stdin=json.dumps({"x": ROW})) == EXPECTED_OUTPUTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_may_have_a_byte_order_mark_and_crlf(encoding):
    write_identity_model("string[n]")
    Path("in.JSON").write_text('{\r\n\t"x": ["é", "ü"]\r\n}\r\n', encoding)
    assert run_for_json("run model.onnx -i in.JSON") == {"y": ["é", "ü"]}


def test_the_file_suffix_selects_the_output_format():
    write_model()
    for name in ("y.npy", "y.npz", "y.json"):
        assert run_for_lines(f"run model.onnx -i x=[[1,2,3,4]] -o {name}")[1] == "y float32[1, 3] 6 7.5 9"
    assert np.load("y.npy").tolist() == np.load("y.npz")["y"].tolist() == EXPECTED_OUTPUTS["y"]
    assert json.loads(Path("y.json").read_text()) == EXPECTED_OUTPUTS
    assert run_for_json("run model.onnx -i x=[[1,2,3,4]] --fetch p") == {"p": [[5, 7.5, 10]]}


@pytest.mark.parametrize(
    ("value_type", "text"),
    [
        ("float[n]", '[0.1, "NaN", "Infinity", "-Infinity"]'),
        ("bfloat16[n]", "[1.5, -2]"),
        ("int4[n]", "[-8, 7]"),
        ("uint64[n]", "[18446744073709551615, 0]"),
        ("int64[n]", "[9007199254740993, 2.0]"),
        ("bool[n]", "[true, 0]"),
        ("double", "0.1"),
        ("string", '"a.json"'),
        ("float[1, n, 2]", "[[]]"),
        ("seq(float[n])", "[[1], [2, 3]]"),
        ("seq(float[n])", "[]"),
        ("optional(float[n])", "null"),
        ("optional(float[n])", "[1]"),
    ],
)
def test_json_values_round_trip(value_type, text):
    write_identity_model(value_type)
    assert run_for_json(f"run model.onnx -p reference -i 'x={text}'") == {"y": json.loads(text)}
    assert run_for_lines(f"run model.onnx -p reference -i 'x={text}'")[1].startswith("y ")


def test_map_inputs_and_outputs():
    write_model("""g (map(int64, float) x) => (y) {
        v = ai.onnx.ml.DictVectorizer<int64_vocabulary = [7, 9]>(x)
        y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(v)
    }""")
    assert run_for_json("""run model.onnx -i 'x={"9": 2}'""") == {"y": [{"a": 0, "b": 2}]}
    assert run_for_lines("""run model.onnx -i 'x={"9": 2}'""")[1] == "y sequence of 1 ('a':0 'b':2)"
    assert "the key '09' is not a canonical decimal integer" in run_for_error("""run model.onnx -i 'x={"09": 2}'""")
    Path("y.npz").write_text("previous")
    assert "Write .json" in run_for_error("run model.onnx -o y.npz")
    assert (Path("y.npz").read_text(), sorted(os.listdir())) == ("previous", ["model.onnx", "y.npz"])


@pytest.mark.parametrize(("value_type", "elements"), [("string[n]", ["a", "bc"]), ("bfloat16[n]", [1.5, 2])])
def test_saved_arrays_need_only_numpy_and_can_be_fed_again(value_type, elements):
    write_model(f"g ({value_type} x) => ({value_type} file) {{ file = Identity(x) }}")
    run_command(f"run model.onnx -i 'x={json.dumps(elements)}' -o y.npz -p reference")
    np.save("x.npy", np.load("y.npz")["file"])
    assert run_for_json("run model.onnx -i x.npy -p reference") == {"file": elements}


@pytest.mark.parametrize(
    ("value_type", "text", "cause"),
    [
        ("int64[n]", "[1, 2.5]", "it has 2.5 at [1], which that type cannot hold"),
        ("uint8[n]", "[256]", "out of range"),
        ("int4[n]", "[8]", "tensor(int4)"),
        ("int64[n]", "[NaN]", "tensor(int64)"),
        ("bool[n]", "[2]", "it has 2 at [0]"),
        ("float16[n]", "[1e6]", "it has 1000000.0 at [0]"),
        ("float[n]", '["1,5"]', "it has the string '1,5' at [0]"),
        ("float[n]", "[1, null]", "it has null at [1]"),
        ("float[n]", "[true]", "it has true at [0]"),
        ("float[n, m]", "[[1], [2, 3]]", "its rows differ in length"),
        ("float[n, m]", "[1]", "rank 1"),
        ("string[n]", "[1]", "it has 1 at [0]"),
        ("seq(float[n])", "1", "it must be a list"),
        ("float[n]", "[1,", "cannot be read as JSON: Expecting value: line 1 column 4 (char 3), at its end"),
        ("float[n]", "[1] // one", "at '// one'"),
        ("float[n]", "[" * 100 + "]" * 100, "nested too deeply"),
    ],
)
def test_a_lossy_or_malformed_feed_is_rejected(value_type, text, cause):
    write_identity_model(value_type)
    assert cause in run_for_error(f"run model.onnx -p reference -i 'x={text}'")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-i absent.npz", "absent.npz: No such file"),
        ("-i text.npy", "is not a NumPy file"),
        ("-i objects.npy", "unsafe to load"),
        ("-i a.csv", "must be a .json, .npy or .npz file"),
        ("-i c=a.npy", "a name among ['a', 'b']"),
        ("-i a.npy", "Write NAME=a.npy"),
        ("-i a=a.npy", "The inputs ['b'] are missing"),
        ("-i b=a.npy", "it has 0.5 at [0]"),
        ("-i a=a.npy -i a=[1]", "supplied twice"),
        ("-i twice.json", "the key 'a' twice"),
        ("-i unknown.json", "has a feed for 'c'"),
        ("--dim m=2", "the dynamic dims are ['n']"),
        ("--dim n=-1", "--dim batch=8"),
        ("--dim n=1e3", "--dim batch=8"),
        ("--shape c=1", "the inputs are ['a', 'b']"),
        ("--fetch nothing", "no output 'nothing'"),
        ("-o y.txt", "must end in"),
        ("-o y.npy", "Choose with --fetch"),
        ("-o absent/y.npz", "There is no directory 'absent'"),
        ("-p tpu", "The providers are"),
        ("-p cpu,fast", "Write cpu,KEY=VALUE"),
        ("-p cpu,vector_unit=huge", "vector_unit"),
        ("--custom-ops absent.py", "absent.py"),
    ],
)
def test_bad_input_gets_one_line_with_its_cause(options, cause):
    write_model(TWO_INPUT_MODEL)
    np.save("a.npy", [0.5])
    np.save("objects.npy", np.array([{}]))
    for name, text in {"text.npy": "1 2", "twice.json": '{"a": 1, "a": 2}', "unknown.json": '{"c": 1}'}.items():
        Path(name).write_text(text)
    assert cause in run_for_error(f"run model.onnx {options} -p reference")


def test_missing_inputs_are_generated_with_the_dims_of_the_supplied_ones():
    write_model(TWO_INPUT_MODEL)
    result = run_command("run model.onnx -i a=[1,2] --make-rest --json")
    assert json.loads(result.stdout) == {"y": [-1, -2], "z": [1, 1]}
    assert result.stderr.startswith("Generated b int64[2].")


def test_the_seed_determines_inputs_and_random_operators():
    write_model("g (float[2] x) => (y, z) { y = Neg(x)  z = RandomUniformLike(x) }")
    first, same_seed, other_seed = (run_for_json(f"run model.onnx -p reference --seed {seed}") for seed in (1, 1, 2))
    assert first == same_seed
    assert first["y"] != other_seed["y"]
    assert first["z"] != other_seed["z"]
