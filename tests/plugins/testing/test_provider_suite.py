"""Each rule catches a provider that breaks it, and a provider that keeps them all passes."""

import itertools
import threading
from unittest import SkipTest

import numpy as np
import pytest

from tenonrt.plugin import HOST, Claim, ProviderFactory
from tenonrt_testing import Sample, provider_checks, tensor
from tests.support.compiler import REFERENCE


class CorrectProvider:
    """Multiplies float32, by way of its workspace."""

    device = HOST

    def claim(self, node):
        if node.domain or node.op_type != "Mul" or not node.typed or node.input_types[0].dtype != np.float32:
            return Claim("it only multiplies floats")
        return Claim()

    def compile(self, part):
        weights = {value: weight.numpy() for value, weight in part.weights.items()}

        def run(inputs, call):
            values = weights | dict(zip(part.inputs, inputs))
            for node in part.nodes:
                with np.errstate(all="ignore"):
                    values[node.outputs[0]] = self.multiply(*(values[value] for value in node.inputs), call)
            return [values[value] for value in part.outputs]

        return run

    def multiply(self, a, b, call):
        return np.multiply(a, b, out=get_workspace_array(call, np.broadcast_shapes(a.shape, b.shape))).copy()


def get_workspace_array(call, shape):
    block = call.workspace(4 * int(np.prod(shape)))
    return HOST.wrap(block.address, shape, np.dtype(np.float32), block.owner)


class Locking(CorrectProvider):
    lock = threading.Lock()

    def multiply(self, a, b, call):
        with self.lock:
            self.a = a
            return self.a * b


class ChangesInput(CorrectProvider):
    def multiply(self, a, b, call):
        product = a * b
        a[...] = 7
        return product


class ChangesWeight(CorrectProvider):
    def compile(self, part):
        for weight in part.weights.values():
            weight.numpy().flags.writeable = True
            weight.numpy()[...] = 7
        return super().compile(part)


class DependsOnCallCount(CorrectProvider):
    calls = 0

    def multiply(self, a, b, call):
        self.calls += 1
        return a * b + (self.calls - 1)


class Accumulates(CorrectProvider):
    def multiply(self, a, b, call):
        total = call.output(0)
        total += a * b
        return total


class IgnoresStrides(CorrectProvider):
    def multiply(self, a, b, call):
        return HOST.wrap(HOST.address(a), a.shape, a.dtype, a) * b


class ReturnsWorkspace(CorrectProvider):
    def multiply(self, a, b, call):
        return np.multiply(a, b, out=get_workspace_array(call, (a * b).shape))


class ReusesResult(CorrectProvider):
    result = None

    def multiply(self, a, b, call):
        self.result = np.multiply(a, b, out=self.result)
        return self.result


class KeepsWorkspace(CorrectProvider):
    def multiply(self, a, b, call):
        earlier = getattr(self, "kept", None)
        self.kept = get_workspace_array(call, (a * b).shape)
        return np.multiply(a, b, out=earlier).copy()


class SharesState(CorrectProvider):
    def multiply(self, a, b, call):
        self.a = a
        return self.a * b


class RetainsPartitions(CorrectProvider):
    def compile(self, part):
        RETAINED_PARTITIONS.append(part)
        return super().compile(part)


class ClaimsInconsistently(CorrectProvider):
    answers = itertools.cycle([Claim(), Claim("not now")])

    def claim(self, node):
        return next(self.answers)


class GivesNoReason(CorrectProvider):
    def claim(self, node):
        return Claim() if all(isinstance(size, int) for size in node.output_types[0].shape) else Claim("")


class IgnoresDomain(CorrectProvider):
    def claim(self, node):
        return Claim() if node.op_type == "Mul" else Claim("it only multiplies")


class CannotBroadcast(CorrectProvider):
    def multiply(self, a, b, call):
        return (a.ravel() * b.ravel()).reshape(a.shape)


class CannotCompile(CorrectProvider):
    def compile(self, part):
        raise NotImplementedError


class Rounds(CorrectProvider):
    def multiply(self, a, b, call):
        return (a * b).astype(np.float16).astype(np.float32)


class ClaimsNothing(CorrectProvider):
    def claim(self, node):
        return Claim("it is shy")


class FailsOnEmptyInput(CorrectProvider):
    def multiply(self, a, b, call):
        return a * b + 0 * a.max()


class HasAWrongEntry(CorrectProvider):
    def compile(self, part):
        run = super().compile(part)
        run.entry = lambda plan: lambda feeds: [np.zeros(1, np.float32)]
        return run


class CannotWorkInPlace(CorrectProvider):
    def compile(self, part):
        run = super().compile(part)
        run.in_place = {0: 0}
        return run

    def multiply(self, a, b, call):
        product = call.output(0)
        product[...] = b
        product *= a
        return product


RETAINED_PARTITIONS = []


@pytest.fixture
def checks(plug):
    def of(provider, operators=("Mul",), **settings):
        plug(providers=[ProviderFactory("Acme", lambda settings: provider())])
        return {check.name: check for check in provider_checks("Acme", operators, **settings)}

    return of


def test_a_correct_provider_passes_every_check(checks):
    selected = checks(CorrectProvider, graphs=0)
    assert list(selected) == ["Mul-samples", "Mul-node-cases", "Mul-contract", "release"]
    for check in selected.values():
        check()


def test_a_lock_makes_shared_state_safe(checks):
    checks(Locking, samples=[Sample("Mul", tensor(3), tensor(3))], skip=[r"Mul\((?!tensor\(3\), )"])["Mul-contract"]()


@pytest.mark.parametrize(
    ("provider", "check", "rule"),
    [
        (ChangesInput, "Mul-contract", "inputs left unchanged: input"),
        (ChangesWeight, "Mul-contract", "inputs left unchanged: a weight"),
        (DependsOnCallCount, "Mul-contract", "no state between calls"),
        (HasAWrongEntry, "Mul-contract", "through its entry"),
        (Accumulates, "Mul-contract", "no reading of new memory"),
        (IgnoresStrides, "Mul-contract", "any layout"),
        (ReturnsWorkspace, "Mul-contract", "lifetimes: without its workspace"),
        (ReusesResult, "Mul-contract", "lifetimes: after the next call"),
        (KeepsWorkspace, "Mul-contract", "lifetimes: an earlier call's workspace"),
        (SharesState, "Mul-contract", "re-entrancy"),
        (CannotWorkInPlace, "Mul-contract", "in_place: with output 0 in the memory of input 0"),
        (RetainsPartitions, "release", "lifetimes: a partition.s nodes are still referenced"),
        (ClaimsInconsistently, "Mul-contract", "honest claims: it gave"),
        (GivesNoReason, "Mul-contract", "honest claims: a refusal must give users a reason"),
        (IgnoresDomain, "Mul-contract", "honest claims: for an operator of another domain"),
        (CannotBroadcast, "Mul-node-cases", r"honest claims(.|\n)*test_mul_bcast"),
        (CannotCompile, "Mul-samples", r"honest claims(.|\n)*could not compile"),
        (Rounds, "Mul-samples", r"honest claims(.|\n)*differs"),
        (ClaimsNothing, "Mul-samples", "claims no sample of Mul"),
        (FailsOnEmptyInput, "graph-8", "zero-size"),
    ],
)
def test_a_broken_rule_is_named(checks, provider, check, rule):
    with pytest.raises(AssertionError, match=rule):
        checks(provider)[check]()


def test_without_a_list_what_is_not_claimed_is_skipped(checks):
    selected = checks(CorrectProvider, None)
    selected["Mul-contract"]()
    with pytest.raises(SkipTest, match="claims no sample of Relu"):
        selected["Relu-samples"]()


def test_a_known_failure_can_be_skipped(checks):
    checks(CannotBroadcast, skip=["bcast"])["Mul-node-cases"]()


def test_an_operator_without_samples_or_a_provider_that_is_absent_is_an_error():
    with pytest.raises(ValueError, match="no samples of"):
        provider_checks(REFERENCE, ["Mull"])
    with pytest.raises(AssertionError, match="Absent is not among"):
        provider_checks("Absent", ["Mul"])[0]()
