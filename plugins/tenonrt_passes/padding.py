"""Folds a Pad into the Conv that consumes it.

Requires that the Pad has no other use, adds constant zeros, crops nothing and pads only spatial axes, and that the Conv
does not derive its padding from its input's shape.
"""

from tenonrt.editing import replace_node
from tenonrt.matching import constant_of, integers_of, operand, producer
from tenonrt.plugin import Node, Rewrite


def fold_padding(rewrite: Rewrite, conv: Node) -> bool:
    pad = producer(rewrite, conv, 0, "Pad", private=True)
    if pad is None or conv.attributes["auto_pad"] not in ("NOTSET", "VALID") or not _is_zero_padding(pad):
        return False
    output = conv.output_types[0]
    padding = None if output is None else _get_padding(pad, output.ndim)
    if padding is None:
        return False
    before, after = padding
    if min(before + after) < 0 or any(before[:2] + after[:2]):
        return False
    pads = before[2:] + after[2:]
    if conv.attributes["auto_pad"] == "NOTSET" and conv.attributes["pads"]:
        pads = [folded + existing for folded, existing in zip(pads, conv.attributes["pads"])]
    attributes = conv.attributes | {"auto_pad": None, "pads": pads}
    return replace_node(rewrite, conv.source, "Conv", [pad.inputs[0], *conv.inputs[1:]], **attributes)


def _is_zero_padding(pad: Node) -> bool:
    if pad.attributes["mode"] != "constant" or pad.attributes.get("value"):
        return False
    if operand(pad, 2) is None:
        return True
    fill_value = constant_of(pad.inputs[2])
    return fill_value is not None and not fill_value.any()


def _get_padding(pad: Node, rank: int) -> tuple[list[int], list[int]] | None:
    """The padding before and after each axis, or None if it is not constant."""
    pads = integers_of(pad, 1, "pads")
    axes = integers_of(pad, 3, "axes", range(rank))
    if pads is None or axes is None:
        return None
    before = [0] * rank
    after = [0] * rank
    for axis, begin, end in zip(axes, pads, pads[len(axes) :]):
        before[axis] = begin
        after[axis] = end
    return before, after
