"""The part of a session that depends on its providers. `set_providers` replaces it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tenonrt._api.signature import Signature
from tenonrt._config.run_context import current_run
from tenonrt._config.settings import RunOptions
from tenonrt._planning.plan_entry import PlanSource
from tenonrt._planning.provider_selection import ProviderSelection
from tenonrt._planning.session_state import SessionState
from tenonrt._runtime.fast_path import FastPath
from tenonrt._runtime.output_bindings import OutputBindings
from tenonrt._runtime.profiler import Profiler
from tenonrt.errors import make_out_of_memory_error

_MAX_FAST_PATHS = 32


class SessionRunner:
    def __init__(
        self,
        signature: Signature,
        selection: ProviderSelection,
        state: SessionState,
        plan_source: PlanSource,
        profiler: Profiler,
    ) -> None:
        self.signature = signature
        self.selection = selection
        self.state = state
        self.log = state.log
        self.memory = state.memory
        self.fast_paths: dict[tuple[str, ...], FastPath | None] = {}
        """By output names. A fast path neither logs nor checks `terminate`, so only a default run may call it."""
        self.plan_source = plan_source
        self.store_plans: Callable[[], None] | None = None
        """Adds new plans to the session's entry in the plan cache, if it may have one."""
        self._profiler = profiler
        # A plan does not know the declared shape of an optional input, and computes a sparse output as a dense one.
        self._allows_fast_paths = not signature.has_optional_inputs and not signature.sparse_output_indices

    @np.errstate(all="ignore")
    def run(
        self,
        output_names: tuple[str, ...],
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        bindings: OutputBindings | None = None,
    ) -> list[Any]:
        """The general path: runs validated `feeds` on the executor. The first such run generates the fast path."""
        fetches = self.signature.get_fetch_indices(output_names)
        run = self._profiler.create_run(options, feeds)
        token = current_run.set(run)
        start_ns = time.perf_counter_ns()
        try:
            results = self.plan_source.run(fetches, feeds, bindings)
        except MemoryError as error:
            raise make_out_of_memory_error(error) from None
        finally:
            current_run.reset(token)
            if run.record:
                self._profiler.record_span("model_run", start_ns)
        if output_names not in self.fast_paths and self._can_add_fast_path(options):
            with suppress(MemoryError):  # The results are complete, and the next run tries again.
                fast_path = self.plan_source.generate_fast_path(fetches, feeds, self.signature.validators)
                self.fast_paths[output_names] = fast_path
        if self.state.has_new_plans and self.store_plans:
            self.store_plans()
        if self.signature.sparse_output_indices:
            return self.signature.convert_sparse_outputs(fetches, results)
        return results

    def _can_add_fast_path(self, options: RunOptions | None) -> bool:
        if options is not None and options.active_adapters:  # It would require the adapters' parameters as feeds.
            return False
        return self._allows_fast_paths and len(self.fast_paths) < _MAX_FAST_PATHS and not self._profiler.is_active
