"""The operator library that `library.pickle` names."""

from tenonrt.plugin import Array, Namespace, operator


@operator("Triple", domain="released")
def triple(xp: Namespace, x: Array) -> Array:
    return x * 3
