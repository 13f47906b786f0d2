"""Feeds and results that live on a second device."""

import numpy as np
import pytest

import tenonrt
from tenonrt import OrtValue
from tests.core.memory.second_device import RemoteTensor
from tests.support.compiler import build_options, build_unoptimized_options
from tests.support.models import assert_same, create_session, generate_normal_floats, to_int64

NEG = "g (float[n] x) => (y) { y = Neg(x) }"


def to_device_value(array):
    return OrtValue.ortvalue_from_numpy(array, "second", 0)


def run_bound(session, device, feeds, run_options=None, **outputs):
    """The results, and the moves that it took to make them."""
    binding = session.io_binding()
    for name, value in feeds.items():
        binding.bind_ortvalue_input(name, value)
    for name, where in outputs.items():
        (binding.bind_output if isinstance(where, str) else binding.bind_ortvalue_output)(name, where)
    device.transfers.clear()
    session.run_with_iobinding(binding, run_options)
    transfers = list(device.transfers)
    return binding.copy_outputs_to_cpu(), transfers


@pytest.mark.parametrize(
    ("graph", "feed", "output", "transfers"),
    [
        (NEG, to_device_value, to_device_value, ["wait"]),
        (NEG, to_device_value, lambda x: "second", ["wait"]),
        (NEG, to_device_value, lambda x: "cpu", ["down", "wait"]),
        (NEG, OrtValue, OrtValue, ["up", "down", "wait"]),
        (NEG.replace("Neg", "Relu"), to_device_value, to_device_value, ["down", "up", "copy", "wait"]),
        (
            NEG.replace("y = Neg(x)", "r = Relu(x)  y = Add(x, r)"),
            to_device_value,
            to_device_value,
            ["down", "up", "wait"],
        ),
    ],
)
def test_values_are_transferred_only_when_necessary(second, graph, feed, output, transfers):
    x = generate_normal_floats(5)
    session = create_session(graph, ["Second"])
    results, seen = run_bound(session, second, {"x": feed(x)}, y=output(np.zeros_like(x)))
    assert_same(results, create_session(graph).run(None, {"x": x}))
    assert seen == transfers


def test_an_output_over_its_input_goes_through_a_temporary_on_the_device(second):
    x = to_device_value(generate_normal_floats(5))
    assert run_bound(create_session(NEG, ["Second"]), second, {"x": x}, y=x)[1] == ["copy", "wait"]
    assert_same(x.numpy(), -generate_normal_floats(5))


def test_a_run_can_skip_synchronization(second):
    unsynchronized = tenonrt.RunOptions()
    unsynchronized.add_run_config_entry("disable_synchronize_execution_providers", "1")
    assert (
        run_bound(
            create_session(NEG, ["Second"]),
            second,
            {"x": to_device_value(generate_normal_floats(5))},
            unsynchronized,
            y="second",
        )[1]
        == []
    )


def test_values_stay_on_the_device_across_a_size_that_depends_on_data(second):
    graph = """g (float[n] x, float[m] mask) => (y) {
        a = Neg(x)  i = NonZero(mask)  f = Cast<to = 1>(i)  y = Add(a, f) }"""
    feeds = {"x": to_device_value(generate_normal_floats(2)), "mask": OrtValue(np.float32([0, 1, 1]))}
    session = create_session(graph, ["Second"])
    session.run(None, feeds)
    results, transfers = run_bound(session, second, feeds, y="second")
    assert_same(results, [np.float32([[1, 2]]) - generate_normal_floats(2)])
    assert "down" not in transfers


def test_a_feed_on_the_device_may_decide_a_shape_or_be_a_result(second):
    session = create_session(
        "g (float[6] x, int64[2] s) => (y, float[6] x) { y = Reshape(x, s) }", ["Second"], build_unoptimized_options()
    )
    x = to_device_value(generate_normal_floats(6))
    for shape in ([2, 3], [3, 2]):
        y, same = session.run(None, {"x": x, "s": to_device_value(to_int64(shape))})
        assert_same([y, same], [generate_normal_floats(6).reshape(shape), generate_normal_floats(6)])


def test_pointers_and_dlpack_on_the_device(second):
    session = create_session(NEG, ["Second"])
    x = RemoteTensor(generate_normal_floats(8)[::2])
    y = to_device_value(generate_normal_floats(4))
    assert_same(session.run(None, {"x": x}), [-x.array])
    assert "up" not in second.transfers[1:]
    shared = OrtValue.from_dlpack(y)
    assert (shared.device_name(), shared.data_ptr()) == ("second", y.data_ptr())
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "second", 0, np.float32, [4], y.data_ptr())
    session.run_with_iobinding(binding)
    assert_same(shared.numpy(), -x.array)
    y.update_inplace(generate_normal_floats(2, 2))
    assert_same(shared.numpy(), generate_normal_floats(2, 2).ravel())


def test_a_device_has_a_shared_arena_of_its_own(second):
    info = tenonrt.OrtMemoryInfo("Second", tenonrt.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, tenonrt.OrtMemType.DEFAULT)
    tenonrt.create_and_register_allocator_v2("Second", info, {}, tenonrt.OrtArenaCfg({"max_mem": 1 << 20}))
    graph = "g (float[n] x) => (y) { a = Neg(x)  b = Relu(a)  y = Add(a, b) }"
    session = create_session(graph, ["Second"], build_options({"session.use_env_allocators": "1"}))
    with pytest.raises(tenonrt.Fail, match="max_mem is 1048576"):
        session.run(None, {"x": generate_normal_floats(1 << 20)})
    session.run(None, {"x": generate_normal_floats(1 << 16)})
    assert session.get_allocator(info) is tenonrt.get_registered_allocator(info)
    assert session.get_allocator(info).statistics()[:3] == (0, 1 << 20, 1 << 18)
