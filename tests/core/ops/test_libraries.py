"""`register_custom_ops_library`, for operators in Python."""

import copy
import importlib
import json
import pickle
import sys

import onnx
import pytest

import tenonrt
from tenonrt.plugin import operator
from tests.support.compiler import build_options
from tests.support.models import assert_same, create_session, generate_normal_floats, parse_model

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass
from tenonrt.plugin import hookimpl, operator

@dataclass
class Needs:
    its_module: int

@operator("Times", domain="local")
def times(xp, x, *, factor: float = 3.0):
    return x * factor
"""
HOOK = "@hookimpl\ndef tenonrt_operators(): return [times]\n"
MODEL = "g (float[n] x) => (y) { [mine] y = local.Times(x) }"
FEEDS = {"x": generate_normal_floats(5)}


@pytest.fixture
def write_library(tmp_path, monkeypatch):
    def write_library(source=SOURCE, name="acme_operators.py"):
        (tmp_path / name).write_text(source)
        return tmp_path / name

    monkeypatch.syspath_prepend(tmp_path)
    yield write_library
    sys.modules.pop("acme_operators", None)


def build_options_with(*libraries):
    settings = build_options()
    for library in libraries:
        settings.register_custom_ops_library(library)
    return settings


def run_model(settings, model=MODEL):
    return create_session(model, settings=settings).run(None, FEEDS)


LIBRARY_FORMS = {
    "path": lambda path: path,
    "text": str,
    "module": lambda path: importlib.import_module(path.stem),
    "operator": lambda path: importlib.import_module(path.stem).times,
}


@pytest.mark.parametrize("to_library", LIBRARY_FORMS.values(), ids=LIBRARY_FORMS)
def test_a_library_serves_its_own_sessions_and_their_pickles(write_library, to_library):
    settings = build_options_with(to_library(write_library()))
    session = create_session(MODEL, settings=settings)
    for candidate in (
        session,
        pickle.loads(pickle.dumps(session)),
        create_session(MODEL, settings=copy.deepcopy(settings)),
    ):
        assert_same(candidate.run(None, FEEDS), [3 * generate_normal_floats(5)])
    with pytest.raises(tenonrt.NotImplemented, match="Nothing can run Times"):
        create_session(MODEL)


def test_an_operator_without_an_import_name_cannot_be_pickled():
    with pytest.raises(pickle.PicklingError, match="local::Times-1, define it at the top level"):
        pickle.dumps(build_options_with(operator("Times", domain="local")(lambda xp, x: x)))


def test_a_plugins_hook_selects_its_operators(write_library):
    hidden = 'hidden = operator("Hidden", domain="local")(lambda xp, x: x)\n'
    settings = build_options_with(write_library(f"{SOURCE}{hidden}{HOOK}TENONRT_CONTRACT = 1"))
    assert_same(run_model(settings), [3 * generate_normal_floats(5)])
    with pytest.raises(tenonrt.NotImplemented):
        run_model(settings, MODEL.replace("Times", "Hidden"))


def test_registering_an_edited_file_replaces_it_for_later_sessions(write_library):
    settings = build_options_with(write_library())
    earlier_session = create_session(MODEL, settings=settings)
    settings.register_custom_ops_library(write_library(SOURCE.replace("3.0", "4.0")))
    assert_same(
        [*earlier_session.run(None, FEEDS), *run_model(settings)],
        [3 * generate_normal_floats(5), 4 * generate_normal_floats(5)],
    )


def test_a_file_does_not_shadow_a_module_of_the_same_name(write_library):
    assert_same(run_model(build_options_with(write_library(name="pickle.py"))), [3 * generate_normal_floats(5)])
    assert sys.modules["pickle"] is pickle


def test_a_sessions_operator_takes_precedence_over_an_installed_one():
    settings = build_options_with(operator("Neg", since=13)(lambda xp, x: x + 1))
    model = "g (float[n] x) => (y) { y = Neg(x) }"
    assert_same(run_model(settings, model), [generate_normal_floats(5) + 1])
    assert_same(run_model(settings, parse_model(model, opset=12)), [-generate_normal_floats(5)])


def test_two_libraries_with_one_operator_are_both_named(write_library):
    with pytest.raises(tenonrt.Fail, match=r"one\.py' and '.*two\.py' both define Times"):
        run_model(build_options_with(write_library(name="one.py"), write_library(name="two.py")))


def test_the_optimizer_folds_registered_operators(write_library):
    model = parse_model("g (float[5] x) => (y) { c = local.Times(w)  y = Add(x, c) }", w=generate_normal_floats(5))
    assert [
        node.op_type for node in tenonrt.optimize_model(model, build_options_with(write_library())).model.graph
    ] == ["Add"]


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("a.py", "def broken(:", "SyntaxError"),
        ("a.py", "import a_module_that_is_absent", "ModuleNotFoundError"),
        ("a.py", "", "has no operators"),
        ("a.py", f"{SOURCE}{HOOK}TENONRT_CONTRACT = 0", "TENONRT_CONTRACT is 0"),
        ("a.py", f"{SOURCE}{HOOK.replace('operators', 'operator')}TENONRT_CONTRACT = 1", "'tenonrt_operator'"),
        ("a.so", "no machine code", "OSError"),
    ],
)
def test_an_invalid_library_is_named_and_changes_nothing(write_library, name, source, cause):
    settings = build_options_with(write_library())
    with pytest.raises(tenonrt.Fail, match=rf"The library '.*{name}' .*{cause}"):
        settings.register_custom_ops_library(write_library(source, name))
    assert_same(run_model(settings), [3 * generate_normal_floats(5)])


@pytest.mark.parametrize("name", ["absent.py", "absent.so"])
def test_a_missing_library_is_named(tmp_path, name):
    with pytest.raises(tenonrt.Fail, match=rf"{name}' was not loaded: FileNotFoundError"):
        build_options_with(tmp_path / name)


def test_a_library_is_a_path_a_module_or_an_operator():
    with pytest.raises(TypeError, match="not function"):
        build_options_with(lambda xp, x: x)


def test_a_model_cannot_name_code_to_load(write_library, monkeypatch):
    path = write_library(
        f"open(__file__ + '.ran', 'w').close()\n{SOURCE.replace('from __future__ import annotations', '')}"
    )
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    monkeypatch.chdir(path.parent)
    for domain in ("local", path.stem, str(path)):
        model = parse_model(MODEL)
        model.graph.node[0].domain = model.opset_import[1].domain = domain
        keys = ["register_custom_ops_library", "custom_op_library", "_libraries"]
        config = json.dumps({"session_options": dict.fromkeys(keys, str(path))})
        onnx.helper.set_model_props(model, {"ort_config": config, **dict.fromkeys(keys, str(path))})
        onnx.save(model, path.with_suffix(".onnx"))
        with pytest.raises(tenonrt.NotImplemented, match="Nothing can run Times"):
            create_session(path.with_suffix(".onnx"))
    assert not list(path.parent.glob("*.ran"))
    build_options_with(path)
    assert list(path.parent.glob("*.ran"))
