"""The conformance tests of a provider: correct results for what it claims, and the plugin contract."""

from __future__ import annotations

import copy
import gc
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any
from unittest import SkipTest

import onnx

from tenonrt import GraphOptimizationLevel, InferenceSession, errors
from tenonrt_testing.checks import Check
from tenonrt_testing.claims import is_claimed, start_provider
from tenonrt_testing.comparison import Tolerance, assert_matches
from tenonrt_testing.known_failures import KNOWN_FAILURES
from tenonrt_testing.model_variants import replace_with_foreign_node
from tenonrt_testing.node_cases import REFERENCE, NodeCase, check_node_case, node_cases, without_fallback
from tenonrt_testing.random_graphs import GRAPH_TOLERANCE, build_random_graph
from tenonrt_testing.recorder import RecordingExecutable, record_provider
from tenonrt_testing.replay import check_calls
from tenonrt_testing.sample import Sample
from tenonrt_testing.samples import get_samples_by_operator
from tenonrt_testing.trials import Trial, get_constant_indices, trials_of
from tenonrt_testing.variants import Variant, generate_variants

_REPLAYED_SAMPLES = 3
_MAX_LISTED_FAILURES = 20


def provider_checks(
    provider: str,
    operators: Collection[str] | None = None,
    *,
    samples: Iterable[Sample] = (),
    graphs: int = 10,
    skip: Collection[str] = (),
) -> list[Check]:
    """For each operator its samples, its node cases and the contract; then `graphs` random graphs, which get split.

    The provider must claim something of each of `operators`. Without them all are tried, and skipped if it claims none.
    `samples` are added to the built-in ones.
    A trial, case or graph is left out if a pattern of `skip` is found in its description.
    """
    table: dict[str, list[Sample]] = {}
    for sample in [*samples, *(sample for family in get_samples_by_operator().values() for sample in family)]:
        table.setdefault(sample.op_type, []).append(sample)
    unknown = sorted(set(operators or ()) - table.keys())
    if unknown:
        raise ValueError(f"There are no samples of {unknown}. Give some as `samples`.")
    suite = _ProviderSuite(provider, table, operators is not None, skip)
    names = sorted(table if operators is None else operators)
    parts = {"samples": suite.check_samples, "node-cases": suite.check_node_cases, "contract": suite.check_contract}
    return [
        *(Check(f"{name}-{part}", partial(check, name)) for name in names for part, check in parts.items()),
        *(Check(f"graph-{seed}", partial(suite.check_random_graph, seed)) for seed in range(graphs)),
        Check("release", partial(suite.check_release, names)),
    ]


@dataclass(frozen=True)
class _ProviderSuite:
    provider: str
    samples_by_op_type: Mapping[str, Sequence[Sample]]
    claims_required: bool
    skip: Collection[str]

    def check_samples(self, operator: str) -> None:
        self._require_claimed_variants(operator)
        self._check_all(
            [(repr(trial), partial(self._check_trial, trial)) for trial in trials_of([sample])]
            for sample in self.samples_by_op_type[operator]
        )

    def check_node_cases(self, operator: str) -> None:
        self._require_claimed_variants(operator)
        check = partial(check_node_case, provider=self.provider, options=without_fallback())
        self._check_all([(case.name, partial(check, case))] for case in _group_cases_by_operator().get(operator, []))

    def check_contract(self, operator: str) -> None:
        for variant in (variants := self._require_claimed_variants(operator, _REPLAYED_SAMPLES)):
            for symbolic in (False, True):
                for compiled in self._run_model(*_build_model_and_feeds(variant, symbolic))[1]:
                    check_calls(compiled)
        model, feeds = _build_model_and_feeds(variants[0])
        foreign = replace_with_foreign_node(model, 0)
        if foreign:
            (results,), _ = self._run_model(foreign, feeds)
            expected = InferenceSession(foreign.SerializeToString(), None, [REFERENCE]).run(None, feeds[0])
            description = f"honest claims: for an operator of another domain that is also named {operator}, the result"
            assert_matches(results, expected, variants[0].sample.tolerance or GRAPH_TOLERANCE, description)

    def check_random_graph(self, seed: int) -> None:
        if self._is_skipped(f"graph-{seed}"):
            raise SkipTest("It is listed in `skip`.")
        graph = build_random_graph(seed)
        results, executables = self._run_model(graph.model, graph.feeds, GRAPH_TOLERANCE)
        if not executables:
            raise SkipTest(f"{self.provider} claims no node of it.")
        expected = graph.run(REFERENCE, GraphOptimizationLevel.ORT_DISABLE_ALL)
        assert_matches(results, expected, GRAPH_TOLERANCE, f"{graph}\n[run][output] ")
        for compiled in executables:
            check_calls(compiled)

    def check_release(self, operators: Iterable[str]) -> None:
        variant = next(
            (variant for operator in operators for variant in self._iterate_claimed_variants(operator)), None
        )
        if variant is None:
            raise AssertionError(f"{self.provider} claims no sample at all")
        nodes = [
            weakref.ref(compiled.part.nodes[0]) for compiled in self._run_model(*_build_model_and_feeds(variant))[1]
        ]
        gc.collect()
        if any(node() for node in nodes):
            raise AssertionError("lifetimes: a partition's nodes are still referenced after their session has ended")

    def _iterate_claimed_variants(self, operator: str) -> Iterator[Variant]:
        """Yields, for each sample, the first variant that the provider claims."""
        providers = start_provider(self.provider)
        for sample in self.samples_by_op_type[operator]:
            variants = () if sample.error_pattern else generate_variants(sample)
            yield from islice((v for v in variants if not self._is_skipped(repr(v)) and is_claimed(v, providers)), 1)

    def _require_claimed_variants(self, operator: str, count: int = 1) -> list[Variant]:
        variants = list(islice(self._iterate_claimed_variants(operator), count))
        if variants:
            return variants
        raise (AssertionError if self.claims_required else SkipTest)(f"{self.provider} claims no sample of {operator}.")

    def _is_skipped(self, description: str) -> bool:
        return any(re.search(pattern, description) for pattern in self.skip)

    def _check_trial(self, trial: Trial) -> None:
        try:
            trial.check(self.provider, without_fallback())
        except errors.Error:
            if not trial.variant.sample.error_pattern:  # A provider may word the error differently.
                raise

    def _check_all(self, groups: Iterable[Iterable[tuple[str, Callable[[], None]]]]) -> None:
        failures = list(filter(None, map(self._find_first_failure, groups)))
        if failures:
            heading = f"honest claims: {self.provider} took {len(failures)} that it does not get right:"
            raise AssertionError("\n".join([heading, *failures[:_MAX_LISTED_FAILURES]]))

    def _find_first_failure(self, checks: Iterable[tuple[str, Callable[[], None]]]) -> str | None:
        for description, check in checks:
            try:
                if not self._is_skipped(description):
                    check()
            except (AssertionError, errors.Error) as error:
                if not (isinstance(error, errors.NotImplemented) and "Nothing can run" in str(error)):
                    return f"{description}\n    {type(error).__name__}: {error}"
        return None

    def _run_model(
        self, model: onnx.ModelProto, runs: Sequence[Mapping[str, Any]], tolerance: Tolerance | None = None
    ) -> tuple[list[Any], list[RecordingExecutable]]:
        """Returns the results and the provider's executables. The reference provider is the only fallback."""
        with record_provider(self.provider) as executables:
            session = InferenceSession(model.SerializeToString(), without_fallback(), [self.provider, REFERENCE])
        results = [session.run(None, copy.deepcopy(feeds)) for feeds in runs]
        if any(hasattr(compiled, "entry") for compiled in executables):
            again = [session.run(None, copy.deepcopy(feeds)) for feeds in runs]
            assert_matches(again, results, tolerance, "no state between calls: through its entry, [run][output] ")
        return results, executables


def _build_model_and_feeds(variant: Variant, symbolic: bool = False) -> tuple[onnx.ModelProto, list[dict[str, Any]]]:
    constants = [index for index in get_constant_indices(variant.sample) if index]
    return variant.build_model(symbolic=symbolic, constants=constants), [variant.build_feeds(constants)]


@cache
def _group_cases_by_operator() -> dict[str, list[NodeCase]]:
    """A case with several nodes is listed under its last node."""
    cases: dict[str, list[NodeCase]] = {}
    for case in node_cases():
        if case.name not in KNOWN_FAILURES:
            cases.setdefault(onnx.load_from_string(case.model).graph.node[-1].op_type, []).append(case)
    return cases
