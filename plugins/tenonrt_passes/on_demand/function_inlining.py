"""Replaces calls of the model's local functions with their bodies. Requires that none is recursive."""

from collections.abc import Collection

from tenonrt.plugin import Rewrite


def inline_functions(rewrite: Rewrite, *, keep: Collection[str] = ()) -> bool:
    """`keep` names the functions that are not inlined."""
    from onnx_ir.passes.common import InlinePass

    return InlinePass(lambda function: function.name not in keep)(rewrite.model).modified
