"""The API functions that `RegisterCustomOps` calls."""

from __future__ import annotations

from ctypes import c_size_t
from dataclasses import dataclass, field

from tenonrt_native.ffi import api_function, create_handle


@dataclass
class Domain:
    name: str
    addresses: list[int] = field(default_factory=list)
    """The address of each `OrtCustomOp`."""


@dataclass
class Registration:
    """The object behind the `OrtSessionOptions` handle that `RegisterCustomOps` receives."""

    domains: list[Domain] = field(default_factory=list)


@api_function("CreateCustomOpDomain", out_type=c_size_t)
def _create_domain(name: bytes) -> int:
    return create_handle(Domain((name or b"").decode()))


@api_function("CustomOpDomain_Add")
def _add_operator(domain: Domain, address: int) -> None:
    domain.addresses.append(address)


@api_function("AddCustomOpDomain")
def _add_domain(registration: Registration, domain: Domain) -> None:
    registration.domains.append(domain)
