"""Starts a session's providers: the requested ones, then the fallbacks, each after its operators' own kernels."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from tenonrt._config.locks import InterruptibleLock
from tenonrt._config.settings import SessionSettings
from tenonrt._graph.node import Node
from tenonrt._graph.partition import Partition
from tenonrt._memory.device import HOST, Device
from tenonrt._ops.numpy_namespace import NUMPY
from tenonrt._ops.operator import OperatorSet
from tenonrt._ops.output_validation import conform_output, make_read_only, to_output_list, validate_output_shape
from tenonrt._planning.provider_selection import ProviderRequests, ProviderSelection
from tenonrt._plugins import registry
from tenonrt._plugins.claim import Claim
from tenonrt._plugins.executable import Call, Executable
from tenonrt._plugins.provider import Provider
from tenonrt._plugins.provider_factory import ProviderSettings
from tenonrt._shapes.symbolic import substitute
from tenonrt._shapes.types import TensorType, type_name
from tenonrt.errors import EPFail, Fail, InvalidArgument

_shared_planning_lock = InterruptibleLock()
"""The planning lock of all sessions with a provider that is not `thread_safe`."""


def select_providers(
    requests: ProviderRequests,
    options: SessionSettings,
    log: logging.Logger,
    started: Mapping[str, Provider] | None = None,
) -> ProviderSelection:
    """The providers in `started` are reused."""
    factories = registry.get_registry().providers
    fallback_names = [name for name, factory in factories.items() if factory.fallback and name not in requests]
    is_fallback_disabled = options.get_config_entry("session.disable_cpu_ep_fallback") == "1"
    if is_fallback_disabled:
        fallback_names = [] if requests else fallback_names[:1]
    providers = _start_providers(requests, fallback_names, options, log, started or {})
    is_default = [factories[name].fallback for name in providers]
    is_thread_safe = all(factories[name].thread_safe for name in providers)
    return ProviderSelection(
        requests=requests,
        providers=providers,
        listed_names=[name for name in providers if name in requests or factories[name].listed],
        can_fall_back=any(is_default) and not all(is_default) and not is_fallback_disabled,
        planning_lock=InterruptibleLock() if is_thread_safe else _shared_planning_lock,
        has_failures=len(providers) < len(requests) + len(fallback_names),
    )


def _start_providers(
    requests: ProviderRequests,
    fallback_names: Sequence[str],
    options: SessionSettings,
    log: logging.Logger,
    started: Mapping[str, Provider],
) -> dict[str, Provider]:
    plugins = registry.get_registry()
    providers: dict[str, Provider] = {}
    failures: list[str] = []
    for name in [*requests, *fallback_names]:
        if name in started:
            providers[name] = started[name]
            continue
        if name not in plugins.providers:
            causes = "".join(f" The plugin {label} failed: {cause}." for label, cause in plugins.failures.items())
            failures.append(f"{name} is not installed; the providers are {list(plugins.providers)}.{causes}")
            continue
        try:
            providers[name] = plugins.providers[name].start(ProviderSettings(requests.get(name, {}), options, log))
        except InvalidArgument:
            raise
        except Exception as error:
            failures.append(f"{name} cannot start: {error}.")
    # If no provider is installed, the error for the first node is more informative than this one.
    if requests and plugins.providers and providers.keys().isdisjoint(requests):
        raise EPFail(" ".join(failures))
    for failure in failures:
        log.warning("%s", failure)
    return providers


def insert_kernel_providers(providers: Mapping[str, Provider], operators: OperatorSet) -> dict[str, Provider]:
    """Returns `providers`, each preceded by a provider for the kernels that operators define for it, if any do."""
    names_with_kernels = {name for operator in operators for name in operator.kernels}
    extended: dict[str, Provider] = {}
    for name, provider in providers.items():
        if name in names_with_kernels:
            extended[f"{name}'s kernels"] = _KernelProvider(name, provider.device)
        extended[name] = provider
    return extended


class _KernelProvider(Provider):
    """Runs the kernels that operators define for the provider `provider_name`, which so needs no code for them."""

    def __init__(self, provider_name: str, device: Device) -> None:
        self.device = device
        self._provider_name = provider_name

    def claim(self, node: Node) -> Claim:
        if not node.operator or self._provider_name not in node.operator.kernels:
            return Claim("its operator has none")
        return Claim() if node.typed and not node.inference_error else Claim("one of its inputs is not a valid tensor")

    def compile(self, part: Partition) -> Executable:
        weights = {value: self.device.upload(weight.numpy()) for value, weight in part.weights.items()}

        def run_kernels(inputs: Sequence[Any], call: Call) -> list[Any]:
            values: dict[Any, Any] = {None: None, **weights, **dict(zip(part.inputs, inputs))}
            for node in part.nodes:
                with node.blamed(), self.device.computing():
                    outputs = self._run_kernel(node, [values[value] for value in node.inputs], call)
                    values.update(zip(node.outputs, outputs))
            return [values[value] for value in part.outputs]

        return run_kernels

    def _run_kernel(self, node: Node, inputs: list[Any], call: Call) -> Sequence[Any]:
        assert node.operator is not None
        output_types = [_evaluate_type(result_type, call) for result_type in node.result_types]
        kernel = node.operator.kernels[self._provider_name]
        returned = node.call_with_attributes(kernel, make_read_only(inputs), results=output_types)
        outputs = to_output_list(returned, output_types)
        if self.device is HOST:
            outputs = [conform_output(NUMPY, output, expected) for output, expected in zip(outputs, output_types)]
        for output, expected in zip(outputs, output_types):
            if expected is not None and output.dtype != expected.dtype:
                raise Fail(f"its kernel gave {type_name(output.dtype)}, but its shape rule gave {expected}")
            validate_output_shape(output, expected)
        return outputs


def _evaluate_type(value_type: object, call: Call) -> TensorType | None:
    if not isinstance(value_type, TensorType):
        return None
    return TensorType(value_type.dtype, [substitute(dim, call.sizes) for dim in value_type.shape])
