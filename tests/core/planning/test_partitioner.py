"""Priority among providers, partitions without cycles, and transfers between devices."""

import logging
import random

import pytest

import tenonrt
from tenonrt.plugin import HOST
from tests.core.memory.second_device import RemoteProvider, SecondDevice
from tests.support.compiler import build_no_fallback_options, build_options, build_unoptimized_options
from tests.support.models import RecordingProvider, assert_same, create_session, generate_normal_floats, parse_model

CHAIN = "g (float[n] x) => (y) { a = Neg(x)  b = Relu(a)  c = Abs(b)  y = Add(a, c) }"


def install_providers(plug, **providers):
    plug(providers=[provider.build_factory(name) for name, provider in providers.items()])


@pytest.mark.parametrize(
    ("order", "first", "second"),
    [("AB", [["Neg", "Relu"]], [["Abs"]]), ("BA", [["Neg"]], [["Relu", "Abs"]])],
)
def test_a_node_goes_to_the_first_provider_that_claims_it(plug, order, first, second):
    a = RecordingProvider("Neg", "Relu")
    b = RecordingProvider("Relu", "Abs")
    install_providers(plug, A=a, B=b)
    session = create_session(CHAIN, order, build_unoptimized_options())
    assert (a.compiled_op_types, b.compiled_op_types, session.get_providers()) == (first, second, list(order))
    assert_same(
        session.run(None, {"x": generate_normal_floats(5)}),
        [(-generate_normal_floats(5)).clip(0) - generate_normal_floats(5)],
    )


def test_partitions_form_no_cycle(plug):
    a = RecordingProvider("Neg", "Add")
    install_providers(plug, A=a)
    create_session(CHAIN, "A")
    assert a.compiled_op_types == [["Neg"], ["Add"]]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_gives_the_same_results_on_any_mix_of_devices(plug, seed):
    rng = random.Random(seed)
    arity = {"Neg": 1, "Abs": 1, "Tanh": 1, "Add": 2, "Sub": 2, "Max": 2}
    names = ["x", "w"]
    lines = []
    for number in range(25):
        op_type = rng.choice(list(arity))
        lines.append(f"v{number} = {op_type}({', '.join(rng.choices(names[-6:], k=arity[op_type]))})")
        names.append(f"v{number}")
    model = parse_model(
        f"g (float[n] x) => ({', '.join(rng.sample(names[2:], 4))}) {{ {' '.join(lines)} }}",
        w=generate_normal_floats(1),
    )
    devices = [SecondDevice(), SecondDevice(1), HOST]
    provider_classes = [RemoteProvider, RemoteProvider, RecordingProvider]
    providers = {
        name: provider_class(*rng.sample(list(arity), 2), device=device)
        for name, provider_class, device in zip("ABC", provider_classes, devices)
    }
    install_providers(plug, **providers)
    feeds = {"x": generate_normal_floats(7)}
    assert_same(
        create_session(model, "ABC", build_unoptimized_options()).run(None, feeds),
        create_session(model).run(None, feeds),
    )


def test_a_value_is_transferred_to_a_device_once(plug):
    device = SecondDevice()
    install_providers(plug, A=RemoteProvider("Neg", "Add", device=device))
    session = create_session("g (float[n] x) => (y) { a = Neg(x)  b = Relu(a)  c = Add(a, b)  y = Add(c, x) }", "A")
    assert_same(session.run(None, {"x": generate_normal_floats(4)}), [(-generate_normal_floats(4)).clip(0)])
    assert device.transfers == ["up", "down", "up", "down"]


def test_without_fallback_the_error_gives_the_unsupported_reason(plug):
    install_providers(plug, A=RecordingProvider("Neg"))
    with pytest.raises(tenonrt.NotImplemented, match=r"Nothing can run Relu.*A refused it: it is not on the list"):
        create_session(CHAIN, "A", build_no_fallback_options())


def test_refusals_are_logged(plug, caplog):
    install_providers(plug, A=RecordingProvider("Neg"))
    create_session(CHAIN, "A", build_options(log_severity_level=1))
    assert (
        "tenonrt.session",
        logging.INFO,
        "A refused Relu that makes 'b': it is not on the list",
    ) in caplog.record_tuples


def test_a_failed_compile_names_its_provider(plug):
    provider = RecordingProvider()
    provider.compile = lambda part: 1 / 0
    install_providers(plug, A=provider)
    with pytest.raises(tenonrt.EPFail, match=r"A could not compile the nodes from Neg.*ZeroDivisionError"):
        create_session(CHAIN, "A")
