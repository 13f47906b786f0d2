"""Third-party plugins: modules that a distribution's entry points name."""

import sys
import textwrap
from importlib.metadata import entry_points

import numpy as np
import pytest

import tenonrt
from tenonrt._plugins import registry
from tests.support.compiler import REFERENCE, build_no_fallback_options
from tests.support.models import assert_same, create_session, generate_normal_floats, parse_model

NEGATE = "g (float[n] x) => (y) { [only] y = Neg(x) }"
TRIPLE = """
    @operator("Triple", domain="local", shape=like_input)
    def triple(xp, x, *, more=0.0):
        return 3 * x + more

    @hookimpl
    def tenonrt_operators():
        return [triple]
"""
X = {"x": generate_normal_floats(5)}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write_distribution(name, source, contract=1):
        header = f"from tenonrt.plugin import *\nTENONRT_CONTRACT = {contract}\n"
        (tmp_path / f"{name}.py").write_text(header + textwrap.dedent(source))
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[tenonrt]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)
        names.append(name)
        registry.get_registry.cache_clear()

    names = []
    yield write_distribution
    registry.get_registry.cache_clear()
    for name in names:
        sys.modules.pop(name, None)


def test_the_standard_plugins_are_found_by_entry_point():
    assert {"cpu", "ops", "passes", "reference"} <= set(entry_points(group="tenonrt").names)
    assert not registry.get_registry().failures


@pytest.mark.parametrize("providers", [[], ["CPUExecutionProvider"]])
def test_with_no_plugins_nothing_can_run_the_first_node(monkeypatch, providers):
    monkeypatch.setattr(registry, "get_registry", lambda: registry.Registry([]))
    with pytest.raises(
        tenonrt.NotImplemented, match=r"Nothing can run Relu 'first'.*No execution provider is installed"
    ):
        create_session("g (float[n] x) => (y) { [first] a = Relu(x)  y = Neg(a) }", providers)


@pytest.mark.parametrize("provider", [REFERENCE, "CPUExecutionProvider"])
def test_an_operator_runs_on_every_provider(install, provider):
    install("acme", TRIPLE)
    session = create_session(
        "g (float[n] x) => (y) { y = local.Triple <more = 1.0> (x) }", [provider], build_no_fallback_options()
    )
    assert_same(session.run(None, X), [3 * generate_normal_floats(5) + 1])


def test_conflicting_definitions_are_rejected_only_where_one_is_used(install):
    install("acme", TRIPLE)
    install("other", TRIPLE)
    assert_same(create_session(NEGATE).run(None, X), [-generate_normal_floats(5)])
    with pytest.raises(tenonrt.Fail, match=r"acme.* and .*other.* both define Triple"):
        create_session("g (float[n] x) => (y) { y = local.Triple(x) }")


def test_a_function_that_contradicts_its_shape_rule_is_an_error(install):
    install("acme", TRIPLE.replace("3 * x + more", "xp.concatenate([x, x], 0)"))
    with pytest.raises(tenonrt.Fail, match=r"Triple.*returned shape \[10\], but its shape rule returned"):
        create_session("g (float[n] x) => (y) { y = local.Triple(x) }").run(None, X)


def test_a_pass_runs_in_every_session_unless_disabled(install):
    source = """
        def swap(rewrite):
            negations = [node for node in rewrite.model.graph if node.op_type == "Neg"]
            for node in negations:
                node.op_type = "Abs"
            return bool(negations)

        @hookimpl
        def tenonrt_passes():
            return [Pass("Swap", swap)]
    """
    install("acme", source)
    assert_same(create_session(NEGATE).run(None, X), [abs(generate_normal_floats(5))])
    assert_same(create_session(NEGATE, disabled_optimizers=["Swap"]).run(None, X), [-generate_normal_floats(5)])


def test_a_provider_may_run_an_operator_that_has_no_definition(install):
    source = """
        class Sorter:
            device = HOST

            def claim(self, node):
                return Claim() if node.op_type == "Sort" else Claim("it only sorts")

            def compile(self, part):
                return lambda inputs, call: [NUMPY.library.sort(inputs[0])]

        @hookimpl
        def tenonrt_providers():
            return [ProviderFactory("Sorter", lambda settings: Sorter(), priority=1000)]
    """
    install("acme", source)
    assert tenonrt.get_available_providers()[0] == "Sorter"
    session = create_session("g (float[n] x) => (y) { a = Abs(x)  b = local.Sort(a)  y = Neg(b) }", ["Sorter"])
    assert_same(session.run(None, X), [-np.sort(abs(generate_normal_floats(5)))])


def test_a_format_is_chosen_by_its_first_bytes(install):
    source = """
        import onnx_ir

        def load(source):
            return onnx_ir.from_onnx_text(source.stream.read().decode())

        @hookimpl
        def tenonrt_formats():
            return [ModelFormat("text", lambda source: source.head.startswith(b"<ir_version"), load)]
    """
    install("acme", source)
    for model in (f'<ir_version: 10, opset_import: ["": 21]> {NEGATE}'.encode(), parse_model(NEGATE)):
        assert_same(create_session(model).run(None, X), [-generate_normal_floats(5)])


@pytest.mark.parametrize(
    ("source", "contract", "cause"),
    [
        ("import a_module_that_is_absent", 1, "ModuleNotFoundError"),
        ("def broken(:", 1, "SyntaxError"),
        ("raise SystemExit('no driver')", 1, "SystemExit: no driver"),
        ("", 0, "TENONRT_CONTRACT is 0, but this tenonrt has 1. Upgrade the plugin"),
        ("", 2, "TENONRT_CONTRACT is 2, but this tenonrt has 1. Upgrade tenonrt"),
        ("del TENONRT_CONTRACT", 1, "Set TENONRT_CONTRACT = 1"),
        ("def tenonrt_provider(): return []", 1, "unknown hook 'tenonrt_provider'"),
        ("@hookimpl\ndef tenon_passes(): return []", 1, "unknown hook 'tenon_passes'"),
        ("def tenonrt_passes(): return []", 1, "tenonrt_passes lacks the decorator"),
        ("@hookimpl\ndef tenonrt_passes(level): return []", 1, "level"),
        ("@hookimpl\ndef tenonrt_passes(): pass", 1, "must return Pass objects in a list, but returned None"),
        ("@hookimpl\ndef tenonrt_passes(): return Pass('A', len)", 1, "but returned a single Pass"),
        ("@hookimpl\ndef tenonrt_operator(): return []", 1, "unknown hook 'tenonrt_operator'"),
        ("@hookimpl\ndef tenonrt_passes(): return [len]", 1, "must return Pass objects"),
        ("@hookimpl\ndef tenonrt_passes(): return 1 / 0", 1, "ZeroDivisionError"),
    ],
)
def test_a_broken_plugin_is_reported_and_affects_no_other(install, caplog, source, contract, cause):
    install("acme", source, contract)
    assert_same(create_session(NEGATE).run(None, X), [-generate_normal_floats(5)])
    assert "The plugin acme (acme) was not loaded" in caplog.text
    assert cause in caplog.text


def test_a_disabled_plugin_is_not_imported_and_resolves_a_conflict(install, monkeypatch):
    install("acme", TRIPLE)
    install("other", TRIPLE)
    monkeypatch.setenv("TENONRT_DISABLED_PLUGINS", "absent, other")
    assert_same(
        create_session("g (float[n] x) => (y) { y = local.Triple(x) }").run(None, X), [3 * generate_normal_floats(5)]
    )
    assert "other" not in sys.modules


def test_conflicting_providers_are_named_and_the_higher_priority_wins(install, caplog):
    for name, priority in (("acme", 1), ("other", 2)):
        install(name, f"@hookimpl\ndef tenonrt_providers(): return [ProviderFactory('Twin', None, {priority})]")
    assert registry.get_registry().providers["Twin"].priority == 2
    assert "The plugins acme (acme) and other (other) both define the provider Twin" in caplog.text
