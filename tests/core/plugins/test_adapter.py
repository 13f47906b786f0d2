"""Duck-typed providers, executables and devices get the defaults of the base classes, and keep their own hooks."""

from types import SimpleNamespace

import pytest

from tenonrt._plugins.adapter import adapt_device, adapt_executable, adapt_provider
from tenonrt.errors import CompileError
from tenonrt.plugin import HOST, BaseExecutable, Claim, Device, Memory, Provider, ProviderFactory
from tests.support.models import assert_same, create_session, generate_normal_floats


def create_duck_provider(compile_part=print, **members):
    return SimpleNamespace(**{"device": HOST, "claim": lambda node: Claim(), "compile": compile_part, **members})


def test_a_subclass_needs_no_adapter():
    for adapt, plugin in [(adapt_provider, Provider()), (adapt_executable, BaseExecutable()), (adapt_device, HOST)]:
        assert adapt(plugin) is plugin


def test_a_provider_gets_the_defaults_for_the_hooks_that_it_lacks():
    provider = adapt_provider(create_duck_provider(claims_by_types=True))
    assert provider.device is HOST
    assert provider.claims_by_types
    assert provider.options is None
    assert provider.is_heavy(None)
    with pytest.raises(CompileError):
        provider.compile_simple(None)


def test_a_device_has_one_adapter():
    device = SimpleNamespace(memory=Memory("duck"), download=abs)
    adapter = adapt_provider(create_duck_provider(device=device)).device
    assert isinstance(adapter, Device)
    assert adapt_device(device) is adapter
    assert adapter.memory == device.memory
    assert adapter.allocator is None
    assert adapter.download_all([-1, -2]) == [1, 2]


@pytest.mark.parametrize("hook", ["shortcut", "entry"])
def test_the_fast_path_calls_the_hook_of_a_plain_function(plug, hook):
    calls = []

    def negate(inputs, call):
        calls.append("executable")
        return [-inputs[0]]

    def negate_without_call(inputs):
        calls.append(hook)
        return [-inputs[0]]

    def create_entry(plan):
        assert list(plan.feeds) == ["x"]
        return lambda feeds: negate_without_call([feeds["x"]])

    setattr(negate, hook, negate_without_call if hook == "shortcut" else create_entry)
    plug(providers=[ProviderFactory("Duck", lambda settings: create_duck_provider(lambda part: negate))])
    session = create_session("g (float[n] x) => (float[n] y) { y = Neg(x) }", ["Duck"])
    x = generate_normal_floats(3)
    session.run(None, {"x": x})
    calls.clear()
    assert_same(session.run(None, {"x": x}), [-x])
    assert calls == [hook]
